"""Tracks which keys changed, and keeps their rows as they were when a save began."""
