"""The commands that prepare a job from data files: `partition` and `init`."""

import shlex
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import typer

from ps_trainer.clock import MINUTES_PER_DAY
from ps_trainer.errors import Failure, UserError
from ps_trainer.storage import describe, is_url


def partition(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="Flat logs, or folders of them.")],
    time_column: Annotated[str, typer.Option(metavar="NAME", help="The column with each row's time.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The local folder to write the partitions to.")],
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
) -> None:
    """Cut flat logs into time partitions with ready markers. A later cut adds the rows that are new."""
    if minutes and MINUTES_PER_DAY % minutes:
        raise UserError(f"--minutes: {minutes} does not divide a day; try 5, 15, 60 or 1440")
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
