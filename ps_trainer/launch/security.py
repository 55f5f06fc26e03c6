"""Reads a job's secret before it starts, and warns of ports and files that are left unprotected."""

from collections.abc import Iterator
from importlib import import_module

from ps_trainer.config import Config
from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.errors import UserError
from ps_trainer.strategies import STRATEGIES
from ps_trainer.wire.secret import Secret, read_secret


def prepare_transport(settings: ClusterSettings) -> Secret | None:
    """Loads what the transport needs, once for all forks, and returns the job's secret if it has one."""
    if settings.transport != "zmq":
        return None
    try:
        import_module("ps_trainer.wire.zeromq.transport")
        if settings.secret_file:
            import_module("cryptography")
    except ImportError as error:
        raise UserError(
            f"cluster.transport: zmq needs the extra of that name ({error}): pip install 'ps-trainer[zmq]'"
        ) from None
    return read_secret(settings.secret_file) if settings.secret_file else None


def what_stays_open(config: Config, secret: Secret | None, *, over_tcp: bool) -> Iterator[str]:
    """Yields the warnings for a job on ZeroMQ. torch RPC gets none, since it promises no protection."""
    cluster, strategy = config.cluster, config.train.strategy
    if cluster.transport != "zmq":
        return
    if over_tcp and not secret:
        yield (
            "the job uses TCP ports and has no cluster.secret_file, so whoever can reach them can read and "
            "change the model, and have the job read and write files as its user"
        )
    if secret and secret.is_world_readable:
        yield f"cluster.secret_file: every user of this host may read {cluster.secret_file}; chmod 600 it"
    if STRATEGIES[strategy].all_reduces:
        yield (
            f"train.strategy: {strategy} opens TCP ports for torch's all-reduce on server 0 and the workers, "
            "which no secret protects. Whoever can reach them can read or change the dense net's gradients, "
            "or stop the job; choose another strategy, or keep the network private"
        )
