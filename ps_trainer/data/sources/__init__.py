"""Opens a data file as bytes that a format can read."""
