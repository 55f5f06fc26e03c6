"""`ps-trainer train`."""

import typer

from ps_trainer.cli.arguments import ConfigFile, Overrides


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train, or resume. Alone it starts a local cluster; under a launcher it is one rank."""
    from ps_trainer.config import load, parse_overrides

    settings = load(config, parse_overrides(overrides or ()))

    from ps_trainer.launch.job import run

    raise typer.Exit(run(settings))
