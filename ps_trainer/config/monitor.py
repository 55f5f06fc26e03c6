"""Settings of what a job reports about itself: metrics, logs and the health endpoint."""

from typing import Literal

from pydantic import Field

from ps_trainer.config.section import Section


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
