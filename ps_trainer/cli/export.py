"""`ps-trainer export`."""

from typing import Annotated

import typer

from ps_trainer.cli.arguments import OutFile, OutputFolder


def export(
    output: OutputFolder,
    feature: Annotated[str, typer.Option(metavar="NAME", help="A sparse feature, or a shared table.")],
    out: OutFile,
) -> None:
    """Write a feature's embeddings. Each comes from the latest checkpoint, with its id, shows and clicks."""
    from ps_trainer.monitor.wording import plural
    from ps_trainer.serving.export import export_feature
    from ps_trainer.serving.results import ResultFile
    from ps_trainer.storage import redact
    from ps_trainer.store.output import Output

    count = export_feature(Output(output), feature, ResultFile(out))
    typer.echo(f"Wrote {plural(count, 'key')} of {feature} to {redact(out)}")
