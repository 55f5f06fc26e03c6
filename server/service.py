"""What a server does for each request.

Workers' steps arrive on several threads, and one lock serialises them. The pass loop sends its requests only
while no worker is stepping, so those need no lock. A background thread writes a save while steps go on, and
the pass loop awaits the save before it ends another pass.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pkgutil import resolve_name

import psutil

from ps_trainer import progress
from ps_trainer.background import in_background
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.store.output import Output
from ps_trainer.store.rows import load_pretrained
from ps_trainer.store.snapshot import FileInfo, locate
from ps_trainer.strategies import STRATEGIES
from ps_trainer.table.system.memory import trim_heap
from ps_trainer.wire import messages
from ps_trainer.wire.transport import Handlers
from server.policies.arrival import OnArrival
from server.policies.base import Observer, PendingStep, UpdatePolicy
from server.shard import Shard

_WORTH_A_TRIM = 8 << 20  # the bytes that the process must have grown by before its heap is trimmed


class Server:
    _shard: Shard  # set by the first Restore
    _policy: UpdatePolicy  # set by each Begin

    def __init__(self, config: Config, index: int, observer: Observer | None = None) -> None:
        self._config, self._index, self._observer = config, index, observer
        self._output = Output(config.output, config.storage_options)
        self._training_policy: type[UpdatePolicy] = resolve_name(STRATEGIES[config.train.strategy].policy)
        self._process, self._resident = psutil.Process(), 0  # the resident bytes after the last trim
        self._lock = threading.Lock()
        self._captured: list[Callable[[], list[FileInfo]]] = []
        self._writing: list[Future] = []

    def handlers(self) -> Handlers:
        return {
            messages.Restore: self._restore,
            messages.Unload: lambda _: self._unload(),
            messages.Begin: self._begin,
            messages.Step: self._step,
            messages.GetProgress: self._progress,
            messages.IsFinite: lambda _: self._shard.is_finite(),
            messages.EndPass: self._end_pass,
            messages.GetDense: lambda _: self._shard.dense.to_slice(),
            messages.ReplaceDense: lambda request: self._shard.dense.replace(request.dense),
            messages.Save: self._capture,
            messages.WriteSaves: self._write,
        }

    def _unload(self) -> None:
        with progress.waiting():  # the pass loop may have lost contact during a write
            wait(self._writing)
        self._captured = []
        with self._lock:
            for name in "_policy", "_shard":
                vars(self).pop(name, None)

    def _restore(self, request: messages.Restore) -> int:
        self._unload()  # frees the old tables before the new ones are allocated
        with self._lock:
            self._shard = Shard(self._config, self._index, request)
        output, tables, minute = self._output, self._shard.sparse.tables, self._config.passes.span.start
        if request.warm and self._config.warm_start:
            output, _ = locate(self._config.warm_start, self._config.storage_options)
        if request.checkpoint:
            self._shard.sparse.load(output, request.checkpoint, request.reset, request.relabelled)
            minute = max(minute, request.checkpoint.pass_.end)
        for feature in self._config.data.sparse:
            if feature.name in request.pretrained:
                day = Pass(minute, minute + 1, 1).day_number
                load_pretrained(tables, feature, self._config.data.storage_options, day, request.ids_by_value)
        return len(tables)

    def _begin(self, begin: messages.Begin) -> None:
        kind = self._training_policy if begin.task.learn else OnArrival
        with self._lock:
            earlier = getattr(self, "_policy", None)
            self._policy = kind(self._shard, begin, self._config.train, self._observer)
            if earlier and earlier.task.number == begin.task.number:
                self._policy.positions, self._policy.max_lead = earlier.positions, earlier.max_lead

    def _step(self, step: messages.Step) -> Future:
        pending = PendingStep(step, Future())
        with self._lock:
            self._policy.accept(pending)
        return pending.answer

    def _progress(self, _: messages.GetProgress) -> messages.ServerProgress:
        with self._lock:
            policy = self._policy
            return messages.ServerProgress(dict(policy.positions), self._shard.steps, policy.max_lead)

    def _capture(self, request: messages.Save) -> None:
        self._captured.append(self._shard.sparse.capture(self._output, request))

    def _write(self, _: messages.WriteSaves) -> Future:
        captured, self._captured = self._captured, []
        self._writing = [in_background("writer", lambda: [messages.Saved(write()) for write in captured])]
        return self._writing[0]

    def _end_pass(self, request: messages.EndPass) -> messages.Usage:
        evicted = self._shard.sparse.end_pass(request.pass_, request.passes, request.day_had_rows)
        if (resident := self._process.memory_info().rss) > self._resident + _WORTH_A_TRIM:
            trim_heap()
            resident = self._resident = self._process.memory_info().rss
        return messages.Usage(len(self._shard.sparse.tables), evicted, resident)
