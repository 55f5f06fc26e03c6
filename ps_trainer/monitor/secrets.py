"""Takes credentials out of text before it is logged or stored."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ps_trainer.config.job import Config

_USER_IN_URL = re.compile(r"(?<=://)[^/\s]+@")
_QUERY_IN_URL = re.compile(r"(://[^\s?]+\?)[^\s\"']*=[^\s\"']*")
# Every other storage option counts as a secret. These name a place, which an error must be able to show.
_PLACES = {"endpoint_url", "region_name", "host", "protocol", "target_protocol", "addressing_style"}
_SHORTEST = 4  # masking "1" or "no" everywhere would garble the log and protect nothing


class Secrets:
    def __init__(self, config: Config) -> None:
        options = {"output": config.storage_options, "data": config.data.storage_options}
        # Longest first, so that a secret which contains another is masked whole.
        self._values = sorted(set(_texts(options)), key=len, reverse=True)

    def mask(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, "***")
        if "://" in text:
            text = _QUERY_IN_URL.sub(r"\1***", _USER_IN_URL.sub("***@", text))
        return text

    def mask_all(self, value: Any) -> Any:
        """A copy of a JSON value, with every text in it masked."""
        if isinstance(value, Mapping):
            return {key: self.mask_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mask_all(item) for item in value]
        return self.mask(value) if isinstance(value, str) else value


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            if key not in _PLACES:
                yield from _texts(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str) and len(value) >= _SHORTEST:
        yield value
