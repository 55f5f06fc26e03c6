"""Turns the cells of a block into the features that a config names."""
