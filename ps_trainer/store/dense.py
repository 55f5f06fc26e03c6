"""The dense net's weights within a checkpoint or dump."""

import numpy as np

from ps_trainer.errors import DamageError
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import Manifest, read_arrays

WEIGHTS = "model/"


def read_weights(output: Output, manifest: Manifest) -> dict[str, np.ndarray]:
    """A snapshot's dense weights, by their names in the net's state dict."""
    info = next((info for info in manifest.files if info.role == "dense"), None)
    if info is None:
        raise DamageError(f"{output.path(manifest.folder)}: its manifest lists no dense weights")
    arrays = read_arrays(output, manifest.folder, info)
    return {name.removeprefix(WEIGHTS): array for name, array in arrays.items() if name.startswith(WEIGHTS)}
