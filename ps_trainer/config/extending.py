"""`extends`: puts a config together from a chain of files, and remembers which of them set each key."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_origin

from ps_trainer.config.references import expand_text, variables_in
from ps_trainer.config.section import Section, alternatives, is_section
from ps_trainer.config.text import read_file
from ps_trainer.errors import UserError

EXTENDS = "extends"

Key = tuple[str, ...]  # the names and positions that lead to a value


def parts_of(key: str) -> Key:
    return tuple(re.split(r"[.\[]", key.replace("]", "")))


class Origins:
    """Which file set each key. What no file sets, and every override, counts as the last file's."""

    def __init__(self, last: Path) -> None:
        self.last = last
        self._settings: list[tuple[Key, Path]] = []  # a later one replaces an earlier one

    @property
    def files(self) -> set[Path]:
        return {self.last, *(file for _, file in self._settings)}

    def note(self, key: Key, file: Path) -> None:
        self._settings.append((key, file))

    def of(self, key: Key) -> Path:
        return next((file for own, file in reversed(self._settings) if _overlap(own, key)), self.last)

    def choose(self, versions: Mapping[Path, Any], key: Key = ()) -> Any:
        """Takes each value from the version of the file that set it. The versions have one shape."""
        own = versions[self.last]
        if all(each == own for each in versions.values()):
            return own
        if not isinstance(own, dict | list | tuple):
            return versions[self.of(key)]
        chosen = {
            name: self.choose({file: each[name] for file, each in versions.items()}, (*key, str(name)))
            for name in (own if isinstance(own, dict) else range(len(own)))
        }
        return chosen if isinstance(own, dict) else list(chosen.values())


def read_extended(
    path: Path, root: type[Section], overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], Origins]:
    """The settings of a file over those of the files that it extends. Of the overrides, `extends` is used."""
    document: dict[str, Any] = {}
    origins = Origins(path)
    for file, own in reversed(list(_chain(path, overrides))):
        document = _merged(document, own, root, (), file, origins)
    return document, origins


def variables_named(path: Path, overrides: Mapping[str, Any]) -> set[str]:
    """The environment variables in a file, in those that it extends and in the overrides, set or not."""
    files = [file for file, _ in _chain(path.expanduser(), overrides)]
    return variables_in([*map(read_file, files), *overrides.values()])


def _chain(path: Path, overrides: Mapping[str, Any]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The file, then the one that it extends, and so on."""
    document = read_file(path) | {key: value for key, value in overrides.items() if key == EXTENDS}
    seen: dict[tuple[str, str], Path] = {}
    while True:
        seen[_identity(path)], name = path, document.pop(EXTENDS, None)
        yield path, document
        if name is None:
            return
        if not isinstance(name, str | Path) or not name or "://" in str(name) or "\0" in str(name):
            raise UserError(f"{path}: extends: must be the path of one local file, such as base.yaml")
        try:
            base = path.parent / os.path.expanduser(expand_text(str(name), EXTENDS, {}))
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        if ".." in base.parts:  # its paths must come out as they do when it is loaded itself
            base = Path(*_identity(base))
        if _identity(base) in seen:
            circle = " extends ".join(map(str, [*seen.values(), base]))
            raise UserError(f"{path}: extends: leads in a circle ({circle}); remove one of these")
        if not os.path.exists(base):
            raise UserError(
                f"{path}: extends: {base} does not exist; a relative path starts at this file's folder"
            )
        path, document = base, read_file(base)


def _identity(path: Path) -> tuple[str, str]:
    """A link to a file is another config than that file, since its paths start at the link's folder."""
    return os.path.realpath(path.parent), path.name


def _merged(
    base: dict[str, Any], own: dict[str, Any], section: Any, prefix: Key, file: Path, origins: Origins
) -> dict[str, Any]:
    """A group is merged key by key, and all else is replaced. `section` is None where the keys are free."""
    merged = dict(base)
    for name, value in own.items():
        field = section and section.model_fields.get(name)
        kinds, before = alternatives(field.annotation) if field else (None,), base.get(name)
        inner = kinds[0] if is_section(kinds[0]) else None
        is_group = inner or get_origin(kinds[0]) is dict
        if is_group and isinstance(value, dict):
            if not isinstance(before, dict):  # a name stands for a group with only that name
                before = {} if before is None else {"name": before}
            merged[name] = _merged(before, value, inner, (*prefix, name), file, origins)
        elif not (is_group and value is None and name in base and type(None) not in kinds):  # an empty group
            merged[name] = value
            origins.note((*prefix, str(name)), file)
    return merged


def _overlap(written: Sequence[str], full: Sequence[str]) -> bool:
    """Whether one key lies within the other. As it is written, a key may leave out the 0 of a list of one."""
    if not written or not full:
        return True
    if written[0] == full[0]:
        return _overlap(written[1:], full[1:])
    return full[0] == "0" and not written[0].isdecimal() and _overlap(written, full[1:])
