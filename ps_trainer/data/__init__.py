"""Reads data files into batches of rows.

`files` lists the files, and `splits` cuts them as `planning` chooses. `reader` takes each split through five
steps: `sources` opens it, one of the `formats` finds its cells, `features` turns the cells into rows,
`shuffling` mixes those, and `batching` groups them.
"""
