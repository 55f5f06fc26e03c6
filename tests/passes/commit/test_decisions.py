"""The decisions of the pass loop, the committer and the restorer, each as a table of cases."""

from dataclasses import replace
from itertools import pairwise

import pytest

from passes.commit import records, resume, saves
from passes.commit.saves import SnapshotSize
from passes.guard.verdict import GuardState, Hold
from passes.schedule import Due, due, passes_from
from passes.state import PassProgress, TrainerState
from ps_trainer.config import Config
from ps_trainer.config.passes import PassSettings
from ps_trainer.store.record import Record, Ref, Skip
from tests.store.commits import SPEC, hour

CONFIG = Config(
    output="out", passes={"days": "20240101+"}, data={"path": "%Y%m%d%H", "label": "y", "sparse": "a"}
)
BOTH, CHECKPOINT, DUMP, NOTHING = Due(True, True), Due(True, False), Due(False, True), Due(False, False)


def ref(number, parent=None):
    return number and Ref(f"snapshot/{number}", "", hour(number), parent)


def record(checkpoint=None, dump=None, provisional=None, best=None, **fields):
    """The snapshots are given by the numbers of their passes."""
    through = max(checkpoint or 0, dump or 0) or None
    refs = {"checkpoint": checkpoint, "dump": dump, "provisional": provisional, "best": best}
    return Record(through=through and hour(through), **{key: ref(n) for key, n in refs.items()}, **fields)


def state(finished=None, within=False, held=None):
    new = TrainerState.new(SPEC)
    new.finished, new.guard = (
        finished and hour(finished),
        GuardState(trained=True, hold=held and Hold(held, 0, ())),
    )
    new.progress = PassProgress(None) if within else None
    return new


def numbers(found):
    """The kind of a record, and the passes of its checkpoint, provisional checkpoint, dump and best."""
    refs = found.checkpoint, found.provisional, found.dump, found.best
    return found.kind, *(each and each.pass_.number for each in refs)


@pytest.mark.parametrize(
    ("due", "last", "may_publish", "expected"),
    [
        pytest.param(BOTH, record(), True, BOTH, id="the first pass"),
        pytest.param(BOTH, record(2, 2), True, BOTH, id="an ordinary pass"),
        pytest.param(CHECKPOINT, record(2, 2), True, CHECKPOINT, id="no dump is due"),
        pytest.param(BOTH, record(2, 2), False, CHECKPOINT, id="under a hold"),
        pytest.param(BOTH, record(1, 3), True, CHECKPOINT, id="published before a crash"),
        pytest.param(DUMP, record(1, 4), True, NOTHING, id="serving is further ahead"),
    ],
)
def test_what_is_saved_after_the_third_pass(due, last, may_publish, expected):
    assert saves.after_pass(due, hour(3), last, may_publish) == expected


@pytest.mark.parametrize(
    ("finished", "last", "expected"),
    [
        pytest.param(None, record(2), None, id="nothing was trained since the restore"),
        pytest.param(1, record(), 1, id="there is no checkpoint yet"),
        pytest.param(3, record(2, 3), 3, id="a dump is no checkpoint"),
        pytest.param(3, record(3), None, id="its checkpoint was due"),
        pytest.param(
            3, record(2, provisional=4), None, id="a provisional checkpoint of the next pass holds it"
        ),
    ],
)
def test_which_pass_a_stop_has_to_save(finished, last, expected):
    assert saves.unsaved_pass(finished and hour(finished), last) == (expected and hour(expected))


@pytest.mark.parametrize(
    ("damaged", "trainer", "last", "pass_", "expected"),
    [
        pytest.param(BOTH, state(3), record(3, 3), 3, BOTH, id="both"),
        pytest.param(DUMP, state(3), record(3, 3), 3, DUMP, id="only the dump"),
        pytest.param(CHECKPOINT, state(4), record(3, 3), 4, CHECKPOINT, id="by newer weights"),
        pytest.param(BOTH, state(), record(3, 3), 3, BOTH, id="just after a restore"),
        pytest.param(BOTH, state(), record(2, 3), 2, CHECKPOINT, id="serving is ahead of the weights"),
        pytest.param(BOTH, state(3, held="why"), record(3, 2), 3, CHECKPOINT, id="under a hold"),
        pytest.param(BOTH, state(3, within=True), record(3, 3), None, NOTHING, id="within a pass"),
        pytest.param(BOTH, state(), record(dump=1), None, NOTHING, id="before the first pass"),
    ],
)
def test_which_damaged_snapshots_are_replaced(damaged, trainer, last, pass_, expected):
    assert saves.repairs(damaged, trainer, last) == (pass_ and hour(pass_), expected)


@pytest.mark.parametrize(
    ("restored", "last", "may_publish", "expected"),
    [
        (2, record(2, 3), True, True),
        (2, record(2, 2), True, False),
        (2, record(2), True, False),
        (2, record(2, 3), False, False),
        (None, record(dump=1), True, False),
    ],
)
def test_a_rollback_publishes_only_where_serving_is_ahead(restored, last, may_publish, expected):
    assert saves.republishes(ref(restored), last, may_publish) == expected


@pytest.mark.parametrize(
    ("latest", "pass_", "is_delta"),
    [(None, 1, False), (1, 2, True), (22, 23, True), (23, 24, False), (24, 25, True), (20, 30, False)],
)
def test_the_first_dump_at_or_after_the_end_of_a_day_is_a_base(latest, pass_, is_delta):
    assert saves.dump_parent(ref(latest), [SnapshotSize(1, 1)], hour(pass_)) == (
        ref(latest) if is_delta else None
    )


@pytest.mark.parametrize(
    ("latest", "chain_keys", "is_incremental"),
    [
        pytest.param(None, [], False, id="the first"),
        pytest.param(None, [100], False, id="the layout has changed"),
        pytest.param(1, [100], True, id="after a full one"),
        pytest.param(3, [100, 100, 100], True, id="at twice its keys"),
        pytest.param(3, [100, 100, 101], False, id="beyond twice its keys"),
        pytest.param(4, [100, 1, 1, 1], False, id="the chain is long enough"),
    ],
)
def test_when_a_checkpoint_is_full(latest, chain_keys, is_incremental):
    chain = [SnapshotSize(keys, 1) for keys in chain_keys]
    parent = saves.checkpoint_parent(
        ref(latest), chain, PassSettings(days="20240101", full_checkpoint_every=4)
    )
    assert parent == (ref(latest) if is_incremental else None)


@pytest.mark.parametrize(
    ("minutes", "full_mb", "checkpoints_apart", "full_apart", "bases_apart"),
    [
        (1440, 1, 1440, 24 * 1440, 1440),
        (60, 1, 60, 1440, 1440),
        (60, 100_000, 60, 1440, 1440),
        (15, 100_000, 15, 1440, 1440),
        (1, 1, 10, 240, 60),
        (1, 238, 10, 1200, 120),
        (1, 100_000, 10, 1440, 1440),
    ],
)
def test_by_default_the_minutes_between_saves_suit_the_passes_and_the_tables(
    minutes, full_mb, checkpoints_apart, full_apart, bases_apart
):
    passes = PassSettings(days=f"20240101+{50 if minutes == 1440 else 3}", minutes=minutes)
    full, changes, latest = SnapshotSize(10**9, full_mb << 20), SnapshotSize(1, 1 << 20), None
    checkpoints, dumps, ends = [], [], {"checkpoint": [], "full": [], "base": []}
    for pass_ in passes_from(passes, None):
        if due(passes, pass_).checkpoint:
            parent = saves.checkpoint_parent(latest if checkpoints else None, checkpoints, passes)
            checkpoints = [*checkpoints, changes] if parent else [full]
            ends["checkpoint"].append(pass_.end)
            ends["full"] += [] if parent else [pass_.end]
        parent = saves.dump_parent(latest, dumps, pass_)
        dumps = [*dumps, changes] if parent else [full]
        ends["base"] += [] if parent else [pass_.end]
        latest = Ref("latest", "", pass_)
    apart = [max(later - end for end, later in pairwise(each)) for each in ends.values()]
    assert apart == [checkpoints_apart, full_apart, bases_apart]


@pytest.mark.parametrize(
    ("last", "trainer", "dump", "checkpoint", "best", "expected"),
    [
        (record(2, 2), state(3), 3, 3, False, ("pass", 3, None, 3, None)),
        (record(2, 2, best=1), state(3), 3, None, False, ("pass", 2, None, 3, 1)),
        (record(2, 2, 3, best=1), state(3), None, 3, True, ("pass", 3, None, 2, 3)),
        (record(2, 2), state(2, within=True), None, 3, False, ("provisional", 2, 3, 2, None)),
    ],
)
def test_the_record_of_a_save(last, trainer, dump, checkpoint, best, expected):
    found = records.after_save(last, trainer, CONFIG, ref(dump), ref(checkpoint), best=best, now=0)
    assert (numbers(found), found.through) == (expected, trainer.finished)


@pytest.mark.parametrize(("parent", "now", "key"), [("snapshot/2", 99, 50), (None, 99, 99), (None, 7, 51)])
def test_only_a_base_changes_the_base_key_and_never_downwards(parent, now, key):
    assert records.with_dump(record(2, 2, base_key=50), ref(3, parent), now).base_key == key


@pytest.mark.parametrize(
    ("last", "provisional", "kept", "expected"),
    [
        pytest.param(record(3, provisional=4), True, [1, 2, 3, 4], [4, 3, 2, 1], id="newest first"),
        pytest.param(record(3, provisional=4), False, [1, 2, 3, 4], [3, 2, 1], id="going back"),
        pytest.param(record(3), True, [1, 3], [3, 1], id="retention has removed one"),
        pytest.param(record(3), True, [2], [3, 2], id="a missing latest one is tried, and so is reported"),
    ],
)
def test_which_checkpoints_a_restore_tries(last, provisional, kept, expected):
    exists = {ref(number).path for number in kept}.__contains__
    assert list(resume.candidates(last, map(ref, (3, 2, 1)), exists, provisional)) == list(map(ref, expected))


@pytest.mark.parametrize(
    ("last", "loaded", "days", "expected", "covered"),
    [
        pytest.param(record(), None, "20240101+", [], None, id="a new job"),
        pytest.param(record(2, 3), 2, "20240101+", [], 3, id="after a crash"),
        pytest.param(record(2, 2, 3), 3, "20240102+", [], 2, id="a pass under way is finished first"),
        pytest.param(
            record(2, 2, 3), 2, "20240101+", [("abandon", 2, None, 2, None)], 2, id="that pass is given up"
        ),
        pytest.param(record(3, 3, best=3), 2, "20240101+", [("abandon", 2, None, 3, None)], 3, id="damage"),
        pytest.param(
            record(2, 3), 2, "20240102+", [("abandon", 2, None, 3, None)], 2, id="passes.days leaves a gap"
        ),
        pytest.param(
            record(3, 3), 2, "20240102+", [("abandon", 2, None, 3, None)] * 2, 2, id="damage and a gap"
        ),
    ],
)
def test_what_a_restore_commits_and_how_much_history_stands(last, loaded, days, expected, covered):
    passes = PassSettings(days=days)
    found = records.after_restore(last, ref(loaded), passes, None)
    assert list(map(numbers, found)) == expected
    assert resume.covered_until(passes, [last, *found][-1]) == (hour(covered).end if covered else 0)


@pytest.mark.parametrize(("pass_", "expected"), [(2, True), (3, False), (4, True), (5, False)])
def test_a_pass_that_is_trained_again_counts_as_published_if_it_had_a_dump(pass_, expected):
    newest_first = [record(1, 4), record(1, 4), record(1, 2), record(1)]
    assert resume.has_own_dump(newest_first, hour(pass_)) == expected


@pytest.mark.parametrize(
    ("pass_", "is_left_out", "is_past"), [(2, False, False), (3, True, False), (4, False, True)]
)
def test_a_rollback_leaves_out_only_its_pass(pass_, is_left_out, is_past):
    last = records.leaving_out(record(2, 2, 3, rollbacks=1), ref(2), hour(3), "bad", 0.5)
    assert last == replace(
        record(2, 2),
        kind="rollback",
        day="20240101",
        rollbacks=2,
        reason="bad",
        skips=(Skip(*hour(3)[:2], "bad", 0.5),),
    )
    assert resume.skip_reason(last, hour(pass_)) == ("bad" if is_left_out else None)
    assert resume.rate_cut(last, hour(pass_)) == (0.5 if is_left_out else 1)
    assert resume.is_past_skips(last, hour(pass_)) == is_past
