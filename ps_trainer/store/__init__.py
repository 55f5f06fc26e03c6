"""What a job keeps in its output. A checkpoint or a dump is called a snapshot here.

From the bottom up:
- Files: `output`, over one of the `backends`; `pace` says how often one may be rewritten.
- Commits: a `record` is one line of the `donefile`, and only the holder of the `lease` appends one.
- Snapshots: `snapshot` has the folder and its manifest; `rows` and `models` have its other files.
  `ordered` reads one table in the order of its ids.
- `upgrade` turns what older formats stored into the present one.
- Work on a whole output: `retention`, `verify`, and the `history` of passes.
- What users ask for: the `pin`, `acceptance`, and the `requests` for a `rollback` or an `erasure`.
"""
