"""Keeps values that come from the environment, and may be credentials, out of all that is stored or shown.

In `data.command` and the arguments of a user's model, loading a config turns `${NAME}` into the reference
`${env.NAME}`, which is expanded only where the command or the model runs. The two spellings differ so that
a stored `${NAME}` stays the plain text that a shell command means by it.
"""

import os
import re

from ps_trainer.errors import UserError

REFERENCE = re.compile(r"\$\{env\.(\w+)\}")
_SHORTEST_SECRET = 6
_LONGEST_DATE = 10  # in digits

_read: dict[str, str] = {}
"""`${NAME}` by its value, for each variable that this process has read."""

url_parts: dict[str, str] = {}
"""The parts of the config's URLs that may hold a credential from a variable, and how each was written."""


def reference_to(name: str) -> str:
    return f"${{env.{name}}}"


def value_of(name: str, key: str) -> str:
    """Reads a variable for the setting `key`. From then on, `hide` masks its value."""
    if not (value := os.environ.get(name)):
        raise UserError(
            f"{key}: the job read this from the environment variable {name}, whose value is not stored; "
            f"export {name} here too"
        )
    _read[value] = f"${{{name}}}"
    return value


def expand(text: str, key: str) -> str:
    return REFERENCE.sub(lambda match: value_of(match[1], key), text)


def may_be_secret(value: str) -> bool:
    """Short values and dates do not count, since masking them would garble other text."""
    return len(value) >= _SHORTEST_SECRET and not (value.isdigit() and len(value) <= _LONGEST_DATE)


def hide(text: str) -> str:
    """Puts `${NAME}` in place of each value that was read."""
    return _replace(text, {value: name for value, name in _read.copy().items() if may_be_secret(value)})


def hide_in_urls(text: str) -> str:
    return _replace(text, url_parts)


def _replace(text: str, replacements: dict[str, str]) -> str:
    if not replacements:
        return text
    longest_first = sorted(replacements, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), lambda match: replacements[match[0]], text)
