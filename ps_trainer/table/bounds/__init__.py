"""Bounds the size of the tables, by admission and eviction."""
