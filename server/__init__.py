"""Owns parameters: a shard of the tables and of the dense weights, and the rules for updating them."""
