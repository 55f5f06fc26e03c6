"""What the tables get from the system: memory, scratch files and threads."""
