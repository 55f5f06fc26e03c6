"""The list of commands. Each imports what is heavy only when it runs, so that `--help` is quick."""

from importlib import metadata
from typing import Annotated

import typer

from ps_trainer.cli import demo, joining, judging, outputs, preparing, serving, training

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Online learning for click and ranking models, on parameter servers."""
    if version:
        typer.echo(f"ps-trainer {metadata.version('ps-trainer')}")
        raise typer.Exit


for command in (
    *(demo.demo, training.train, training.check, preparing.init, preparing.partition, joining.join),
    *(outputs.status, outputs.report, judging.compare, judging.features, judging.evaluate),
    *(serving.serve, serving.predict, serving.embed, serving.export, outputs.verify),
    *(outputs.accept, outputs.pin, outputs.erase),
):
    app.command()(command)
app.command(context_settings={"allow_extra_args": True})(outputs.rollback)
