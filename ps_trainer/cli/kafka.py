"""`partition` for a Kafka topic: its log, its signals and what it says at the end."""

import logging
import shlex
from threading import Event

import typer

from ps_trainer.kafka.command import CopyOptions, copy_topic
from ps_trainer.kafka.connection import Connection
from ps_trainer.launch.signals import STOP_SIGNALS, handling
from ps_trainer.monitor.wording import plural
from ps_trainer.storage import redact
from ps_trainer.store.output import Output


def partition_topic(connection: Connection, out: str, options: CopyOptions, follows: bool) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("ps_trainer").setLevel(logging.INFO)
    stopping, signals = Event(), []

    def stop(number: int) -> None:
        signals.append(number)
        stopping.set()

    with handling(STOP_SIGNALS, stop):
        state, counts = copy_topic(connection, Output(out), options, follows, stopping)

    layout, markers, shown = state.layout, state.markers, redact(out).rstrip("/")
    typer.echo(
        f"Wrote {plural(counts.rows, 'row')} and marked {plural(counts.markers, 'partition')} as ready: "
        f"{shown}/{layout.template}, in {layout.timezone}."
    )
    if counts.late:
        typer.echo(f"Late rows among them: {counts.late:,}. A job trains them within data.late_hours.")
    if counts.tombstones or counts.rejected:
        left_out = plural(counts.tombstones, "tombstone"), plural(counts.rejected, "rejected message")
        typer.echo(f"Left out {' and '.join(left_out)}.")
    if markers.ahead:
        typer.echo(f"{layout.name(markers.ahead[0])} has rows but is not ready yet; a later run marks it.")
    if signals:
        raise typer.Exit(128 + signals[0])
    if markers.end:
        typer.echo(f"Next: ps-trainer init {shlex.quote(shown)} > job.yaml")
