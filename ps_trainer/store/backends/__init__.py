"""The two kinds of place that an output can be in: a mounted disk, and a store behind a URL."""
