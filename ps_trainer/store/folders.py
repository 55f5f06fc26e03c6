"""The snapshot folders that lie in an output, whether or not a record names them."""

import re

from ps_trainer.store.output import Output

KINDS = ("checkpoints", "inference")
FOLDER_NAME = re.compile(r"\d{8}-\d{4}-[0-9a-f]{12}")
MANIFEST = "manifest.json"


def list_folders(output: Output) -> list[str]:
    """Only those of our own naming."""
    return [f"{kind}/{name}" for kind in KINDS for name in output.list(kind) if FOLDER_NAME.fullmatch(name)]
