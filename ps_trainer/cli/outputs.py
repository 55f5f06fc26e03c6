"""The commands that inspect an output, such as `status`, and those that steer it, such as `rollback`."""

import json
import time
from pathlib import Path
from typing import Annotated

import typer

from ps_trainer.cli.arguments import AsJson, OutputFolder
from ps_trainer.errors import DamageError, Failure, UserError
from ps_trainer.monitor.reports.screen import screen
from ps_trainer.monitor.reports.status import read_status
from ps_trainer.monitor.wording import printable
from ps_trainer.store import pin as pins
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.lease import is_held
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
    """Return to an earlier checkpoint. It is then served, and trained on from; the job may be running."""
    from ps_trainer.store.requests import submit
    from ps_trainer.store.rollback import Rollback

    # An option takes one value, so in `--skip A B` the parser leaves B over.
    if context.args and not skip:
        raise UserError(f'unexpected argument "{context.args[0]}"; passes to leave out follow --skip')
    folder, change = Output(output), Rollback(to, (*(skip or ()), *context.args))
    change.resolve(folder, Donefile(folder))  # a mistake must not interrupt the job
    typer.echo(submit(folder, change, _note_wait))
    if pinned := pins.pinned_dump(folder, Donefile(folder)):
        typer.echo(f"Serving stays pinned to {pinned.pass_}, until you run `pin --release`.")
    else:
        typer.echo("Serving follows at its next refresh.")
    without = f", without {', '.join(change.skip)}" if change.skip else ""
    who = (
        "The job trains the later passes again"
        if is_held(folder)
        else "Run the job to train the later passes again"
    )
    typer.echo(f"{who}{without}. It publishes them as usual.")
    typer.echo("If you are undoing a change of the config, start the job with the old config.")


def pin(
    output: OutputFolder,
    at: Annotated[str | None, typer.Argument(metavar="[DAY/PASS]", help="The dump to serve.")] = None,
    release: Annotated[bool, typer.Option("--release", help="Serve the latest dump again.")] = False,
) -> None:
    """Hold every server on one dump. Training and publishing go on, and the dump is kept."""
    from ps_trainer.store.snapshot import read_manifest

    folder = Output(output)
    if release == (at is not None):
        raise UserError("give either the dump to pin, such as 20240101/6, or --release")
    if at is not None:
        typer.echo(f"Pinned {read_manifest(folder, pins.pin(folder, at)).description}.")
        typer.echo("Serving follows at its next refresh, and stays there until you run `pin --release`.")
    else:
        was_pinned, latest = pins.release(folder)
        done = "Released" if was_pinned else "Nothing was pinned"
        typer.echo(f"{done}. Serving follows the latest dump: {read_manifest(folder, latest).description}.")


def erase(
    output: OutputFolder,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The ids, one a line.", readable=False)],
    feature: Annotated[str, typer.Option(metavar="NAME", help="The sparse feature whose ids they are.")],
) -> None:
    """Remove ids from all that the output keeps. No rollback brings them back; the job may be running."""
    from ps_trainer.store.erasure.erase import Erasure
    from ps_trainer.store.erasure.snapshots import retained_specs
    from ps_trainer.store.erasure.targets import read_words
    from ps_trainer.store.requests import submit

    folder = Output(output)
    words = read_words(file, retained_specs(folder, Donefile(folder)), feature)
    typer.echo(printable(submit(folder, Erasure(feature, words, time.time()), _note_wait)))
    typer.echo(
        "Serving drops them at its next refresh. The dense weights and your own data are as they were."
    )


def _note_wait() -> None:
    typer.echo(
        "Waiting for the running job to do it. Ctrl-C takes the request back, unless the job has begun.",
        err=True,
    )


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
