"""Takes a job's credentials out of whatever is logged or stored."""

from collections.abc import Mapping
from typing import Any

from ps_trainer.config.job import Config
from ps_trainer.storage import mask


class Secrets:
    def __init__(self, config: Config) -> None:
        self._urls = " ".join([config.output, config.warm_start or "", *config.data.path])
        self._options = {"output": config.storage_options, "data": config.data.storage_options}

    def mask(self, text: str) -> str:
        return mask(text, self._urls, self._options)

    def mask_all(self, value: Any) -> Any:
        """A copy of a JSON value, with every text in it masked."""
        if isinstance(value, Mapping):
            return {key: self.mask_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mask_all(item) for item in value]
        return self.mask(value) if isinstance(value, str) else value
