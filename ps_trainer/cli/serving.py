"""The commands that use a trained model: `predict`, `embed`, `serve` and `export`."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ps_trainer.cli.arguments import DataFiles, OutFile, OutputFolder, Pinned, SpillPath
from ps_trainer.errors import UserError
from ps_trainer.monitor.wording import plural, printable
from ps_trainer.storage import redact
from ps_trainer.store.output import Output

if TYPE_CHECKING:
    from ps_trainer.serving.results import ResultFile


def predict(
    output: OutputFolder,
    files: DataFiles,
    out: OutFile,
    at: Pinned = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Leave out rows that cannot be read, instead of failing.")
    ] = False,
    spill_path: SpillPath = None,
) -> None:
    """Score files with the latest dump. Rows stay in order, and labels are optional."""
    result = _result_beside(files, out)

    from ps_trainer.serving.dumps import DumpFollower, memory_at
    from ps_trainer.serving.files import BadRowError, SkippedRows, predict_files, rows_in

    memory, skipped = memory_at(spill_path, "--spill-path"), SkippedRows()
    follower = DumpFollower(
        Output(output), at, memory, only_for=lambda model: rows_in(model, model.spec.data, files)
    )
    try:
        rows = predict_files(follower.model, files, result, skipped if skip_bad_rows else None)
    except BadRowError as error:
        raise UserError(f"{error}. Mend it, or leave such rows out with --skip-bad-rows") from None
    if skipped.count:
        warning = f"warning: left out {plural(skipped.count, 'bad row')}. The first: {skipped.first}"
        typer.echo(printable(warning), err=True)
    typer.echo(f"Scored {plural(rows, 'row')} with the dump of {follower.pass_} into {redact(out)}")


def embed(
    output: OutputFolder,
    files: DataFiles,
    tower: Annotated[str, typer.Option(metavar="NAME", help="One of model.args.towers.")],
    out: OutFile,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Also copy this column. It may be repeated.")
    ] = None,
    at: Pinned = None,
) -> None:
    """Write one tower's vectors. They stand beside its columns of the files, such as a catalogue."""
    result = _result_beside(files, out)

    from ps_trainer.serving.dumps import DumpFollower
    from ps_trainer.serving.files import rows_in
    from ps_trainer.serving.retrieval.towers import embed_files, tower_reader

    follower = DumpFollower(
        Output(output), at, only_for=lambda model: rows_in(model, tower_reader(model, tower).data, files)
    )
    rows = embed_files(follower.model, files, tower, keep or [], result)
    typer.echo(f"Wrote {plural(rows, 'vector')} from the dump of {follower.pass_} to {redact(out)}")


def export(
    output: OutputFolder,
    feature: Annotated[
        str | None, typer.Option(metavar="NAME", help="A sparse feature, or a shared table.")
    ] = None,
    out: Annotated[
        str | None, typer.Option("--out", metavar="FILE", help="With --feature: a .parquet or .csv file.")
    ] = None,
    onnx: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Write the latest dump here, as model.onnx.")
    ] = None,
    at: Pinned = None,
    lists: Annotated[
        list[str] | None,
        typer.Option(
            "--list", metavar="NAME", help="With --onnx: this feature holds lists too. It may be repeated."
        ),
    ] = None,
) -> None:
    """Write a feature's embeddings, or the whole model as ONNX."""
    if feature and out and not (onnx or at or lists):
        _export_feature(output, feature, out)
    elif onnx and not (feature or out):
        _export_onnx(output, onnx, at, lists or [])
    else:
        raise UserError(
            "export: give either --feature NAME --out FILE, or --onnx FOLDER, which may have --at and --list"
        )


def _export_feature(output: str, feature: str, out: str) -> None:
    from ps_trainer.serving.export import export_feature
    from ps_trainer.serving.results import ResultFile

    count = export_feature(Output(output), feature, ResultFile(out))
    typer.echo(f"Wrote {plural(count, 'key')} of {feature} to {redact(out)}")


def _export_onnx(output: str, folder: str, at: str | None, lists: list[str]) -> None:
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("--onnx needs the extra of that name: pip install 'ps-trainer[onnx]'")

    from ps_trainer.serving.dumps import DumpFollower
    from ps_trainer.serving.onnx.export import export_onnx

    follower = DumpFollower(Output(output), at)
    *others, last = export_onnx(follower.model.dump, Output(folder), lists)
    typer.echo(f"Wrote the dump of {follower.pass_} to {redact(folder)}, as {', '.join(others)} and {last}")


def serve(
    output: OutputFolder,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Listen here; 0.0.0.0 is everywhere.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, any free one.")] = 8000,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="The model's name under /v2.")
    ] = "model",
    token_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="Demand the bearer token in this file."),
    ] = None,
    processes: Annotated[
        int | None, typer.Option(min=1, max=1024, help="How many score. By default one for each core.")
    ] = None,
    spill_path: SpillPath = None,
    items: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="For two towers: add POST /retrieve over this catalogue."),
    ] = None,
) -> None:
    """Score over HTTP with the latest dump, and follow the donefile. Try POST /predict."""
    from ps_trainer.launch.rendezvous.cores import fair_share, keep_libraries_single_threaded, own_cores

    if not all(map(find_spec, ("aiohttp", "faiss", "uvloop"))):
        raise UserError("serve needs the extra of that name: pip install 'ps-trainer[serve]'")
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise UserError("--name: use letters, digits, dots, hyphens and underscores")
    token, cores = _read_token(token_file) if token_file else None, own_cores()
    keep_libraries_single_threaded()

    from ps_trainer.launch.serve import serve
    from ps_trainer.serving.http.app import ServeOptions

    raise typer.Exit(
        serve(
            output,
            host,
            port,
            ServeOptions(name, token, items),
            processes or fair_share(cores, [cores]),
            spill_path,
        )
    )


def _result_beside(files: list[str], out: str) -> "ResultFile":
    from ps_trainer.serving.results import ResultFile

    result = ResultFile(out)
    if os.path.realpath(out) in map(os.path.realpath, files):
        raise UserError(f"--out {redact(out)} is one of the files to score; choose another name")
    return result


def _read_token(path: Path) -> bytes:
    try:
        token = path.read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise UserError(f"--token-file: cannot read {path}: {error.strerror}") from None
    if not re.fullmatch(r"[!-~]+", token):
        raise UserError(f"--token-file: {path} must hold one token, of ASCII characters without spaces")
    return token.encode()
