"""What the next record of the donefile says, given the last one. These are pure functions."""

from collections.abc import Sequence
from dataclasses import replace

from passes.commit import resume
from passes.state import TrainerState
from ps_trainer.clock import MINUTES_PER_DAY, Pass
from ps_trainer.config import Config
from ps_trainer.config.passes import FULL_CHECKPOINT_EVERY, RETAINED, PassSettings
from ps_trainer.store.record import Record, Ref, Skip


def after_passes(record: Record, state: TrainerState, config: Config) -> Record:
    """The record, extended over the passes that have finished since."""
    if not (pass_ := state.finished):
        return record
    return replace(
        record,
        kind="pass",
        day=pass_.day,
        through=pass_,
        skips=_reachable_skips(record, pass_, config),
        lr_factor=state.lr_factor,
        rollbacks=state.rollbacks,
        reason=None,
    )


def with_dump(record: Record, dump: Ref, now: float) -> Record:
    return replace(record, dump=dump, base_key=record.base_key if dump.parent else record.next_base_key(now))


def after_save(
    record: Record,
    state: TrainerState,
    config: Config,
    dump: Ref | None,
    checkpoint: Ref | None,
    *,
    best: bool,
    now: float,
) -> Record:
    """Names the snapshots that were written. A checkpoint from within a pass is provisional."""
    record = after_passes(record, state, config)
    if dump:
        record = with_dump(record, dump, now)
    if checkpoint and state.progress:
        return replace(
            record, kind="provisional", day=checkpoint.pass_.day, provisional=checkpoint, reason=None
        )
    if checkpoint:
        return replace(
            record, checkpoint=checkpoint, provisional=None, best=checkpoint if best else record.best
        )
    return record


def after_restore(
    record: Record, loaded: Ref | None, passes: PassSettings, reason: str | None
) -> list[Record]:
    """The records that say where the servers stand, once they have loaded that checkpoint."""
    needed = []
    if loaded != (record.provisional or record.checkpoint):
        needed.append(record := going_back(record, loaded, reason or "a later checkpoint is damaged"))
    if not record.provisional and (gap := resume.gap(passes, record)):
        needed.append(going_back(record, loaded, gap))
    return needed


def going_back(record: Record, checkpoint: Ref | None, reason: str) -> Record:
    """Gives up everything after a whole-pass checkpoint, except what was published."""
    covered = [ref.pass_ for ref in (checkpoint, record.dump) if ref]
    through = max(covered, key=lambda pass_: pass_.end, default=None)
    return replace(
        record,
        kind="abandon",
        day=through.day if through else record.day,
        through=through,
        checkpoint=checkpoint,
        provisional=None,
        best=record.best_up_to(checkpoint),
        reason=reason,
    )


def leaving_out(
    record: Record,
    checkpoint: Ref | None,
    bad: Pass,
    reason: str,
    lr_factor: float,
    late_files: Sequence[str] = (),
) -> Record:
    """Goes back to the checkpoint, and notes that the bad pass is to be skipped."""
    return replace(
        going_back(replace(record, day=bad.day), checkpoint, reason),
        kind="rollback",
        skips=(*record.skips, Skip(bad.start, bad.end, reason, lr_factor, tuple(late_files))),
        rollbacks=record.rollbacks + 1,
    )


def _reachable_skips(record: Record, pass_: Pass, config: Config) -> tuple[Skip, ...]:
    """A skip can be forgotten once no checkpoint from before it is retained."""
    # Checkpoints are at most a day apart. Retention keeps a checkpoint's chain, and the chain before it.
    oldest = (
        pass_.end - max(config.retention.days, config.retention.checkpoints or RETAINED) * MINUTES_PER_DAY
    )
    if record.best:
        oldest = min(oldest, record.best.pass_.end)
    oldest -= (2 * (config.passes.full_checkpoint_every or FULL_CHECKPOINT_EVERY) + 1) * MINUTES_PER_DAY
    return tuple(skip for skip in record.skips if skip.end > oldest)
