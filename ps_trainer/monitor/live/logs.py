"""Sends a process's log to its own file in the output and, if asked, to the console."""

import json
import logging
import os
import socket
from datetime import UTC, datetime
from pathlib import Path

from ps_trainer.config.job import Config
from ps_trainer.monitor.live.console import Console
from ps_trainer.monitor.live.logfiles import LocalLog, RemoteLog
from ps_trainer.monitor.live.secrets import Secrets
from ps_trainer.monitor.wording import printable
from ps_trainer.store.output import Output

log = logging.getLogger("ps_trainer")


def start_logging(config: Config, name: str, console: bool) -> None:
    """Appends to `logs/<name>.log`. Call it only once the output is known to be this job's."""
    output, secrets = Output(config.output, config.storage_options), Secrets(config)
    as_json = config.monitor.log_format == "json"
    file = LocalLog(Path(output.url, "logs", f"{name}.log")) if output.is_local else RemoteLog(output, name)
    file.setFormatter(_Json(secrets, name) if as_json else _Text(secrets, "%Y-%m-%d %H:%M:%S%z"))
    started = f"{name} started as pid {os.getpid()} on {socket.gethostname()}"
    file.handle(log.makeRecord(log.name, logging.INFO, "", 0, started, (), None))
    handlers: list[logging.Handler] = [file]
    if console:
        screen = Console(plain=as_json)
        # A terminal is short of columns, and its reader knows the date.
        screen.setFormatter(_Text(secrets, "%H:%M:%S") if screen.redraws else file.formatter)
        handlers.append(screen)
    log.handlers = handlers  # in place of any that came through a fork
    log.setLevel(logging.INFO)
    log.propagate = False


def flush_logs() -> None:
    """Call before the process ends: a remote log holds the last few seconds in memory."""
    for handler in log.handlers:
        handler.flush()


def terminal() -> Console | None:
    """This process's console, if it can show a progress bar."""
    return next((each for each in log.handlers if isinstance(each, Console) and each.redraws), None)


class _Text(logging.Formatter):
    def __init__(self, secrets: Secrets, time_format: str) -> None:
        super().__init__(datefmt=time_format)
        self._secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        message = printable(self._secrets.mask(super().format(record)))
        return f"{self.formatTime(record, self.datefmt)}  {level}{message}"


class _Json(logging.Formatter):
    """Adds the `fields` that a caller passes in `extra`."""

    def __init__(self, secrets: Secrets, process: str) -> None:
        super().__init__()
        self._secrets, self._process = secrets, process

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": super().format(record),
            **getattr(record, "fields", {}),
        }
        return json.dumps(self._secrets.mask_all(entry))
