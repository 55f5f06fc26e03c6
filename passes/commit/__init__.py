"""Saves the state of the job in commits, and restores it from them."""
