"""The model contract, the built-in models, and what trains their dense weights."""
