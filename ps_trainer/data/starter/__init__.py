"""What `init` does: from a data file to a config that runs."""
