"""The commands that use a trained model: `predict` and `export`."""

import os
from typing import Annotated

import typer

from ps_trainer.cli.arguments import DataFiles, OutFile, OutputFolder, Pinned
from ps_trainer.errors import UserError
from ps_trainer.monitor.wording import plural, printable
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
