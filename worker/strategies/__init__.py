"""The worker's half of each strategy: what it computes from a chunk and its weights."""
