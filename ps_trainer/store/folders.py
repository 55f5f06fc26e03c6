"""The snapshot folders that lie in an output, whether or not a record names them."""

import re

from ps_trainer.errors import DamageError
from ps_trainer.store.donefile import DONEFILE, Donefile
from ps_trainer.store.output import Output

KINDS = ("checkpoints", "inference")
FOLDER_NAME = re.compile(r"\d{8}-\d{4}-[0-9a-f]{12}")
MANIFEST = "manifest.json"
NO_COMMIT_YET = "lease/no-commit-yet"
"""There from a job's first start to its first commit: proof that any snapshot is a mere leftover."""


def list_folders(output: Output) -> list[str]:
    """Only those of our own naming."""
    return [f"{kind}/{name}" for kind in KINDS for name in output.list(kind) if FOLDER_NAME.fullmatch(name)]


def refuse_orphans(output: Output, donefile: Donefile) -> None:
    """For an output without records. A fresh start sweeps it, so it must not follow from a lost donefile."""
    if output.exists(NO_COMMIT_YET):
        return
    whole = [folder for folder in list_folders(output) if output.exists(f"{folder}/{MANIFEST}")]
    passes = {folder.partition("/")[2].rpartition("-")[0] for folder in whole}
    is_first_commit_torn = donefile.ends_in_bad_line and len(passes) == 1
    if whole and not is_first_commit_torn:
        raise DamageError(
            f"{output.path(DONEFILE)} is missing or holds no record, but the output has snapshots such as "
            f"{whole[0]}. Restore the donefile; or start a new output with warm_start set to one of the "
            "checkpoint folders; or, to train from scratch, remove checkpoints/ and inference/"
        )
