"""The `init` command, which writes a config that runs from a look at a data file."""
