"""`ps-trainer verify`."""

from typing import Annotated

import typer

from ps_trainer.errors import DamageError


def verify(output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A job's output.")]) -> None:
    """Check an output for damage. Reads the donefile, and every retained file against its checksum."""
    from ps_trainer.store.output import Output
    from ps_trainer.store.verify import verify as check

    folder = Output(output)
    found = check(folder)
    if found.damage:
        raise DamageError("\n  ".join([f"{folder.url} is damaged:", *found.damage]))
    typer.echo(
        f"{folder.url} is intact. Records: {found.records:,}; checkpoints: {found.checkpoints:,}; "
        f"dumps: {found.dumps:,}; files: {found.files:,} ({found.bytes / 1e6:,.1f} MB)"
    )
