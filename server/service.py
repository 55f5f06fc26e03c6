"""What a server does for each request. One lock orders them all."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import psutil

from ps_trainer.config import Config
from ps_trainer.store.output import Output
from ps_trainer.store.rows import load_rows, write_checkpoint_rows, write_dump_rows
from ps_trainer.store.snapshot import FileInfo, locate, read_chain
from ps_trainer.wire import messages
from ps_trainer.wire.transport import Handlers
from server.arrival import OnArrival
from server.bounded import BoundedLead
from server.rounds import InRounds
from server.shard import Shard
from server.sweep import Call, Observer, Sweep

STRATEGIES: dict[str, type[Sweep]] = {
    "async": OnArrival,
    "sync": InRounds,
    "half_async": BoundedLead,
    "geo": OnArrival,
}


class Server:
    _shard: Shard  # from the first Restore on
    _sweep: Sweep  # from the first Begin on

    def __init__(self, config: Config, index: int, observer: Observer | None) -> None:
        self._config, self._index, self._observer = config, index, observer
        self._output = Output(config.output, config.storage_options)
        self._process = psutil.Process()
        self._lock = threading.Lock()

    def handlers(self) -> Handlers:
        handlers: Handlers = {
            messages.Restore: self._restore,
            messages.Begin: self._begin,
            messages.Step: self._step,
            messages.GetProgress: self._progress,
            messages.IsFinite: lambda _: self._shard.is_finite(),
            messages.EndPass: self._end_pass,
            messages.GetDense: lambda _: self._shard.dense(),
            messages.Save: self._save,
        }
        return {kind: partial(self._locked, handler) for kind, handler in handlers.items()}

    def _locked(self, handler: Callable[[Any], Any], request: object) -> Any:
        with self._lock:
            return handler(request)

    def _restore(self, request: messages.Restore) -> int:
        vars(self).pop("_sweep", None)  # it holds the old tables, which must go before the new ones load
        self._shard = Shard(self._config, self._index, request)
        if request.checkpoint is None:
            return 0
        output = self._output
        if request.warm and self._config.warm_start:
            output, _ = locate(self._config.warm_start, self._config.storage_options)
        return load_rows(output, read_chain(output, request.checkpoint), self._shard.tables)

    def _begin(self, begin: messages.Begin) -> None:
        earlier = getattr(self, "_sweep", None)
        strategy = STRATEGIES[self._config.train.strategy] if begin.task.learn else OnArrival
        self._sweep = strategy(self._shard, begin, self._config.train, self._observer)
        if earlier and earlier.task.number == begin.task.number:
            self._sweep.positions, self._sweep.max_lead = earlier.positions, earlier.max_lead

    def _step(self, step: messages.Step) -> Future:
        call = Call(step, Future())
        self._sweep.accept(call)
        return call.answer

    def _progress(self, _: messages.GetProgress) -> messages.Progress:
        return messages.Progress(dict(self._sweep.positions), self._shard.steps, self._sweep.max_lead)

    def _end_pass(self, request: messages.EndPass) -> messages.Usage:
        tables, pass_ = self._shard.tables, request.pass_
        evicted = (tables.end_day(pass_.day_number) if pass_.ends_day else 0) + tables.enforce_cap()
        return messages.Usage(len(tables), evicted, self._process.memory_info().rss)

    def _save(self, request: messages.Save) -> list[FileInfo]:
        place = self._output, request.folder, self._shard.tables
        if request.kind == "checkpoints":
            return write_checkpoint_rows(*place, full=request.full)
        return write_dump_rows(*place, self._config.dump, base=request.full)
