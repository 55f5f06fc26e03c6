"""Finds the keys in which configs differ, in the plain values that checkpoints store."""

from collections.abc import Iterator, Sequence
from typing import Any

_FREE_KEYS = ("model.args", "].embedding")  # groups that hold only the keys that the user wrote


def differing_settings(versions: Sequence[Any], key: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Each such key, with its value in every config. A key that some release lacks is left out.

    Features and the like are matched by name, so a list of them gives its names and what differs within.
    """
    if all(each == versions[0] for each in versions):
        return
    if all(isinstance(each, dict) for each in versions):
        for name in dict.fromkeys(name for each in versions for name in each):
            if key.endswith(_FREE_KEYS) or all(name in each for each in versions):
                yield from differing_settings(
                    [each.get(name) for each in versions], f"{key}.{name}".lstrip(".")
                )
        return
    named = [items for each in versions if (items := _by_name(each)) is not None]
    if len(named) < len(versions) or key.startswith("model.args"):
        yield key, list(versions)
        return
    if any(list(each) != list(named[0]) for each in named):
        yield key, [list(each) for each in named]
    for name in named[0]:
        if all(name in each for each in named):
            yield from differing_settings([each[name] for each in named], f"{key}[{name}]")


def _by_name(items: Any) -> dict[str, Any] | None:
    """None unless it is a list of groups with distinct names. A stage goes by its start."""
    if not isinstance(items, list) or not all(isinstance(each, dict) for each in items):
        return None
    named = {str(each.get("name") or each.get("start")): each for each in items}
    return named if len(named) == len(items) else None
