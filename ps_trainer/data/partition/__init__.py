"""What `partition` does: from flat logs to time partitions."""
