"""The commands that take a config: `train` and `check`."""

from typing import Annotated

import typer

from ps_trainer.cli.arguments import ConfigFile, Overrides


def check(
    config: ConfigFile,
    overrides: Overrides = None,
    variables: Annotated[
        bool, typer.Option("--variables", help="Only list the environment variables that the config names.")
    ] = False,
) -> None:
    """Try a config out. Shows the plan, trains two batches, warns of doubtful data, and writes nothing."""
    from ps_trainer.config import load, parse_overrides
    from ps_trainer.config.extending import variables_named

    if variables:
        for name in sorted(variables_named(config, parse_overrides(overrides or ()))):
            typer.echo(name)
        return
    settings = load(config, parse_overrides(overrides or ()))

    from ps_trainer.launch.completion import completed
    from ps_trainer.launch.dry_run import WARNING, dry_run

    verdict = "All is in order."
    for heading, text in dry_run(completed(settings, waits_for_outages=False)):
        typer.echo(f"{heading:<9} {text}")
        if heading == WARNING:
            verdict = "The job can start, but read the warnings first."
    typer.echo(f"{verdict} Nothing was written.")


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train, or resume. Alone it starts a local cluster; under a launcher it is one rank."""
    from ps_trainer.config import load, parse_overrides
    from ps_trainer.launch.rendezvous.cores import keep_libraries_single_threaded

    keep_libraries_single_threaded()
    settings = load(config, parse_overrides(overrides or ()))

    from ps_trainer.launch.completion import completed
    from ps_trainer.launch.job import run

    raise typer.Exit(run(completed(settings)))
