"""Sends a process's log to its own file in the output and, if asked, to the console. Secrets are masked."""

import json
import logging
import os
import socket
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ps_trainer.config.job import Config
from ps_trainer.errors import Failure
from ps_trainer.monitor.live.console import ConsoleLog
from ps_trainer.monitor.live.logfiles import LocalLog, RemoteLog
from ps_trainer.monitor.wording import printable
from ps_trainer.outages import single_attempt
from ps_trainer.storage import mask
from ps_trainer.store.output import Output

log = logging.getLogger("ps_trainer")


def start_logging(config: Config, name: str, console: bool) -> None:
    """Appends to `logs/<name>.log`. Call it only once the output is known to be this job's."""
    output = Output(config.output, config.storage_options)
    appends = output.is_local
    with suppress(Failure), single_attempt():  # a log that cannot be written must not end the job
        appends = output.can_append
    file = LocalLog(Path(output.url, "logs", f"{name}.log")) if appends else RemoteLog(output, name)
    file.setFormatter(_Lines(config, name, "%Y-%m-%d %H:%M:%S%z"))
    # When a connection breaks, the stores' clients log tracebacks through asyncio, beside raising the error.
    for logger in (log, logging.getLogger("asyncio")):
        logger.handlers = [file]  # this replaces any handlers that came through a fork
        logger.propagate = False
    log.setLevel(logging.INFO)
    log.info("%s started as pid %d on %s", name, os.getpid(), socket.gethostname())
    if console:
        screen = ConsoleLog(plain=config.monitor.log_format == "json")
        # A terminal is short of columns, and its reader knows the date.
        screen.setFormatter(_Lines(config, name, "%H:%M:%S") if screen.redraws else file.formatter)
        log.addHandler(screen)


def flush_logs() -> None:
    """Call it before the process ends, since a remote log holds the last few seconds in memory."""
    for handler in log.handlers:
        handler.flush()


def pausing_log_file() -> AbstractContextManager[None]:
    """Lets the block replace this process's log file."""
    return next(
        (each.paused() for each in log.handlers if isinstance(each, LocalLog | RemoteLog)), nullcontext()
    )


def without_secrets(value: Any, config: Config) -> Any:
    """A copy of a text or another JSON value, with the job's credentials masked in every text."""
    if isinstance(value, Mapping):
        return {key: without_secrets(item, config) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, config) for item in value]
    if not isinstance(value, str):
        return value
    urls = " ".join([config.output, config.warm_start or "", *config.data.path])
    return mask(value, urls, {"output": config.storage_options, "data": config.data.storage_options})


class _Lines(logging.Formatter):
    """A line is text, or JSON with the four keys below and the `fields` that the caller passes in `extra`."""

    def __init__(self, config: Config, process: str, time_format: str) -> None:
        super().__init__(datefmt=time_format)
        self._config, self._process = config, process

    def format(self, record: logging.LogRecord) -> str:
        level, message = record.levelname.lower(), without_secrets(super().format(record), self._config)
        if self._config.monitor.log_format == "json":
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            entry = {"time": time, "level": level, "process": self._process, "message": message}
            return json.dumps(entry | without_secrets(getattr(record, "fields", {}), self._config))
        prefix = f"{level}: " if record.levelno >= logging.WARNING else ""
        return f"{self.formatTime(record, self.datefmt)}  {prefix}{printable(message)}"
