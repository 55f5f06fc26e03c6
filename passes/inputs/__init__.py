"""What a pass trains on: its partitions, their files, and the splits that these are cut into."""
