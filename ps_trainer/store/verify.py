"""Checks the donefile, and every file of the retained checkpoints and dumps against its checksum."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from ps_trainer.config.passes import RetentionSettings
from ps_trainer.errors import DamageError, UserError
from ps_trainer.store.donefile import DONEFILE, Donefile, Ref
from ps_trainer.store.erasure.fingerprints import StoredFingerprints
from ps_trainer.store.folders import list_folders
from ps_trainer.store.output import Output
from ps_trainer.store.pin import pinned_dump
from ps_trainer.store.retention import retained, with_ancestors
from ps_trainer.store.snapshot import read_bytes, read_manifest


@dataclass
class Findings:
    records: int = 0
    checkpoints: int = 0
    dumps: int = 0
    files: int = 0
    bytes: int = 0
    damage: list[str] = field(default_factory=list)
    is_dump_damaged: bool = False


def verify(output: Output) -> Findings:
    """Finds all the damage in an output. It takes no lease, so a job may be running."""
    try:
        donefile = Donefile(output)
        donefile.refuse_orphans()
        deque(donefile.newest_first(), 0)  # Opening an object store's donefile reads only the latest records.
    except DamageError as error:
        return Findings(damage=[str(error)])
    if not donefile.last.sequence and not output.exists(DONEFILE):
        raise UserError(f"{output.url} has no {DONEFILE}; name the output of a job that has committed")

    findings = Findings(records=donefile.last.sequence, damage=[donefile.flaw] if donefile.flaw else [])
    checked = _expected(output, donefile)
    damage = {path: _check(output, ref, findings) for path, ref in sorted(checked.items())}
    if donefile.refresh():  # A job may have removed or rewritten snapshots meanwhile, which is no damage.
        still = (path for path in _expected(output, donefile) if donefile.find(path) == checked.get(path))
        damage = {path: damage.get(path, []) for path in sorted(still)}
    findings.damage += [message for messages in damage.values() for message in messages]
    try:
        StoredFingerprints(output).verify()
    except DamageError as error:
        findings.damage.append(str(error))
    served = with_ancestors(output, donefile, filter(None, [donefile.last.dump]))
    findings.is_dump_damaged = any(map(damage.get, served))
    return findings


def _expected(output: Output, donefile: Donefile) -> dict[str, Ref]:
    """The snapshots that must be whole, by path.

    An older snapshot with no file left is not among them: it was removed under other settings, or on purpose.
    """
    current, settings = donefile.last.refs, RetentionSettings()
    for ref in filter(None, (donefile.last.provisional, donefile.last.checkpoint)):
        with suppress(DamageError):
            stored = read_manifest(output, ref).settings["retention"]
            settings = RetentionSettings.model_validate(stored, extra="ignore")
            break
    older = [
        ref for ref in retained(output, donefile, settings, list_folders(output)) if output.list(ref.path)
    ]
    return with_ancestors(output, donefile, filter(None, [*current, *older, pinned_dump(output, donefile)]))


def _check(output: Output, ref: Ref, findings: Findings) -> list[str]:
    if ref.path.startswith("checkpoints/"):
        findings.checkpoints += 1
    else:
        findings.dumps += 1
    try:
        files = read_manifest(output, ref).files
    except DamageError as error:
        return [str(error)]
    findings.files += 1 + len(files)
    findings.bytes += sum(info.size for info in files)
    damage = []
    for info in files:
        try:
            read_bytes(output, ref.path, info)
        except DamageError as error:
            damage.append(str(error))
    return damage
