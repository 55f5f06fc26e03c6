"""The commands that take a config: `train` and `check`."""

import typer

from ps_trainer.cli.arguments import ConfigFile, Overrides


def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Try a config out. Shows the plan and the resume point, trains two batches, and writes nothing."""
    from ps_trainer.config import load, parse_overrides

    settings = load(config, parse_overrides(overrides or ()))

    from ps_trainer.launch.dry_run import dry_run

    for heading, text in dry_run(settings):
        typer.echo(f"{heading:<9} {text}")
    typer.echo("All is in order. Nothing was written.")


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train, or resume. Alone it starts a local cluster; under a launcher it is one rank."""
    from ps_trainer.config import load, parse_overrides

    settings = load(config, parse_overrides(overrides or ()))

    from ps_trainer.launch.job import run

    raise typer.Exit(run(settings))
