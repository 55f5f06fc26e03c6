"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The job's YAML file.", readable=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Overrides of config keys, such as cluster.workers=4."),
]
OutputFolder = Annotated[str, typer.Argument(metavar="OUTPUT", help="The job's output folder or URL.")]
DataFiles = Annotated[list[str], typer.Argument(metavar="FILE", help="Data files, or folders of them.")]
OutFile = Annotated[str, typer.Option("--out", metavar="FILE", help="A .parquet or .csv file to write.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
SpillPath = Annotated[
    Path | None,
    typer.Option(
        metavar="FOLDER", readable=False, help="Keep the keys in files here, if memory is too small."
    ),
]
Pinned = Annotated[
    str | None, typer.Option("--at", metavar="DAY/PASS", help="Use this dump instead of the latest.")
]
