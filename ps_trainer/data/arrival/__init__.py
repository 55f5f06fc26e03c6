"""Finds the partitions that a template names, and tells when they are ready to be read."""
