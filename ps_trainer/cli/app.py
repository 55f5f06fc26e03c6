"""The list of commands. Each imports what is heavy only when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from ps_trainer.cli import (
    check,
    demo,
    evaluate,
    export,
    init,
    partition,
    predict,
    report,
    rollback,
    status,
    train,
    verify,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"ps-trainer {version('ps-trainer')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Online learning for click and ranking models, on parameter servers."""


app.command()(demo.demo)
app.command()(train.train)
app.command()(check.check)
app.command()(init.init)
app.command()(partition.partition)
app.command()(status.status)
app.command()(report.report)
app.command()(predict.predict)
app.command()(evaluate.evaluate)
app.command()(export.export)
app.command()(verify.verify)
app.command(context_settings={"allow_extra_args": True})(rollback.rollback)
