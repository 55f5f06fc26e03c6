"""`ps-trainer report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="The job's output folder or URL.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="By default report.html, in OUTPUT or, for a URL, here."),
    ] = None,
) -> None:
    """Write one HTML page of plots, which needs no network."""
    from ps_trainer.monitor.report import write_report
    from ps_trainer.store.output import Output

    out = out or Path(output if Path(output).is_dir() else ".", "report.html")
    write_report(Output(output), out)
    typer.echo(out)
