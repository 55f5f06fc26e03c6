"""`ps-trainer init`."""

from typing import Annotated

import typer


def init(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A data file, or a folder with some.")],
    label: Annotated[str | None, typer.Option(metavar="NAME", help="The column to predict.")] = None,
) -> None:
    """Print a commented starter config, guessed from a data file."""
    from ps_trainer.data.starter.text import starter_config

    typer.echo(starter_config(file, label))
