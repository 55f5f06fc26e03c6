"""The commands that inspect or mend an output: `status`, `report`, `verify`, `rollback` and `accept`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ps_trainer.cli.arguments import AsJson, OutputFolder
from ps_trainer.errors import DamageError, Failure, UserError
from ps_trainer.monitor.reports.screen import screen
from ps_trainer.monitor.reports.status import read_status
from ps_trainer.monitor.wording import printable
from ps_trainer.store.output import Output


def status(
    output: OutputFolder,
    as_json: AsJson = False,
    every_pass: Annotated[bool, typer.Option("--all", help="List every pass and incident.")] = False,
    max_lag: Annotated[
        int | None,
        typer.Option(
            metavar="MINUTES",
            min=0,
            help="Exit with 1 if the last trained pass ended longer ago than this.",
        ),
    ] = None,
) -> None:
    """Show how a job is doing. Is it alive, how far behind, what is served, and each pass's metrics."""
    found = read_status(Output(output), limit=None if every_pass else 1000, brief=not as_json)
    typer.echo(json.dumps(found) if as_json else screen(found, every_pass))
    if max_lag is None:
        return
    lag = found["lag_minutes"]
    if lag is None:
        raise Failure("no pass is trained yet, which --max-lag counts as behind")
    if lag > max_lag:
        raise Failure(f"training is {lag:,.1f} minutes behind, more than --max-lag {max_lag}")


def report(
    output: OutputFolder,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="By default report.html, in OUTPUT or, for a URL, here."),
    ] = None,
) -> None:
    """Write one HTML page of plots, which needs no network."""
    from ps_trainer.monitor.reports.page import write_report

    out = out or Path(output if Path(output).is_dir() else ".", "report.html")
    write_report(Output(output), out)
    typer.echo(out)


def verify(output: OutputFolder) -> None:
    """Check an output for damage. Reads the donefile, and every retained file against its checksum."""
    from ps_trainer.store.snapshot import PUBLISHED_AGAIN
    from ps_trainer.store.verify import verify as check

    folder = Output(output)
    found = check(folder)
    if found.damage:
        advice = f"\n{PUBLISHED_AGAIN}" if found.is_dump_damaged else ""
        raise DamageError("\n  ".join([f"{folder.url} is damaged:", *found.damage]) + advice)
    typer.echo(
        f"{folder.url} is intact. Records: {found.records:,}; checkpoints: {found.checkpoints:,}; "
        f"dumps: {found.dumps:,}; files: {found.files:,} ({found.bytes / 1e6:,.1f} MB)"
    )


def rollback(
    context: typer.Context,
    output: OutputFolder,
    to: Annotated[str, typer.Option(metavar="DAY/PASS", help="The checkpoint to return to.")],
    skip: Annotated[
        list[str] | None, typer.Option(metavar="DAY/PASS...", help="Later passes to leave out of training.")
    ] = None,
) -> None:
    """Return to an earlier checkpoint. It is then served, and resumed from. No job may be running."""
    from ps_trainer.store.acceptance import forget_acceptance
    from ps_trainer.store.rollback import roll_back

    # An option takes one value, so in `--skip A B` the parser leaves B over.
    if context.args and not skip:
        raise UserError(f'unexpected argument "{context.args[0]}"; passes to leave out follow --skip')
    skips = [*(skip or ()), *context.args]
    record = roll_back(folder := Output(output), to, skips)
    forget_acceptance(folder)  # or the passes that are trained again would be accepted unseen
    without = f", without {', '.join(skips)}" if skips else ""
    typer.echo(f"Rolled back to {record.through!s}. Serving follows at its next refresh.")
    typer.echo(f"Run the job again to train on from there{without}.")
    typer.echo("If you are undoing a change of the config, put the old config back first.")


def accept(output: OutputFolder) -> None:
    """End a hold of the guard. Say so if the change in the data is real; the job may be running."""
    from ps_trainer.store.acceptance import accept as accept_hold

    reason, result = accept_hold(Output(output))
    typer.echo(printable(f"Accepted: {reason.partition('; if that is real')[0]}"))
    typer.echo(
        {
            "asked": "The job publishes at once if it is waiting, or else after the pass under way.",
            "published": "The latest checkpoint is published. Serving follows at its next refresh.",
            "noted": "No checkpoint holds the latest pass. The job publishes when you run it again.",
        }[result]
    )
