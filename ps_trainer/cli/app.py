"""The list of commands. Each imports what is heavy only when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from ps_trainer.cli import demo, outputs, preparing, serving, training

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
app.command()(training.train)
app.command()(training.check)
app.command()(preparing.init)
app.command()(preparing.partition)
app.command()(outputs.status)
app.command()(outputs.report)
app.command()(serving.predict)
app.command()(serving.evaluate)
app.command()(serving.export)
app.command()(outputs.verify)
app.command(context_settings={"allow_extra_args": True})(outputs.rollback)
