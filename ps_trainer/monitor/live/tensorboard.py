"""Writes each pass's metrics as TensorBoard scalars, to `logs/tensorboard`."""

import io
import time
from pathlib import Path

from ps_trainer.errors import UserError
from ps_trainer.monitor.live.logs import log
from ps_trainer.monitor.wording import Summary
from ps_trainer.outages import single_attempt
from ps_trainer.store.output import Output

try:
    from tensorboard.compat.proto import event_pb2
    from tensorboard.summary.writer.record_writer import RecordWriter
except ImportError:
    raise UserError("monitor.tensorboard needs an extra: pip install 'ps-trainer[tensorboard]'") from None

_QUALITY = ("auc", "logloss", "pr_auc", "rmse", "actual_rate", "predicted_rate", "gauc", "ndcg", "mrr")
_SYSTEM = ("rows", "bad_rows", "keys", "memory_bytes", "train_seconds", "save_seconds", "lr_factor")
_REMOTE_SECONDS = 600.0  # each write to a store is a file of its own, and TensorBoard opens them all


class TensorBoard:
    """TensorBoard's own writer is not used: its thread dies on a full disk, and then it blocks its caller."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._file = _fresh_file()
        self._pending = io.BytesIO()
        self._written_at, self._failing = 0.0, False

    def add(self, summary: Summary) -> None:
        if not summary["rows"]:
            return
        event = event_pb2.Event(wall_time=summary["finished_at"], step=summary["steps"])
        groups = {"pass": summary, "holdout": summary["holdout"], "day": summary["day_metrics"]}
        scalars = {f"{group}/{key}": of.get(key) for group, of in groups.items() if of for key in _QUALITY}
        scalars |= {f"system/{key}": summary[key] for key in _SYSTEM}
        for tag, value in scalars.items():
            if value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        RecordWriter(self._pending).write(event.SerializeToString())
        if self._output.can_append or time.time() - self._written_at >= _REMOTE_SECONDS:
            self._write()

    def close(self) -> None:
        if self._pending.tell():
            self._write()

    @single_attempt()
    def _write(self) -> None:
        records, self._pending, self._written_at = self._pending.getvalue(), io.BytesIO(), time.time()
        try:
            if self._output.can_append:
                path = Path(self._output.url, self._file)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(records)
            else:
                self._output.write(_fresh_file(), records, durable=False)
            self._failing = False
        except Exception as error:
            if not self._failing:
                log.warning("TensorBoard's file cannot be written, and the job goes on: %s", error)
            # A reader stops at a torn record, so what follows goes to another file.
            self._file, self._failing = _fresh_file(), True


def _fresh_file() -> str:
    return f"logs/tensorboard/events.out.tfevents.{time.time_ns()}"
