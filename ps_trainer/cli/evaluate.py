"""`ps-trainer evaluate`."""

import json
from typing import Annotated

import typer

from ps_trainer.cli.arguments import DataFiles, OutputFolder, Pinned


def evaluate(
    output: OutputFolder,
    files: DataFiles,
    at: Pinned = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the latest dump's metrics on labelled files."""
    from ps_trainer.monitor.wording import place_of
    from ps_trainer.serving.dumps import Follower
    from ps_trainer.serving.files import evaluate_files
    from ps_trainer.store.output import Output

    follower = Follower(Output(output), at)
    metrics = evaluate_files(follower.model, files)
    if as_json:
        typer.echo(json.dumps(metrics | {"dump": place_of(follower.pass_)}))
        return
    typer.echo(f"{'dump':<20}{follower.pass_!s}\n{'bad_rows':<20}{metrics.pop('bad_rows'):,}")
    for label, own in metrics.get("labels", {"": metrics}).items():
        if label:
            typer.echo(f"\n{label}")
        for name, value in own.items():
            if isinstance(value, int | float):
                typer.echo(f"{name:<20}{value:,}" if isinstance(value, int) else f"{name:<20}{value:.4f}")
