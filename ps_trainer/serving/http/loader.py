"""The process that follows the donefile, and hands each dump to the scorers in memory that they share."""

import logging
import os
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection

from ps_trainer.errors import Failure
from ps_trainer.serving.dumps import DumpFollower, NoDumpError
from ps_trainer.serving.http.metrics import ServerMetrics
from ps_trainer.serving.http.retrieve import Retriever
from ps_trainer.serving.model import ServedModel
from ps_trainer.serving.retrieval.following import CatalogueError, CatalogueFollower
from ps_trainer.serving.retrieval.index import ItemIndex
from ps_trainer.store.output import Output
from ps_trainer.table.rowmap import Memory

log = logging.getLogger("ps_trainer")

# After a poll that finds nothing new, the loader sleeps 20 times as long as the poll took, within these
# bounds. So it polls a local folder often, and a slow store or a damaged dump seldom.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_NICENESS = 10


def run_loader(
    url: str, items: str | None, memory: Memory, scorers: Sequence[Connection], metrics: ServerMetrics
) -> None:
    """After any failure the scorers keep what they have. Raises only if `items` is wrong from the start."""
    os.nice(_NICENESS)  # the scorers get the CPU first
    output, follower, served, served_index, last_problem = Output(url), None, None, None, ""
    catalogue = CatalogueFollower(items, memory) if items else None
    while True:
        start = time.monotonic()
        try:
            follower = follower or DumpFollower(output, memory=memory)
            follower.refresh()
            index = catalogue.index_for(follower.model) if catalogue else None
            if is_new := follower.model is not served or index is not served_index:
                _hand_over(follower.model, index, scorers, metrics)
                served, served_index = follower.model, index
            metrics.count_refresh(failed=bool(catalogue and catalogue.problem))
            last_problem = ""
        except Exception as error:
            if isinstance(error, CatalogueError) and not served:
                raise
            is_new = False
            metrics.count_refresh(failed=not isinstance(error, NoDumpError))
            if str(error) != last_problem:
                last_problem, now = str(error), f"still serving {served.name}" if served else "not ready"
                log.warning("%s: %s", now, error, exc_info=not isinstance(error, Failure))
        if not is_new:
            time.sleep(min(max(20 * (time.monotonic() - start), _SHORTEST_PAUSE), _LONGEST_PAUSE))


def _hand_over(
    model: ServedModel, index: ItemIndex | None, scorers: Sequence[Connection], metrics: ServerMetrics
) -> None:
    """Returns once every scorer serves the model and its index, and so has released the previous ones."""
    model.warm_up()
    if index:
        Retriever(model, index).warm_up()
    for scorer in scorers:
        scorer.send((model.dump, index))
    for scorer in scorers:
        scorer.recv()
    metrics.count_load(model, index.size if index else 0)
    log.info("serving the dump of %s", model.name)
