"""The commands that use a trained model: `predict`, `evaluate` and `export`."""

import json
import os
from typing import Annotated

import typer

from ps_trainer.cli.arguments import AsJson, DataFiles, OutFile, OutputFolder, Pinned
from ps_trainer.errors import UserError
from ps_trainer.monitor.wording import place_of, plural, printable
from ps_trainer.storage import redact
from ps_trainer.store.output import Output


def predict(
    output: OutputFolder,
    files: DataFiles,
    out: OutFile,
    at: Pinned = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Leave out rows that cannot be read, instead of failing.")
    ] = False,
) -> None:
    """Score files with the latest dump. Rows stay in order, and labels are optional."""
    from ps_trainer.serving.results import ResultFile

    result = ResultFile(out)
    if os.path.realpath(out) in map(os.path.realpath, files):
        raise UserError(f"--out {redact(out)} is one of the files to score; choose another name")

    from ps_trainer.serving.dumps import DumpFollower
    from ps_trainer.serving.files import BadRowError, SkippedRows, predict_files

    follower, skipped = DumpFollower(Output(output), at), SkippedRows()
    try:
        rows = predict_files(follower.model, files, result, skipped if skip_bad_rows else None)
    except BadRowError as error:
        raise UserError(f"{error}. Mend it, or leave such rows out with --skip-bad-rows") from None
    if skipped.count:
        warning = f"warning: left out {plural(skipped.count, 'bad row')}. The first: {skipped.first}"
        typer.echo(printable(warning), err=True)
    typer.echo(f"Scored {plural(rows, 'row')} with the dump of {follower.pass_} into {redact(out)}")


def evaluate(output: OutputFolder, files: DataFiles, at: Pinned = None, as_json: AsJson = False) -> None:
    """Show the latest dump's metrics on labelled files."""
    from ps_trainer.serving.dumps import DumpFollower
    from ps_trainer.serving.files import evaluate_files

    follower = DumpFollower(Output(output), at)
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


def export(
    output: OutputFolder,
    feature: Annotated[str, typer.Option(metavar="NAME", help="A sparse feature, or a shared table.")],
    out: OutFile,
) -> None:
    """Write a feature's embeddings. Each comes from the latest checkpoint, with its id, shows and clicks."""
    from ps_trainer.serving.export import export_feature
    from ps_trainer.serving.results import ResultFile

    count = export_feature(Output(output), feature, ResultFile(out))
    typer.echo(f"Wrote {plural(count, 'key')} of {feature} to {redact(out)}")
