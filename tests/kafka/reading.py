"""Runs `partition` on a topic in this process, and reads what it wrote."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from threading import Event

from typer.testing import CliRunner

from ps_trainer.cli.app import app
from ps_trainer.kafka.command import CopyOptions, copy_topic
from ps_trainer.kafka.connection import Connection
from ps_trainer.store.output import Output

DAY, HOUR = datetime(2024, 1, 1, tzinfo=UTC).timestamp(), 3600


def numbered(*bounds, **fields):
    return [{"id": number, **fields} for number in range(*bounds)]


def partition(url, out, *options):
    result = CliRunner().invoke(app, ["partition", url, "--out", str(out), *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@contextmanager
def following(url, out, *client_options, **options):
    """Gives the future of the run, which is stopped when the block ends."""
    stopping, output = Event(), out if isinstance(out, Output) else Output(out)
    with ThreadPoolExecutor(1) as thread:
        try:
            connection = Connection(url, client_options)
            yield thread.submit(copy_topic, connection, output, CopyOptions(**options), True, stopping)
        finally:
            stopping.set()


def lines(out, pattern="2*/**/*.jsonl"):
    return [line for file in sorted(out.glob(pattern)) for line in file.read_bytes().splitlines()]


def ids(out, pattern="2*/**/*.jsonl"):
    return sorted(json.loads(line)["id"] for line in lines(out, pattern))


def marked(out):
    return sorted(str(marker.parent.relative_to(out)) for marker in out.glob("**/_SUCCESS"))
