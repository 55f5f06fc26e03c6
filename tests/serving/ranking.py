"""A published model with every kind of feature, and rows for it."""

import json

from ps_trainer import Predictor
from ps_trainer.data.reader import Reader
from ps_trainer.table.layout import Layout
from ps_trainer.table.lookup import Lookup
from tests.serving.publishing import Publisher, job_config
from tests.table.driving import push

DATA = {
    "label": ["click", "buy"],
    "dense": [{"name": "price", "log": True, "missing": 2}, {"name": "taste", "size": 3}],
    "sparse": [
        "user",
        {"name": "item", "dim": 4},
        {"name": "tags", "pooling": "mean"},
        {"name": "history", "sequence": 3, "table": "item", "dim": 4},
        {"name": "member", "missing": "unknown"},
        {"name": "band", "column": "price", "buckets": [1, 5]},
        {"name": "pair", "cross": ["user", "item"]},
    ],
}
CONTEXT = {"user": 2**64 - 3, "history": ["a1", "é 2", "007", "a1"], "taste": [0.5, -1, 3e-7], "member": True}
CANDIDATES = [
    {"item": "a1", "tags": [3, 7, 9], "price": 3.5},
    {"item": 'é "2"\n', "tags": [], "price": None},
    {"item": None, "tags": [-1], "price": 9},
    {"item": "007", "tags": [2**53 + 1, 3], "price": 0.25},
]
ROWS = [CONTEXT | row for row in CANDIDATES]


def publish_ranker(url, rows=ROWS):
    """The model knows every id of the rows, so a wrong id changes a score."""
    job = Publisher(url, job_config(DATA, {"model": {"name": "shared_bottom"}}))
    reader = Reader(job.config.dataset, batch_size=1)
    for row in rows:
        read = reader.from_columns({name: [value] for name, value in row.items()})
        for keys in Lookup(job.config.spec, Layout(job.config.tables)).index(read).keys:
            push(job.servers, keys)
    job.run_pass()
    return job


def scores_of_a_file(folder, rows):
    """What the same rows get in a file of JSON Lines."""
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Predictor(folder).predict(folder / "rows.jsonl")
