"""The process that follows the donefile, and hands each dump to the scorers in memory that they share."""

import logging
import os
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection

from ps_trainer.errors import Failure
from ps_trainer.serving.dumps import DumpFollower, NoDumpError
from ps_trainer.serving.http.metrics import ServerMetrics
from ps_trainer.serving.model import ServedModel
from ps_trainer.store.output import Output
from ps_trainer.table.rowmap import Memory

log = logging.getLogger("ps_trainer")

# After a poll that finds nothing new, the loader sleeps 20 times as long as the poll took, within these
# bounds. So it polls a local folder often, and a slow store or a damaged dump seldom.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_NICENESS = 10


def run_loader(url: str, memory: Memory, scorers: Sequence[Connection], metrics: ServerMetrics) -> None:
    """Never returns. After any failure the scorers keep the model that they have."""
    os.nice(_NICENESS)  # the scorers get the CPU first
    output, follower, served, last_problem = Output(url), None, None, ""
    while True:
        start = time.monotonic()
        try:
            follower = follower or DumpFollower(output, memory=memory)
            follower.refresh()
            if is_new := follower.model is not served:
                follower.model.warm_up()
                _hand_over(follower.model, scorers, metrics)
                served = follower.model
            metrics.count_refresh(failed=False)
            last_problem = ""
        except Exception as error:
            is_new = False
            metrics.count_refresh(failed=not isinstance(error, NoDumpError))
            if str(error) != last_problem:
                last_problem, now = str(error), f"still serving {served.name}" if served else "not ready"
                log.warning("%s: %s", now, error, exc_info=not isinstance(error, Failure))
        if not is_new:
            time.sleep(min(max(20 * (time.monotonic() - start), _SHORTEST_PAUSE), _LONGEST_PAUSE))


def _hand_over(model: ServedModel, scorers: Sequence[Connection], metrics: ServerMetrics) -> None:
    """Returns once every scorer serves the model, and so has released the previous one."""
    for scorer in scorers:
        scorer.send(model.dump)
    for scorer in scorers:
        scorer.recv()
    metrics.count_load(model)
    log.info("serving the dump of %s", model.name)
