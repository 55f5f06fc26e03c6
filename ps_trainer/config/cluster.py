"""Settings of the processes that a job runs on, and of what they report about themselves."""

import re
from contextlib import suppress
from ipaddress import IPv6Address
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ps_trainer.config.section import Section


def split_address(address: str) -> tuple[str, int]:
    """The host and the port. An IPv6 address loses its brackets, and gets its shortest spelling."""
    match = re.fullmatch(r"(?:([^\s:/\[\]]+)|\[([0-9a-fA-F:.]+)\]):([0-9]{1,5})", address)
    with suppress(ValueError):
        if match and 0 < int(match[3]) < 65536:
            return match[1] or str(IPv6Address(match[2])), int(match[3])
    raise ValueError('write it as HOST:PORT, such as node1:29400, 10.0.0.1:29400 or "[fd00::1]:29400"')


class ClusterSettings(Section):
    servers: int = Field(1, ge=1, le=1024)
    """The number of parameter servers. Under a launcher, they are the first ranks."""
    workers: PositiveInt = 2
    """The number of workers. Under a launcher, all ranks after the servers are workers instead."""
    threads: PositiveInt | None = None
    """Compute threads of each process. By default its share of the cores that the host really grants."""
    timeout_seconds: PositiveFloat = 20
    """A process that is silent for so long counts as dead."""
    max_restarts: NonNegativeInt = 5
    """The job fails after so many restarts without a commit in between."""
    stall_seconds: PositiveFloat = 900
    """A process is restarted if one call to a model, a reader or a store takes longer than this."""
    outage_minutes: NonNegativeFloat = 60
    """How long the job waits for a store that is away, or for a host that it cannot do without."""
    min_workers: PositiveInt = 1
    """With `rank`, training goes on while so many workers are left. With fewer it waits."""
    rank: NonNegativeInt | None = None
    """This process's number, from 0, where no known launcher tells it."""
    world_size: PositiveInt | None = None
    """The number of ranks that the job starts with. It goes with `rank`. Higher ranks are extra workers."""
    address: str | None = None
    """`HOST:PORT` or `"[IPv6]:PORT"` where the ranks find rank 0. Needed with `rank`, not with a launcher."""
    interface: str | None = None
    """The network interface of a job of several hosts. By default the one that leads to rank 0."""
    join_seconds: PositiveFloat | None = None
    """How long ranks wait for each other at the start. By default 25 under a launcher, 120 with `rank`."""
    transport: Literal["rpc", "zmq"] | None = None
    """torch RPC or ZeroMQ. By default a job on one host opens no port, and one on several needs a secret.

    `rpc` opens ports without authentication, so it is only for a trusted network.
    """
    secret_file: str | None = Field(None, min_length=1)
    """A file of 32 random bytes or more, which selects `zmq`. Only its holders can connect or listen in."""

    @property
    def uses_zeromq(self) -> bool:
        """Whether the settings ask for it. A default job also falls back to it without a private network."""
        return self.transport == "zmq" or self.secret_file is not None

    @property
    def trusts_network(self) -> bool:
        return self.transport == "rpc"

    @property
    def may_open_ports(self) -> bool:
        return self.trusts_network or self.secret_file is not None

    @property
    def is_elastic(self) -> bool:
        """Whether ranks are started one by one, so that they may come and go while the job runs."""
        return self.rank is not None

    @field_validator("address")
    @classmethod
    def _has_host_and_port(cls, address: str | None) -> str | None:
        if address is not None:
            split_address(address)
        return address

    @model_validator(mode="after")
    def _places_the_rank(self) -> Self:
        if [self.rank, self.world_size] != [None, None] and None in (
            self.rank,
            self.world_size,
            self.address,
        ):
            raise ValueError("set cluster.rank, cluster.world_size and cluster.address together")
        return self

    @model_validator(mode="after")
    def _can_use_the_secret(self) -> Self:
        if self.secret_file and self.transport == "rpc":
            raise ValueError(
                "torch RPC cannot use cluster.secret_file, and its ports would stay open to all; "
                "remove cluster.transport, and the secret selects ZeroMQ"
            )
        return self


class MonitorSettings(Section):
    threshold: float = Field(0.5, gt=0, lt=1)
    """The score from which a row counts as predicted positive, for precision, recall and the like."""
    port: int | None = Field(None, ge=1, le=65535)
    """Server 0 answers `GET /metrics` (Prometheus) and `GET /healthz` on this port. Off unless set."""
    host: str = Field("127.0.0.1", min_length=1)
    """The address that `port` is opened on. `0.0.0.0` lets other hosts in, with no authentication."""
    tensorboard: bool = False
    """Writes each pass's metrics to `logs/tensorboard`. Needs the extra `tensorboard`."""
    log_format: Literal["text", "json"] = "text"
    """`json` writes one object a line, to the log files and to the console."""
