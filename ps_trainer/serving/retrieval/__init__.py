"""Serving a model of two towers: vectors, a catalogue of items, its search, and recall over it."""
