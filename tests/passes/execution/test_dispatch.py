import threading

from passes.execution.dispatch import lowest, share_out, unfinished
from ps_trainer.wire.messages import DONE
from tests.jobs import faults


def numbers(todo, workers, last_splits, fixed):
    shares, rest = share_out(todo, workers, last_splits, fixed=fixed)
    return {worker: [each.number for each in share] for worker, share in shares.items()}, [
        e.number for e in rest
    ]


def test_a_paused_split_goes_back_to_its_worker():
    todo = unfinished([None] * 6, {0: DONE, 1: 4, 2: 9})
    assert numbers(todo, 3, {}, False) == ({0: [1], 1: [2], 2: [3]}, [4, 5])
    assert numbers(todo, 3, {0: 2, 1: 0, 2: 1}, False) == ({0: [2], 2: [1], 1: [3]}, [4, 5])
    assert numbers(todo, 3, {0: 2}, True) == ({0: [3], 1: [1, 4], 2: [2, 5]}, [])


def test_a_split_goes_on_from_the_server_that_is_furthest_behind():
    assert lowest([{0: DONE, 1: 5, 2: 1}, {0: 7, 1: 6}]) == {0: 7, 1: 5}


def test_workers_train_on_while_the_tally_is_stuck(site):
    applied, waits = threading.Semaphore(0), []

    def stall_the_first_tally():
        def after_update(original, *arguments):
            original(*arguments)
            applied.release()

        def tally(original, *arguments):
            if not waits and arguments[1].report.label_sums is not None:  # of training, and not of scoring
                waits.extend(applied.acquire(timeout=60) for _ in range(10))
            original(*arguments)

        faults.wrap(faults.APPLY, after_update)
        faults.wrap("passes.execution.totals:TaskTotals.add_push", tally)

    site.write_pass(0, 20 * 32)
    site.write_days(1)
    site.train(stall_the_first_tally)
    assert waits == [True] * 10
    site.assert_each_row_trained_once()
