"""What `join` says of the rows that it has written, so that `init` need not guess it."""

from typing import Any

import msgspec

DESCRIPTION = "_join/columns.json"


class JoinedLabel(msgspec.Struct, frozen=True):
    name: str
    given: str | None
    late: str

    def settings(self) -> dict[str, Any]:
        """Its item of `data.label`."""
        keys = {"name": self.name, "given": self.given, "loss": "fake_negative" * (self.late == "repeat")}
        return {key: value for key, value in keys.items() if value}


class JoinedHistory(msgspec.Struct, frozen=True):
    name: str
    value: str
    length: int


class Joined(msgspec.Struct, frozen=True):
    """The folder keeps it under these field names."""

    time: str
    labels: tuple[JoinedLabel, ...]
    history: tuple[JoinedHistory, ...]
