"""`ps-trainer report`."""

from pathlib import Path
from typing import Annotated

import typer

from ps_trainer.cli.arguments import OutputFolder


def report(
    output: OutputFolder,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="By default report.html, in OUTPUT or, for a URL, here."),
    ] = None,
) -> None:
    """Write one HTML page of plots, which needs no network."""
    from ps_trainer.monitor.reports.page import write_report
    from ps_trainer.store.output import Output

    out = out or Path(output if Path(output).is_dir() else ".", "report.html")
    write_report(Output(output), out)
    typer.echo(out)
