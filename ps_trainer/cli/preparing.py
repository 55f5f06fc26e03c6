"""The commands that prepare a job from data files: `partition` and `init`."""

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import typer

from ps_trainer.clock import MINUTES_PER_DAY
from ps_trainer.errors import Failure, UserError
from ps_trainer.storage import describe, is_url


def partition(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE", help="Flat logs or folders of them, or kafka://HOST:PORT/TOPIC."),
    ],
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The folder to write to. For a topic it may be a URL.")
    ],
    time_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The column with each row's time. Kafka has its own timestamps."),
    ] = None,
    time_format: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN", help="Such as %y%m%d%H. Epoch times and unambiguous dates need none."
        ),
    ] = None,
    minutes: Annotated[
        int | None,
        typer.Option(min=1, help="Data per partition. It divides 1440. By default as before, or 60."),
    ] = None,
    timezone: Annotated[
        str | None,
        typer.Option(metavar="ZONE", help="The clock to name partitions by. By default as before, or UTC."),
    ] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Names in order, for files that carry none.")
    ] = None,
    escape: Annotated[
        str | None, typer.Option(metavar="backslash", help="For CSV from Spark, as `data.escape`.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Go on reading the topic until stopped.")] = False,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="For the Kafka client. ${NAME} in it reads the environment."),
    ] = None,
) -> None:
    """Cut flat logs or a Kafka topic into time partitions. A later cut adds the rows that are new."""
    if minutes and MINUTES_PER_DAY % minutes:
        raise UserError(f"--minutes: {minutes} does not divide a day; try 5, 15, 60 or 1440")
    if any(file.startswith("kafka:") for file in files):
        if len(files) > 1:
            raise UserError("name one topic and nothing else, and give each KEY=VALUE an --option of its own")
        if columns or escape:
            raise UserError("--columns and --escape are for files; a topic's messages are JSON")
        if not find_spec("confluent_kafka"):
            raise UserError("a topic needs the extra `kafka`: pip install 'ps-trainer[kafka]'")

        from ps_trainer.cli.kafka import partition_topic
        from ps_trainer.kafka.command import CopyOptions
        from ps_trainer.kafka.connection import Connection

        options = CopyOptions(minutes, timezone and _zone(timezone).key, time_column, time_format)
        partition_topic(Connection(files[0], option or []), out, options, follow)
        return
    if follow or option:
        raise UserError("--follow and --option are for a topic; write it as kafka://HOST:PORT/TOPIC")
    if not time_column:
        raise UserError("--time-column: name the column with each row's time")
    if escape not in (None, "backslash"):
        raise UserError("--escape: the only choice is backslash")
    if is_url(out):
        raise UserError("--out: must be a local folder; copy it to the store afterwards, markers last")

    from ps_trainer.config.days import format_days
    from ps_trainer.data.files import list_named
    from ps_trainer.data.partition.cutting import Partitioner
    from ps_trainer.data.partition.folder import Layout, read_layout
    from ps_trainer.data.partition.times import NO_TIME

    before = read_layout(out) or Layout()
    minutes, timezone = minutes or before.minutes, timezone or before.timezone
    names = columns.split(",") if columns else None
    cutter = Partitioner(time_column, Path(out), minutes, time_format, _zone(timezone), names, escape)
    try:
        starts = cutter.run(list(dict.fromkeys(file for path in files for file in list_named(path))))
    except (FileExistsError, NotADirectoryError):
        raise UserError(f"--out: a file is in the way of the folder {out}; choose another") from None
    except PermissionError as error:
        raise UserError(f"--out: cannot write to {out}: {describe(error)}; choose another folder") from None
    except OSError as error:
        raise Failure(f"--out: cannot write to {out}: {describe(error)}") from None

    rejected = cutter.rows.pop(NO_TIME, 0)
    typer.echo(
        f"Wrote {cutter.rows.total() - cutter.repeats:,} rows to {len(starts):,} partitions, "
        f"{len(starts) - len(cutter.rows):,} of them empty: {Path(out) / cutter.folder.layout.template}, "
        f"days {format_days(starts.start, starts.stop)}, in {timezone}."
    )
    if cutter.repeats:
        typer.echo(f"{cutter.repeats:,} more were there already.")
    if cutter.extended:
        typer.echo(
            f"Partitions that were ready have got more rows: {len(cutter.extended):,}, from "
            f"{cutter.folder.path(cutter.extended[0])} on. A job that is past them trains these "
            "as late files, within data.late_hours."
        )
    if rejected:
        place = cutter.folder.rejected(starts[0])
        typer.echo(
            f"{rejected:,} more had no time, and are in {place}. The first: {cutter.first_rejected}", err=True
        )
    typer.echo(f"Next: ps-trainer init {shlex.quote(out)} > job.yaml")


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UserError(f'--timezone: "{name}" is unknown; use a name such as Europe/Berlin') from None


def init(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A data file, or a folder with some.")],
    label: Annotated[str | None, typer.Option(metavar="NAME", help="The column to predict.")] = None,
) -> None:
    """Print a commented starter config, guessed from a data file."""
    from ps_trainer.data.starter.text import starter_config

    typer.echo(starter_config(file, label))
