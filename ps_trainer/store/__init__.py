"""What a job keeps in its output. A checkpoint or a dump is called a snapshot here.

From the bottom up:
- Files: `output`, which is a `disk` or a `remote` store.
- Commits: a `record` is one line of the `donefile`, and only the holder of the `lease` appends one.
- Snapshots: `snapshot` has the folder and its manifest; `rows`, `dense` and `models` have its files.
- Work on a whole output: `retention`, `rollback`, `verify`, and the `history` of passes.
"""
