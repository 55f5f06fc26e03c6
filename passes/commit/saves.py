"""What to save, and whether in full. These are pure functions."""

from collections.abc import Sequence

from passes.commit import resume
from passes.schedule import Due
from passes.state import TrainerState
from ps_trainer.clock import MINUTES_PER_DAY, Pass
from ps_trainer.store.record import Record, Ref

NOTHING = Due(checkpoint=False, dump=False)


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


def dump_parent(latest: Ref | None, pass_: Pass) -> Ref | None:
    """The first dump at or after the end of a day is a base."""
    return latest if latest and latest.pass_.end // MINUTES_PER_DAY == pass_.end // MINUTES_PER_DAY else None


def checkpoint_parent(latest: Ref | None, chain_keys: Sequence[int], full_every: int) -> Ref | None:
    """A checkpoint is full when a restore would have too much to read.

    `chain_keys` counts the keys of the last full checkpoint, and then those of each incremental one since.
    """
    full, *increments = chain_keys or [0]
    return None if len(chain_keys) >= full_every or sum(increments) > 2 * full else latest
