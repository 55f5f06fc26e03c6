"""Embedding tables that grow without a vocabulary, and their optimizers."""
