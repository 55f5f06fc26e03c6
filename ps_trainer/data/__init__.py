"""Reads data files into batches of rows.

`files` lists the files and `splits` cuts them. `reader` takes each split through four steps: `sources` opens
it, one of the `formats` finds its cells, `features` turns the cells into rows, and `batching` groups those.
"""
