"""Joins partitions of impressions and of events into partitions of labelled rows."""
