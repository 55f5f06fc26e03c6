"""The `partition` command, which cuts flat logs into time partitions."""
