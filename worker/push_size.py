"""How many batches make a push under `async`, or a call that only scores.

A call costs each server about a millisecond whatever it holds, so more servers need larger pushes. But a push
is one step of the optimizers, on weights that are older the larger it is. So it starts at one batch, and
stays a small share of what the worker has trained on in the pass.
"""

_MOST_BATCHES, _MOST_BATCHES_PER_SERVER = 12, 2
_MOST_IDS_PER_ROW = 64  # on average; rows with more ids fill a push sooner
_GROWS_EVERY, _GROWS_EVERY_WITH_MANY_SERVERS = 32, 16  # batches


def most_batches(servers: int) -> int:
    return max(_MOST_BATCHES, _MOST_BATCHES_PER_SERVER * servers)


def batches_after(done: int, servers: int) -> int:
    """The size of a push, when the worker has read `done` batches of the pass."""
    most = most_batches(servers)
    return min(1 + done // (_GROWS_EVERY if most == _MOST_BATCHES else _GROWS_EVERY_WITH_MANY_SERVERS), most)


def most_ids(servers: int, batch_size: int) -> int:
    """The ids at which a push ends early, which bounds a worker's memory."""
    return most_batches(servers) * max(batch_size, 512) * _MOST_IDS_PER_ROW
