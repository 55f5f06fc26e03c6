"""What retention keeps, and what it clears away."""

import random

import pytest
from msgspec import structs

from ps_trainer.clock import Pass
from ps_trainer.errors import DamageError
from ps_trainer.store.donefile import Donefile, Ref
from ps_trainer.store.folders import list_folders
from ps_trainer.store.snapshot import fresh_folder, read_chain, read_manifest
from tests.store.commits import Writer, hour, snapshot


def kept(output, kind="checkpoints"):
    """The passes of the folders that are there, as `hour` counts them."""
    return [(int(name[6:8]) - 1) * 24 + int(name[9:13]) for name in output.list(kind)]


def test_the_newest_are_kept_by_count(either):
    with Writer(either) as writer:
        for number in range(1, 7):
            writer.commit(number, dump=number % 2 == 1)
            writer.remove_unretained(checkpoints=3, dumps=2)
    assert (kept(either), kept(either, "inference")) == ([4, 5, 6], [3, 5])


def test_what_a_retained_snapshot_builds_on_stays_until_nothing_does(local):
    with Writer(local) as writer:
        for number, expected in [(1, [1]), (2, [1, 2]), (3, [1, 2, 3]), (4, [1, 2, 3, 4]), (5, [4, 5])]:
            writer.commit(number, full=number in (1, 4), dump=True)
            writer.remove_unretained(checkpoints=2, dumps=2)
            assert kept(local, "inference") == expected


def test_the_chain_before_the_newest_stays_unless_only_one_checkpoint_is_wanted(either):
    with Writer(either) as writer:
        for number in range(1, 11):
            writer.commit(number, full=number in (1, 4, 7))
            writer.remove_unretained(checkpoints=2)
        assert kept(either) == [4, 5, 6, 7, 8, 9, 10]
        writer.remove_unretained(checkpoints=1)
        assert kept(either) == [7, 8, 9, 10]


def test_an_ancestor_that_no_record_names_is_kept(local):
    with Writer(local) as writer:
        writer.append(day="20240101", checkpoint=snapshot(local, 3, snapshot(local, 2, snapshot(local, 1))))
        writer.remove_unretained(checkpoints=1)
    assert kept(local) == [1, 2, 3]


def test_day_end_checkpoints_are_kept_for_so_many_days_of_data(local):
    with Writer(local) as writer:
        for number in range(12, 109, 12):
            writer.commit(number)
            writer.remove_unretained(checkpoints=1, days=2)
    assert kept(local) == [72, 96, 108]


def test_the_best_checkpoint_stays(local):
    with Writer(local) as writer:
        writer.commit(1)
        writer.append(best=writer.commit(2, full=False).checkpoint)
        for number in (3, 4):
            writer.commit(number)
            writer.remove_unretained(checkpoints=1)
    assert kept(local) == [1, 2, 4]


def test_provisional_checkpoints_never_push_out_the_one_to_fall_back_to(local):
    with Writer(local) as writer:
        whole = writer.commit(1).checkpoint
        for _ in range(3):
            provisional = snapshot(local, 2)
            writer.append(kind="provisional", provisional=provisional)
            writer.remove_unretained(checkpoints=1)
            assert list_folders(local) == [whole.path, provisional.path]
        writer.append(kind="abandon", provisional=None)
        writer.remove_unretained(checkpoints=1)
    assert list_folders(local) == [whole.path]


def test_after_a_rollback_the_undone_checkpoints_go_and_the_restored_one_stays(local):
    with Writer(local) as writer:
        restored = [writer.commit(number).checkpoint for number in (1, 2, 3, 4)][1]
        writer.append(kind="rollback", checkpoint=restored, through=restored.pass_)
        writer.commit(5)
        writer.remove_unretained(checkpoints=3)
    assert kept(local) == [1, 2, 5]


def test_leftovers_go_and_nothing_else(either):
    theirs = ["checkpoints/20240101-0001-mine/a", "checkpoints/notes.txt", "inference/best/a", "notes.txt"]
    for name in theirs:
        either.write(name, b"mine")
    with Writer(either) as writer:
        snapshot(either, 1)
        either.write(f"{fresh_folder('inference', hour(9))}/half", b"")
        committed = writer.commit(1).checkpoint
        writer.remove_unretained()
    assert list_folders(either) == [committed.path]
    assert [either.read(name) for name in theirs] == [b"mine"] * 4


def test_a_removal_that_stalls_after_its_check_spares_the_next_writers_folders(either, quick_expiry):
    with Writer(either, "old") as old:
        old.commit(1)
        check, newer = old.lease.check, []

        def check_then_stall():
            old.lease.check = check
            check()
            with Writer(either, "new") as new:
                newer.extend([new.commit(2).checkpoint, snapshot(either, 3)])

        old.lease.check = check_then_stall
        old.remove_unretained(checkpoints=1)
    assert [read_manifest(either, ref).pass_ for ref in newer] == [hour(2), hour(3)]


def test_crashes_before_the_first_commit_leave_only_leftovers(either):
    for number in (1, 2):
        with Writer(either):
            snapshot(either, number)
    with Writer(either) as writer:
        committed = writer.commit(1).checkpoint
        writer.remove_unretained()
    assert list_folders(either) == [committed.path]


def test_a_torn_first_record_is_a_crash_before_the_first_commit(local):
    with Writer(local) as writer:
        writer.commit(1, dump=True)
    local.write("donefile.txt", local.read("donefile.txt")[:-30])
    with Writer(local) as writer:
        assert writer.commit(1).sequence == 1


@pytest.mark.parametrize(("left", "checkpoints"), [(None, 1), (0, 1), (20, 2)])
def test_a_lost_donefile_is_not_a_fresh_start(local, left, checkpoints):
    with Writer(local) as writer:
        for number in (1, 2, 3):
            writer.commit(number)
        writer.remove_unretained(checkpoints=checkpoints)
    if left is None:
        local.remove("donefile.txt")
    else:
        local.write("donefile.txt", local.read("donefile.txt")[:left])
    for _ in range(2):
        with pytest.raises(DamageError, match="Restore the donefile"), Writer(local):
            pass
    assert len(list_folders(local)) == checkpoints
    local.remove("checkpoints")
    with Writer(local) as writer:
        assert writer.commit(1).sequence == 1


@pytest.mark.parametrize("seed", range(5))
def test_after_any_history_exactly_the_retained_chains_are_there(remote, seed):
    rng, lineage = random.Random(seed), []
    with Writer(remote) as writer:
        for number in range(1, 40):
            last, draw = writer.donefile.last, rng.random()
            parent = rng.choice([None, *[last.provisional or last.checkpoint] * 3])
            if draw < 0.15 and len(lineage) > 1 and remote.exists(lineage[-2].path):
                lineage.pop()
                writer.append(kind="rollback", checkpoint=lineage[-1], provisional=None)
            elif draw < 0.4:
                writer.append(
                    kind="provisional", day="20240101", provisional=snapshot(remote, number, parent)
                )
            else:
                lineage.append(snapshot(remote, number, parent))
                writer.append(kind="pass", day="20240101", checkpoint=lineage[-1], provisional=None)
            before = list_folders(remote)
            writer.remove_unretained(checkpoints=2, days=0)
            due = [ref for ref in lineage[-2:] + writer.donefile.last.refs if ref.path in before]
            chain = {manifest.folder for ref in lineage[-1:] for manifest in read_chain(remote, ref)}
            due += [ref for ref in lineage if ref.path in before and ref.path not in chain][-1:]
            needed = {manifest.folder for ref in due for manifest in read_chain(remote, ref)}
            assert set(writer.donefile.last.refs) <= set(due)
            assert set(list_folders(remote)) == needed


def test_by_default_a_week_of_day_ends_is_kept(local):
    with Writer(local) as writer:
        for number in range(12, 9 * 24 + 1, 12):
            writer.commit(number)
            writer.remove_unretained()
    assert [number // 24 for number in kept(local) if number % 24 == 0] == [3, 4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("minutes", "count", "expected"), [(60, None, 3), (360, None, 3), (15, None, 12), (15, 2, 2)]
)
def test_by_default_three_snapshots_or_three_hours_of_them_are_kept(remote, minutes, count, expected):
    with Writer(remote) as writer:
        for number in range(1, 16):
            pass_ = Pass(hour(1).start + minutes * (number - 1), hour(1).start + minutes * number, minutes)
            refs = (snapshot(remote, number, kind=kind) for kind in ("checkpoints", "inference"))
            checkpoint, dump = (structs.replace(ref, pass_=pass_) for ref in refs)
            writer.append(day=pass_.day, checkpoint=checkpoint, dump=dump)
            writer.remove_unretained(checkpoints=count, dumps=count, days=0)
    assert (len(kept(remote)), len(kept(remote, "inference"))) == (expected, expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_running_job_finds_the_same_day_ends_as_a_new_one(remote, seed):
    rng, lineage = random.Random(seed), [Ref("checkpoints/first", "", hour(12))]
    with Writer(remote) as writer:
        for step in range(80):
            if (draw := rng.random()) < 0.2 and len(lineage) > 2:
                lineage.pop()
            else:  # a tenth of the checkpoints replace a damaged one
                end = (lineage.pop() if draw > 0.9 else lineage[-1]).pass_.end + 720 * (draw <= 0.9)
                lineage.append(Ref(f"checkpoints/{step}", "", Pass(end - 60, end, 60)))
            writer.append(day="20240101", checkpoint=lineage[-1])
            found, anew = writer.donefile.day_ends(3), Donefile(remote).day_ends(3)
            assert anew == [ref for ref in reversed(lineage) if ref.pass_.ends_day][:3]
            # After going back, the oldest of them may be missing, since retention has removed it.
            assert found == anew[: len(found)] and len(found) >= len(anew) - 2
