"""What to save, and whether in full. These are pure functions."""

from collections.abc import Sequence
from typing import NamedTuple

from passes.commit import resume
from passes.schedule import Due
from passes.state import TrainerState
from ps_trainer.clock import MINUTES_PER_DAY, Pass
from ps_trainer.config.passes import FULL_CHECKPOINT_EVERY, PassSettings
from ps_trainer.store.record import Record, Ref
from ps_trainer.store.snapshot import Manifest

NOTHING = Due(checkpoint=False, dump=False)

_SHORT_DUMP_CHAIN = 60  # a base and its deltas, which load quickly however small the base is
_OPENING_BYTES = 1 << 20  # the requests that open a snapshot in a store take as long as reading this much


class SnapshotSize(NamedTuple):
    keys: int
    bytes: int

    @classmethod
    def of(cls, manifest: Manifest) -> "SnapshotSize":
        return cls(sum(info.count for info in manifest.files), sum(info.size for info in manifest.files))


def after_pass(due: Due, pass_: Pass, last: Record, may_publish: bool) -> Due:
    """A dump that is due is left out under a hold, and if serving has seen the pass before a crash."""
    return due._replace(dump=due.dump and may_publish and not resume.is_published(last, pass_))


def unsaved_pass(finished: Pass | None, last: Record) -> Pass | None:
    """The last whole pass, if no checkpoint holds it."""
    return finished if finished and finished.end > (resume.next_minute(last) or 0) else None


def latest_pass(state: TrainerState, last: Record) -> Pass | None:
    """The pass after which the servers' weights stand. None within a pass, and before the first."""
    return None if state.progress else state.finished or (last.checkpoint.pass_ if last.checkpoint else None)


def repairs(damaged: Due, state: TrainerState, last: Record) -> tuple[Pass | None, Due]:
    """The pass whose weights the servers hold, and which of the damaged snapshots these can replace."""
    if not (pass_ := latest_pass(state, last)):
        return None, NOTHING
    # After a crash the served dump may be newer than the weights, and must not be replaced by older ones.
    has_caught_up = last.dump is not None and last.dump.pass_.end <= pass_.end
    return pass_, damaged._replace(dump=damaged.dump and state.guard.may_publish and has_caught_up)


def republishes(restored: Ref | None, last: Record, may_publish: bool) -> bool:
    """Whether a rollback publishes the restored weights, since serving has seen passes that it undoes."""
    return bool(restored and last.dump and last.dump.pass_.end > restored.pass_.end and may_publish)


def dump_parent(latest: Ref | None, chain: Sequence[SnapshotSize], pass_: Pass) -> Ref | None:
    """The first dump at or after the end of a day is a base, and so is one that would lengthen a slow chain.

    `chain` has the sizes of the last base, and then of each delta since.
    """
    if not latest or latest.pass_.end // MINUTES_PER_DAY != pass_.end // MINUTES_PER_DAY:
        return None
    return None if len(chain) >= _SHORT_DUMP_CHAIN and _is_slow_to_load(chain) else latest


def checkpoint_parent(latest: Ref | None, chain: Sequence[SnapshotSize], passes: PassSettings) -> Ref | None:
    """A checkpoint is full when a restore would have too much to read.

    `chain` has the sizes of the last full checkpoint, and then of each incremental one since.
    """
    if not latest or sum(each.keys for each in chain[1:]) > 2 * chain[0].keys:
        return None
    if passes.full_checkpoint_every:
        return None if len(chain) >= passes.full_checkpoint_every else latest
    spans_a_day = len(chain) * passes.passes_per_checkpoint * passes.minutes >= MINUTES_PER_DAY
    return (
        None if len(chain) >= FULL_CHECKPOINT_EVERY and (spans_a_day or _is_slow_to_load(chain)) else latest
    )


def _is_slow_to_load(chain: Sequence[SnapshotSize]) -> bool:
    """Whether the changes cost as much as the full snapshot. A new one then at most doubles the writing."""
    return sum(each.bytes + _OPENING_BYTES for each in chain[1:]) >= chain[0].bytes
