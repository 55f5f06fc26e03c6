"""The commands that judge models: `evaluate`, `compare` and `features`."""

import json
from typing import Annotated

import typer

from ps_trainer.cli.arguments import AsJson, DataFiles, OutputFolder, Pinned
from ps_trainer.errors import UserError
from ps_trainer.monitor.reports.features import features_screen, read_features
from ps_trainer.monitor.reports.screen import evaluation_screen
from ps_trainer.store.output import Output


def evaluate(
    output: OutputFolder,
    files: DataFiles,
    at: Pinned = None,
    items: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="For two towers: take recall over this whole catalogue."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the latest dump's metrics on labelled files."""
    from ps_trainer.serving import evaluation

    metrics = evaluation.evaluate(output, files, at=at, items=items)
    typer.echo(json.dumps(metrics) if as_json else evaluation_screen(metrics))


def compare(
    outputs: Annotated[
        list[str], typer.Argument(metavar="OUTPUT", help="Two or more output folders or URLs.")
    ],
    since: Annotated[
        str | None, typer.Option(metavar="DAY[/PASS]", help="Leave out the passes before this.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="DAY[/PASS]", help="Leave out the passes after this.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Put runs side by side. Shows how their settings differ, and their metrics on the passes they share."""
    from ps_trainer.monitor.reports import compare

    if len(outputs) < 2:
        raise UserError("compare needs two or more outputs; `status` shows a single one")
    found = compare.compare([Output(output) for output in outputs], since, until)
    typer.echo(json.dumps(found) if as_json else compare.comparison_screen(found))


def features(
    output: OutputFolder,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE", help="Labelled files, or folders of them.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show each feature's coverage, unknown ids and drift. With labelled files, its importance too."""
    found = read_features(Output(output))
    if files:
        from ps_trainer.serving.evaluation import measure_features

        found["files"] = measure_features(Output(output), files)
    typer.echo(json.dumps(found) if as_json else features_screen(found))
