"""How checkpoints store the rows that are kept for rehearsal. Each holds those that its parent lacks."""

from passes.execution.recent_rows import RecentRows
from ps_trainer.arrays import Arrays
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import RECENT, Manifest, read_arrays


def write_recent_rows(recent: RecentRows, *, is_full: bool) -> dict[str, Arrays]:
    """The file by its role, if there is anything to write. The rows then count as saved."""
    count, recent.unsaved = len(recent) if is_full else recent.unsaved, 0
    return {RECENT: {"rows": recent.newest(count)}} if count else {}


def read_recent_rows(output: Output, chain: list[Manifest], into: RecentRows) -> None:
    lacking, parts = chain[-1].state["recent_rows"], []
    for manifest in reversed(chain):
        for info in manifest.files:
            if info.role == RECENT and lacking:
                parts.append(read_arrays(output, manifest, info)["rows"][-lacking:])
                lacking -= len(parts[-1])
    for part in reversed(parts):
        into.add(part)
    into.unsaved = 0
