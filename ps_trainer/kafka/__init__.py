"""`partition kafka://…`, which copies a topic of JSON messages into time partitions."""
