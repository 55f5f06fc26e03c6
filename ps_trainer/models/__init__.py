"""The model contract, the built-in models, and the code that trains their dense weights."""
