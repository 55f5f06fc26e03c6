"""Waits for the partitions of the logs, and turns their files into Parquet with times and keys."""
