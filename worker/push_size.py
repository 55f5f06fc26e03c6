"""How many batches make a push under `async`, or a call that only scores.

A call costs each server about a millisecond whatever it holds, so more servers need larger pushes. But a push
is one step of the optimizers, on weights that are older the larger it is. So it starts at one batch, and
stays a small share of what the worker has trained on in the pass.
"""

import math

from ps_trainer.config import Config

_MOST_BATCHES, _MOST_BATCHES_PER_SERVER = 12, 2
_MOST_IDS_PER_ROW = 64  # on average; rows with more ids fill a push sooner
_MOST_IDS_PER_MB = 800  # of a server's `embedding.memory_mb`, which also has to hold the messages
_GROWS_EVERY = 32  # batches; with more than a few servers, a push grows twice as fast
_FEW_SERVERS = 6


def most_batches(servers: int) -> int:
    return max(_MOST_BATCHES, _MOST_BATCHES_PER_SERVER * servers)


def batches_after(done: int, servers: int) -> int:
    """The size of a push, when `done` batches of the pass have been read."""
    grows_every = _GROWS_EVERY if servers <= _FEW_SERVERS else _GROWS_EVERY // 2
    return min(1 + done // grows_every, most_batches(servers))


def id_limit(config: Config) -> float:
    """The ids at which a push ends early. That bounds a worker's memory, and a server's under `memory_mb`."""
    servers, memory_mb = config.cluster.servers, config.embedding.memory_mb or math.inf
    in_full_batches = most_batches(servers) * max(config.train.batch_size, 512) * _MOST_IDS_PER_ROW
    return min(in_full_batches, servers * memory_mb * _MOST_IDS_PER_MB)
