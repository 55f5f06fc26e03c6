"""Refuses a job that would open ports without being told to, reads its secret, and says what stays open."""

from collections.abc import Iterator
from importlib import import_module

from ps_trainer.config import Config
from ps_trainer.config.cluster import ClusterSettings, split_address
from ps_trainer.errors import UserError
from ps_trainer.launch.rendezvous.network import means_loopback
from ps_trainer.strategies import STRATEGIES
from ps_trainer.wire.secret import Secret, read_secret


def prepare_transport(settings: ClusterSettings) -> Secret | None:
    """Loads what the transport needs, once for all forks, and returns the job's secret if it has one."""
    if settings.address and not means_loopback(split_address(settings.address)[0]):
        require_choice(settings, f"cluster.address ({settings.address}) lets other hosts join the job")
    if settings.uses_zeromq:
        import_module("ps_trainer.wire.zeromq.transport")
    return read_secret(settings.secret_file) if settings.secret_file else None


def require_choice(settings: ClusterSettings, cause: str = "the job has several hosts") -> None:
    """Call it before a port is opened."""
    if not settings.may_open_ports:
        raise UserError(
            f"{cause}, so it must open ports. Say who may use them, with one of these lines in the config, "
            "or as KEY=VALUE after it:\n"
            "  cluster.secret_file: job.secret   # only who has this file; copy it to every host after "
            "(umask 077; openssl rand -hex 32 > job.secret)\n"
            "  cluster.transport: rpc            # on a trusted network: whoever reaches a port can run code "
            "as the job's user"
        )


def refuse_open_all_reduce(config: Config) -> None:
    """For a job on one host that has no private network. torch's all-reduce cannot use Unix sockets."""
    strategy = config.train.strategy
    if STRATEGIES[strategy].all_reduces and not config.cluster.trusts_network:
        raise UserError(
            f"train.strategy: {strategy} needs TCP ports, and this system does not let the job hide them in "
            "a network namespace. Choose sync, which needs none, or set this line, with which every user of "
            "this host can run code as the job's user:\n  cluster.transport: rpc"
        )


def what_stays_open(config: Config, secret: Secret | None, *, over_tcp: bool) -> Iterator[str]:
    """Yields the warnings for a job with a secret. `cluster.transport: rpc` promises no protection."""
    cluster, strategy = config.cluster, config.train.strategy
    if secret and secret.is_world_readable:
        yield f"cluster.secret_file: every user of this host may read {cluster.secret_file}; chmod 600 it"
    if secret and over_tcp and STRATEGIES[strategy].all_reduces:
        yield (
            f"train.strategy: {strategy} opens TCP ports for torch's all-reduce on server 0 and the workers, "
            "which no secret protects. Whoever can reach them can read or change the dense net's gradients, "
            "or stop the job; choose another strategy, or keep the network private"
        )
