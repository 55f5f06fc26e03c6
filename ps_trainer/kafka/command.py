"""Opens the folder, settles the options against those that it was written with, and copies the topic."""

import logging
import math
from threading import Event
from typing import NamedTuple

from ps_trainer.data.partition.folder import Layout
from ps_trainer.errors import UserError
from ps_trainer.kafka.connection import Connection
from ps_trainer.kafka.copying import MessageCounts, TopicCopier
from ps_trainer.kafka.journal import CopyState, Journal
from ps_trainer.outages import OutagePolicy, waiting_for_outages
from ps_trainer.store.output import Output

log = logging.getLogger("ps_trainer")


class CopyOptions(NamedTuple):
    """None stands for what the folder was written with, or else for the default."""

    minutes: int | None = None
    timezone: str | None = None
    time_column: str | None = None
    time_format: str | None = None


def copy_topic(
    connection: Connection, output: Output, options: CopyOptions, follows: bool, stopping: Event
) -> tuple[CopyState, MessageCounts]:
    awaited: str | None = None

    def report(what: str | None) -> None:
        nonlocal awaited
        if what and not awaited:
            log.warning("waiting for %s", what)
        awaited = what

    # The folder is opened before outages are waited for, so that a wrong address fails.
    with Journal(output) as journal, waiting_for_outages(OutagePolicy(math.inf, stopping, report)):
        state = _settle(connection.topic, options, journal.state, output.url)
        copier = TopicCopier(connection, journal, state, follows)
        copier.run(stopping)
    return copier.state, copier.counts


def _settle(topic: str, options: CopyOptions, stored: CopyState | None, folder: str) -> CopyState:
    old = stored or CopyState(topic, Layout(), None, None)
    layout = Layout(options.minutes or old.layout.minutes, options.timezone or old.layout.timezone)
    if old.topic != topic:
        raise UserError(f"--out: {folder} holds the topic {old.topic}; give each topic its own folder")
    if stored:
        stored.layout.refuse_other(layout, folder)
    column, pattern = options.time_column or old.time_column, options.time_format or old.time_format
    if pattern and not column:
        raise UserError("--time-format: needs --time-column, since Kafka's own timestamps have no format")
    return CopyState(topic, layout, column, pattern, old.positions, old.markers, old.delay)
