"""Judges each pass before anything of it is published. All of it is pure functions.

- `blocks` sums up how one label went in one or more passes.
- `breaks` tells broken data from noise and drift, and `limits` applies the user's own limits.
- `verdict` decides what follows, and when a hold ends.
"""
