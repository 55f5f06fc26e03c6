"""The command `join`."""

import logging
import shlex
import signal
from importlib.util import find_spec
from pathlib import Path
from threading import Event
from typing import Annotated

import typer

from ps_trainer.errors import UserError
from ps_trainer.storage import redact


def join(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="The join's YAML file.", readable=False)],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="Overrides of config keys, such as days=20240101+."),
    ] = None,
) -> None:
    """Turn logs of events into labelled rows. It reads and writes partitions, and follows new ones."""
    if not find_spec("duckdb"):
        raise UserError("join needs the extra of that name: pip install 'ps-trainer[join]'")

    from ps_trainer.config import parse_overrides
    from ps_trainer.join.settings import load

    settings = load(config, parse_overrides(overrides or ()))

    from ps_trainer.join.loop import run
    from ps_trainer.launch.signals import STOP_SIGNALS, handling

    stopping, signals = Event(), []

    def stop(number: int) -> None:
        signals.append(number)
        stopping.set()
        signal.signal(number, signal.SIG_DFL)  # A second one ends the join at once, which loses nothing.

    log, console = logging.getLogger("ps_trainer"), _Console()
    log.setLevel(logging.INFO)
    log.addHandler(console)
    try:
        with handling(STOP_SIGNALS, stop):
            partitions = run(settings, stopping)
    finally:
        log.removeHandler(console)
    if signals:
        raise typer.Exit(128 + signals[0])
    if partitions:
        typer.echo(f"Next: ps-trainer init {shlex.quote(redact(settings.out))} > job.yaml")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        typer.echo(f"{'warning: ' * is_warning}{record.getMessage()}", err=is_warning)
