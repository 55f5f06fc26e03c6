"""The fingerprints of erased ids. An erasure's file is named by the minute before which they apply."""

import re
from functools import lru_cache

import numpy as np
import safetensors.numpy

from ps_trainer.clock import Pass
from ps_trainer.data.erased import Erased
from ps_trainer.errors import DamageError
from ps_trainer.store.output import Output
from ps_trainer.store.record import checksum

_FOLDER = "erased"
_NAME = re.compile(r"(?P<until>\d+)-(?P<checksum>[0-9a-f]{16})\.safetensors")


def write_fingerprints(output: Output, erased: Erased, until: int) -> None:
    data = safetensors.numpy.save(erased)
    output.write(f"{_FOLDER}/{until}-{checksum(data)}.safetensors", data)


class StoredFingerprints:
    """Those of the erasures so far."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._files = list(filter(None, map(_NAME.fullmatch, output.list(_FOLDER))))
        self._merged = lru_cache(1)(self._merge)

    def of(self, pass_: Pass) -> Erased:
        """The ids that were erased after this pass's data began."""
        return self._merged(*(file for file in self._files if pass_.start < int(file["until"])))

    def verify(self) -> None:
        self._merge(*self._files)

    def _merge(self, *files: re.Match[str]) -> Erased:
        parts: dict[str, list[np.ndarray]] = {}
        for file in files:
            data = self._output.read(name := f"{_FOLDER}/{file[0]}")
            if checksum(data) != file["checksum"]:
                raise DamageError(
                    f"{self._output.path(name)} is damaged; restore it, or delete it and erase its ids again"
                )
            for column, each in safetensors.numpy.load(data).items():
                parts.setdefault(column, []).append(each)
        return {column: np.unique(np.concatenate(own)) for column, own in parts.items()}
