"""Rewrites checkpoints and dumps without some ids. Each keeps its folder, its format and its other files.

1. The files that change are written under new names, and the new manifest beside the old.
2. One record gives the new digests of a full snapshot and of all that build on it. That is the commit.
3. The new manifests take the place of the old ones, and the files that they do not list are removed.
"""

import json
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import msgspec
import numpy as np
import safetensors.numpy

from ps_trainer.arrays import Arrays, to_json_array
from ps_trainer.data.erased import is_among, without_erased
from ps_trainer.data.features.subsets import made_from
from ps_trainer.data.rows import Rows
from ps_trainer.errors import DamageError, UserError
from ps_trainer.metrics.groups import hash_groups
from ps_trainer.spec import ModelSpec
from ps_trainer.store import snapshot
from ps_trainer.store.donefile import Donefile, Ref
from ps_trainer.store.erasure.targets import Targets
from ps_trainer.store.erasure.texts import cleaned
from ps_trainer.store.folders import MANIFEST, list_folders
from ps_trainer.store.lease import Lease
from ps_trainer.store.output import Output
from ps_trainer.store.pin import pinned_dump
from ps_trainer.store.record import checksum
from ps_trainer.store.retention import with_ancestors
from ps_trainer.store.rows import DELETED, KEYS
from ps_trainer.store.snapshot import FileInfo, Manifest


def retained_specs(output: Output, donefile: Donefile) -> list[ModelSpec]:
    """The distinct specs of the snapshots, newest first. This needs no lease."""
    specs: list[ModelSpec] = []
    for ref in sorted(_committed(output, donefile), key=lambda ref: ref.pass_, reverse=True):
        with suppress(DamageError):
            if (spec := snapshot.read_manifest(output, ref).spec) not in specs:
                specs.append(spec)
    if not specs:
        raise UserError(f"{output.url} holds no checkpoint or dump; give the output folder of a job")
    return specs


def erase_from_snapshots(output: Output, donefile: Donefile, lease: Lease, targets: Targets) -> list[str]:
    """Returns notes on the damaged snapshots that it had to remove."""
    if not lease.is_fenced:  # Otherwise the previous writer may yet commit what looks like a leftover.
        _commit(donefile, lease, {})
    committed, last, notes = _committed(output, donefile), donefile.last, []
    for leftover in set(list_folders(output)).difference(ref.path for ref in committed):
        lease.check()
        output.remove(leftover)
    in_use = filter(None, (last.checkpoint, last.provisional, last.dump, pinned_dump(output, donefile)))
    needed = with_ancestors(output, donefile, in_use)
    for family in _families(output, donefile, committed):
        digests: dict[str, str] = {}
        whole = []
        for ref in family:
            try:
                if (digest := _rewrite(output, ref, digests, targets)) != ref.digest:
                    digests[ref.path] = digest
                whole.append(msgspec.structs.replace(ref, digest=digest))
            except DamageError as error:
                if ref.path in needed:
                    raise DamageError(
                        f"{error}, so the ids are not all erased. Let the job replace that snapshot, or roll "
                        "back to before it, and run `erase` again"
                    ) from None
                lease.check()
                output.remove(ref.path)
                notes.append(f"Removed {ref.path} whole: {error}.")
        if digests:
            _commit(donefile, lease, digests)
        for ref in whole:
            _tidy(output, ref, lease)
    return notes


def _committed(output: Output, donefile: Donefile) -> list[Ref]:
    return list(filter(None, map(donefile.find, list_folders(output))))


def _families(output: Output, donefile: Donefile, refs: list[Ref]) -> list[list[Ref]]:
    """Each full snapshot with those that build on it, parents first."""
    families: dict[str, list[tuple[int, Ref]]] = defaultdict(list)
    for ref in refs:
        chain = list(with_ancestors(output, donefile, [ref]))
        families[chain[-1]].append((len(chain), ref))
    return [[ref for _, ref in sorted(own, key=lambda each: each[0])] for own in families.values()]


def _commit(donefile: Donefile, lease: Lease, digests: dict[str, str]) -> None:
    last = donefile.last
    is_new_base = last.dump is not None and last.dump.path in digests
    record = replace(
        last.with_digests(digests),
        kind="erase",
        base_key=last.next_base_key(time.time()) if is_new_base else last.base_key,
        reason="ids were erased",
        rewritten=tuple(digests.items()),
    )
    donefile.append(record, lease)


def _rewrite(output: Output, ref: Ref, digests: dict[str, str], targets: Targets) -> str:
    """Returns the snapshot's new digest. `digests` has those of its ancestors that have changed."""
    manifest, before = snapshot.read_manifest(output, ref), json.loads(snapshot.manifest_bytes(output, ref))
    files = [_rewrite_file(output, manifest, info, targets) for info in manifest.files]
    stored = before | {
        "files": msgspec.to_builtins(list(filter(None, files))),
        "state": cleaned(before["state"], targets),
    }
    if ref.parent in digests:
        stored["parent"] = before["parent"] | {"digest": digests[ref.parent]}
    if (text := json.dumps(stored)) == json.dumps(before):
        return ref.digest
    digest = checksum(text.encode())
    output.write(f"{ref.path}/{snapshot.staged_manifest(digest)}", text.encode())
    output.sync(ref.path)
    return digest


def _rewrite_file(output: Output, manifest: Manifest, info: FileInfo, targets: Targets) -> FileInfo | None:
    """None if nothing of the file is left."""
    if info.role == snapshot.RECENT:  # These rows hold embeddings but no ids, so none can be told apart.
        return None
    if not (clean := _CLEANERS.get(info.role)):
        return info
    before = safetensors.numpy.load(snapshot.read_bytes(output, manifest.folder, info))
    if not (arrays := clean(before, manifest.spec, targets)):
        return None
    if all(arrays[name] is array for name, array in before.items()):
        return info
    name, count = (
        f"{info.name.partition('.')[0]}.{secrets.token_hex(4)}.safetensors",
        len(arrays.get("id", ())),
    )
    return snapshot.write_arrays(
        output, manifest.folder, name, arrays, role=info.role, shard=info.shard, count=count
    )


def _tidy(output: Output, ref: Ref, lease: Lease) -> None:
    """Also finishes what an earlier attempt has committed, and removes what it has not."""
    names, manifest = output.list(ref.path), snapshot.read_manifest(output, ref)
    if unlisted := set(names) - {MANIFEST, *(info.name for info in manifest.files)}:
        lease.check()
        output.write(f"{ref.path}/{MANIFEST}", snapshot.manifest_bytes(output, ref))
        for name in unlisted:
            output.remove(f"{ref.path}/{name}")
        output.sync(ref.path)


def _clean_keys(arrays: Arrays, _: ModelSpec, targets: Targets) -> Arrays:
    found = targets.find_keys(arrays["id"], arrays["table"], json.loads(arrays["about"].tobytes())["tables"])
    if found.all():
        return {}
    return arrays | {name: each[~found] for name, each in arrays.items() if name != "about" and found.any()}


def _clean_added(arrays: Arrays, spec: ModelSpec, targets: Targets) -> Arrays:
    rows = Rows.from_arrays(arrays)
    kept = without_erased(rows, made_from(spec.data, spec.data.added), targets.fingerprints)
    return kept.to_arrays() if len(kept) else {}


def _clean_tallies(arrays: Arrays, _: ModelSpec, targets: Targets) -> Arrays:
    """A slice of an erased value loses its name, and the rows of an erased group go."""
    arrays = dict(arrays)
    for prefix in [name.removesuffix("index") for name in arrays if name.endswith("/index")]:
        index, renamed = json.loads(arrays[f"{prefix}index"].tobytes()), {}
        for column, (names, by_id) in index["slices"].items():
            ids = np.array([id_ for id_, _ in by_id], np.uint64)
            gone = {by_id[at][1] for at in np.flatnonzero(is_among(ids, targets.in_column(column)))}
            gone.update(at for at, name in enumerate(names) if targets.is_named(column, name))
            by_id[:] = [each for each in by_id if each[1] not in gone]
            for at in gone:
                renamed[column, names[at]] = names[at] = f"(erased {secrets.token_hex(3)})"
        if renamed:
            index["ranked"] = [key and [key[0], renamed.get(tuple(key), key[1])] for key in index["ranked"]]
            arrays[f"{prefix}index"] = to_json_array(index)
        grouped, hashes = f"{prefix}grouped/", hash_groups(targets.in_column(index["group"]))
        if (found := np.isin(arrays.get(f"{grouped}hashes", hashes[:0]), hashes)).any():
            arrays |= {name: each[~found] for name, each in arrays.items() if name.startswith(grouped)}
    return arrays


_CLEANERS: dict[str, Callable[[Arrays, ModelSpec, Targets], Arrays]] = {
    KEYS: _clean_keys,
    DELETED: _clean_keys,
    snapshot.ADDED: _clean_added,
    "tallies": _clean_tallies,
}
"""By role. Each returns the very arrays that it was given if they hold none of the ids."""
