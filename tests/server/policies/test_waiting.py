"""The policies that make a worker wait for the others."""

from itertools import permutations

from ps_trainer.wire.messages import GetProgress
from tests.server.steps import Driver


def test_a_round_waits_for_all_workers_and_gives_the_same_bits_in_any_order():
    gradients, keys = [1e8, 1.0, -1e8], set()
    for order in permutations(range(3)):
        driver, answers = Driver(range(3), strategy="sync"), []
        for worker in order:
            assert driver.pull(worker, 0).done()
        for worker in order:
            assert not any(answer.done() for answer in answers)
            answers.append(driver.push(worker, 0, 0, gradients[worker], pull=1))
        assert [answer.result(0).steps for answer in answers] == [1, 1, 1]
        keys.add(driver.key.tobytes())
    assert len(keys) == 1


def test_a_worker_that_is_too_far_ahead_waits_until_the_slowest_pushes_or_finishes():
    driver = Driver(range(2), strategy="half_async", max_staleness=2)
    driver.pull(0, 0)
    driver.pull(1, 0)
    assert driver.push(0, 0, 0, pull=1).done()
    held = driver.push(0, 1, 1, pull=2)
    assert not held.done()
    driver.push(1, 0, 0, pull=1)
    assert held.done()
    held = driver.push(0, 2, 2, pull=3)
    assert not held.done()
    driver.push(1, 1, 1)
    assert held.done()
    assert driver.ask(GetProgress()).max_lead == 2
