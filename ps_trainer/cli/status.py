"""`ps-trainer status`."""

import json
from typing import Annotated

import typer

from ps_trainer.cli.arguments import OutputFolder
from ps_trainer.errors import Failure


def status(
    output: OutputFolder,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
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
    from ps_trainer.monitor.reports.screen import screen
    from ps_trainer.monitor.reports.status import read_status
    from ps_trainer.store.output import Output

    found = read_status(Output(output), limit=None if every_pass else 1000)
    typer.echo(json.dumps(found) if as_json else screen(found, every_pass))
    if max_lag is None:
        return
    lag = found["lag_minutes"]
    if lag is None:
        raise Failure("no pass is trained yet, which --max-lag counts as behind")
    if lag > max_lag:
        raise Failure(f"training is {lag:,.1f} minutes behind, more than --max-lag {max_lag}")
