"""The snapshot folders that lie in an output, and the one among them that a user names as DAY/PASS."""

import re
from collections.abc import Iterable

from ps_trainer.clock import Pass
from ps_trainer.config.days import parse_pass
from ps_trainer.errors import UserError
from ps_trainer.store.output import Output
from ps_trainer.store.record import Ref

KINDS = ("checkpoints", "inference")
FOLDER_NAME = re.compile(r"\d{8}-\d{4}-[0-9a-f]{12}")
MANIFEST = "manifest.json"
_LISTED = 12


def list_folders(output: Output) -> list[str]:
    """The snapshot folders. Folders with other names belong to the user, and are left out."""
    return [f"{kind}/{name}" for kind in KINDS for name in output.list(kind) if FOLDER_NAME.fullmatch(name)]


def named_pass(text: str, minutes: int) -> Pass:
    if "/" not in text:
        raise UserError(f'"{text}" is not a pass; write DAY/PASS, such as 20240101/6')
    try:
        start = parse_pass(text, minutes)
    except ValueError as error:
        raise UserError(str(error)) from None
    return Pass(start, start + minutes, minutes)


def find_retained(output: Output, newest_first: Iterable[Ref], text: str, kind: str) -> Ref:
    """The newest of these snapshots that ends with the named pass, and that retention has not removed."""
    folders = set(list_folders(output))
    retained = [ref for ref in newest_first if ref.path in folders]
    # `passes.minutes` may have changed over time. Passes of one minute allow any number that a pass can have.
    wanted = str(named_pass(text, 1))
    for ref in retained:
        if str(ref.pass_) == wanted:
            return ref
    names = list(dict.fromkeys(str(ref.pass_) for ref in retained))
    day_ends = {str(ref.pass_) for ref in retained if ref.pass_.ends_day}
    listed = [*names[:_LISTED], *[name for name in names[_LISTED:] if name in day_ends][:_LISTED]]
    choices = ", ".join(listed) + f" and {len(names) - len(listed)} older" * (len(names) > len(listed))
    fix = f"choose one of {choices}" if names else "it has none"
    raise UserError(f"{output.url} retains no {kind} of {wanted}; {fix}")
