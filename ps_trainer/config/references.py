"""What becomes of a `${NAME}` in a config: its value, or a reference to it if that may be a credential."""

import os
import re
import socket
from typing import Any

from ps_trainer import variables
from ps_trainer.config.text import read_value
from ps_trainer.errors import UserError
from ps_trainer.storage import is_url

_WRITTEN = re.compile(r"\$(\$?)\{([^}]*)\}")
_TIME = re.compile(r"%[YmdHM]")
# Switches, rates, sizes and lists of them. A longer whole number may be a PIN.
_NO_SECRET = re.compile(r"(?:true|false|null|[][, -]|\d{1,5}(?!\d)(?:\.\d+(?!\d))?(?:e-\d\d?)?)+")


def expand_text(text: str, key: str, written: dict[str, str]) -> Any:
    """The value of the setting `key`. `written` maps each result to its original, for messages."""
    if not _WRITTEN.search(text):
        return text
    expanded = _substitute(text, key)
    written[expanded] = text
    is_argument = key.startswith("model.args")
    if is_argument and (key.startswith("model.args.towers") or _NO_SECRET.fullmatch(expanded)):
        # Pydantic converts text to each key's type, but a model's arguments have none and are read as YAML.
        return read_value(expanded, key) if _WRITTEN.fullmatch(text) else expanded
    if is_argument or key.startswith("data.command"):
        return _WRITTEN.sub(
            lambda match: match[0][1:] if match[1] else variables.reference_to(match[2]), text
        )
    if is_url(expanded) and "storage_options" not in key:
        _note_url(text, expanded, key)
    return expanded


def expand_arguments(node: Any, *, are_secret: bool = True, key: str = "model.args") -> Any:
    """A model's arguments with values in place of their references. With `are_secret`, logs mask those."""
    if isinstance(node, dict):
        return {
            name: expand_arguments(item, are_secret=are_secret, key=f"{key}.{name}")
            for name, item in node.items()
        }
    if isinstance(node, list | tuple):
        return type(node)(expand_arguments(item, are_secret=are_secret, key=key) for item in node)
    if not isinstance(node, str):
        return node
    if are_secret:
        text = variables.expand(node, key)
    else:
        text = variables.REFERENCE.sub(lambda match: _variable(match[1], key), node)
    if not variables.REFERENCE.fullmatch(node):
        return text
    try:
        return read_value(text, key)
    except UserError:  # a password need not be valid YAML, and the message would quote it
        return text


def variables_in(node: Any) -> set[str]:
    """The names that the texts in a document read from the environment."""
    if isinstance(node, str):
        return {match[2] for match in _WRITTEN.finditer(node) if not match[1] and match[2].isidentifier()}
    if isinstance(node, dict):
        return variables_in(list(node.values()))
    return set().union(*map(variables_in, node)) if isinstance(node, list | tuple) else set()


def _substitute(text: str, key: str) -> str:
    return _WRITTEN.sub(lambda match: match[0][1:] if match[1] else _variable(match[2], key), text)


def _variable(name: str, key: str) -> str:
    if not name.isidentifier():
        raise UserError(f"{key}: only a plain ${{NAME}} reads the environment; write $${{ for the text ${{")
    if name not in os.environ and "OMPI_COMM_WORLD_SIZE" in os.environ:
        raise UserError(
            f"{key}: the environment variable {name} is not set on {socket.gethostname()}; export it and "
            f"give mpirun the option -x {name}, since Open MPI passes no other variables on to other hosts"
        )
    if not os.environ.get(name):
        state = "is empty" if name in os.environ else "is not set"
        raise UserError(f"{key}: the environment variable {name} {state}; export it, or write the value here")
    return os.environ[name]


def _note_url(text: str, url: str, key: str) -> None:
    """Has `redact` hide the variables that it would miss: a user name alone, and any part of a web address.

    A bucket or a path in a store is no credential, and stays readable.
    """
    for match in _WRITTEN.finditer(text):
        start, value = _substitute(text[: match.end()], key), _substitute(match[0], key)
        is_user = re.fullmatch(r"[^/]*://[^/]*", start) and re.match(r"[^/]*@", url[len(start) :])
        if match[1] or not (is_user or re.search(r"https?://.", start)):
            continue
        if _TIME.search(text, 0, match.start()):  # the URL's start changes with each partition
            if variables.may_be_secret(value):
                variables.url_parts[value] = match[0]
        else:
            variables.url_parts[_TIME.split(start)[0]] = text[: match.end()]
