"""What every part of the pass loop works with."""

from typing import NamedTuple

from passes.cluster import Cluster
from passes.dispatch import Dispatcher
from passes.net import Net
from ps_trainer.config import Config
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.history import History
from ps_trainer.store.lease import Lease
from ps_trainer.store.output import Output


class Job(NamedTuple):
    config: Config
    output: Output
    lease: Lease
    donefile: Donefile
    history: History
    monitor: Monitor
    cluster: Cluster
    dispatcher: Dispatcher
    net: Net
