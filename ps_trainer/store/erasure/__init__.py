"""Removes ids from all that an output keeps. `erase` has the steps.

- `targets` says what the ids are called in each table, pair and column.
- `fingerprints` stores hashes of them, by which a job leaves their rows out of the data that it reads again.
- `snapshots`, `predictions` and `texts` rewrite the files of those kinds.
"""
