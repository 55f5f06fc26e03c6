"""The snapshot folders that lie in an output, whether or not a record names them."""

import re

from ps_trainer.store.output import Output

KINDS = ("checkpoints", "inference")
FOLDER_NAME = re.compile(r"\d{8}-\d{4}-[0-9a-f]{12}")
MANIFEST = "manifest.json"


def list_folders(output: Output) -> list[str]:
    """The snapshot folders. A folder that is not named as ours are is a user's, and is left out."""
    return [f"{kind}/{name}" for kind in KINDS for name in output.list(kind) if FOLDER_NAME.fullmatch(name)]
