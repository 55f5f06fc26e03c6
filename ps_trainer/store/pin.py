"""The pin, which holds serving on one dump. It is a file beside the donefile, so it needs no job or lease."""

from ps_trainer.errors import DamageError, UserError
from ps_trainer.store.donefile import Donefile, Ref
from ps_trainer.store.output import Output

PIN = "pin.txt"  # holds the path of the dump


def pinned_path(output: Output) -> str:
    """Empty if nothing is pinned."""
    return output.read_or_empty(PIN).decode(errors="replace").strip()


def pinned_dump(output: Output, donefile: Donefile) -> Ref | None:
    """None also if the donefile knows no such dump."""
    return donefile.find(path) if (path := pinned_path(output)) else None


def served_dump(output: Output, donefile: Donefile) -> Ref | None:
    """The pinned dump, or else the latest. This refreshes the donefile."""
    path = pinned_path(output)  # read first, since it may name a dump that has only just been committed
    donefile.refresh()
    if not path:
        return donefile.last.dump
    if not (path.startswith("inference/") and (dump := donefile.find(path))):
        raise DamageError(f"{output.path(PIN)} names no dump of this output")
    return dump


def pin(output: Output, at: str) -> Ref:
    """Pins the dump that `at` names as DAY/PASS."""
    dump, before = _published(output).named_dump(at), pinned_path(output)
    _require_files(output, dump)
    output.write(PIN, dump.path.encode())
    try:
        _require_files(output, dump)  # A running job may have removed it before it saw the pin.
    except DamageError:
        output.write(PIN, before.encode())
        raise
    return dump


def release(output: Output) -> tuple[bool, Ref]:
    """Returns whether a dump was pinned, and the latest."""
    latest, was_pinned = _published(output).last.dump, bool(pinned_path(output))
    assert latest
    if output.exists(PIN):
        output.remove(PIN)
        output.sync("")
    return was_pinned, latest


def _published(output: Output) -> Donefile:
    if not (donefile := Donefile(output)).last.dump:
        raise UserError(f"{output.url} holds no dump; give the output folder of a job that has published one")
    return donefile


def _require_files(output: Output, dump: Ref) -> None:
    from ps_trainer.store.snapshot import read_chain  # it loads NumPy, which `status` does without

    for manifest in read_chain(output, dump):
        for name in sorted({info.name for info in manifest.files}.difference(output.list(manifest.folder))):
            raise DamageError(f"{output.path(manifest.folder)}/{name} is missing; pin another dump")
