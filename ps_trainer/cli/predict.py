"""`ps-trainer predict`."""

import os
from typing import Annotated

import typer

from ps_trainer.cli.arguments import DataFiles, OutFile, OutputFolder, Pinned
from ps_trainer.errors import UserError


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
    from ps_trainer.monitor.wording import plural, printable
    from ps_trainer.serving.results import ResultFile
    from ps_trainer.storage import redact
    from ps_trainer.store.output import Output

    result = ResultFile(out)
    if os.path.realpath(out) in map(os.path.realpath, files):
        raise UserError(f"--out {redact(out)} is one of the files to score; choose another name")

    from ps_trainer.serving.dumps import Follower
    from ps_trainer.serving.files import BadRowError, Skipped, predict_files

    follower, skipped = Follower(Output(output), at), Skipped()
    try:
        rows = predict_files(follower.model, files, result, skipped if skip_bad_rows else None)
    except BadRowError as error:
        raise UserError(f"{error}. Mend it, or leave such rows out with --skip-bad-rows") from None
    if skipped.count:
        warning = f"warning: left out {plural(skipped.count, 'bad row')}. The first: {skipped.first}"
        typer.echo(printable(warning), err=True)
    typer.echo(f"Scored {plural(rows, 'row')} with the dump of {follower.pass_} into {redact(out)}")
