"""`ps-trainer rollback`."""

from typing import Annotated

import typer

from ps_trainer.cli.arguments import OutputFolder
from ps_trainer.errors import UserError


def rollback(
    context: typer.Context,
    output: OutputFolder,
    to: Annotated[str, typer.Option(metavar="DAY/PASS", help="The checkpoint to return to.")],
    skip: Annotated[
        list[str] | None, typer.Option(metavar="DAY/PASS...", help="Later passes to leave out of training.")
    ] = None,
) -> None:
    """Return to an earlier checkpoint. It is then served, and resumed from. No job may be running."""
    from ps_trainer.store.output import Output
    from ps_trainer.store.rollback import roll_back

    # An option takes one value, so in `--skip A B` the parser leaves B over.
    if context.args and not skip:
        raise UserError(f'unexpected argument "{context.args[0]}"; passes to leave out follow --skip')
    skips = [*(skip or ()), *context.args]
    record = roll_back(Output(output), to, skips)
    without = f", without {', '.join(skips)}" if skips else ""
    typer.echo(f"Rolled back to {record.through!s}. Serving follows at its next refresh.")
    typer.echo(f"Run the job again to train on from there{without}.")
