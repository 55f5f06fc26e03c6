"""Calls that handler threads have reordered, or that a new worker sends again."""

import random

import numpy as np
import pytest

from ps_trainer.wire.messages import GetProgress, Step
from tests.server.steps import Driver


def train(order):
    """Pushes six batches of a split, in that order. Returns the one key's row."""
    driver = Driver()
    for ticket in range(len(order)):
        driver.pull(0, ticket)
    answers = [driver.push(0, ticket, batch, gradient=batch + 1) for ticket, batch in enumerate(order)]
    assert all(answer.done() for answer in answers)
    assert driver.ask(GetProgress())[:2] == ({0: 6}, 6)
    assert [push.batches[0].first for push in driver.applied] == list(range(6))
    return driver.key


@pytest.mark.parametrize("seed", range(8))
def test_pushes_are_applied_once_and_in_the_order_of_their_split(seed):
    rng = random.Random(seed)
    order = [*range(6), *rng.choices(range(6), k=3)]
    rng.shuffle(order)
    shuffled, ordered = train(order), train(range(6))
    assert shuffled["shows"] == 6
    assert np.array_equal(shuffled["weights"], ordered["weights"])


def test_under_geo_a_worker_is_told_how_many_still_have_data():
    driver = Driver(workers=(0, 1, 2), strategy="geo")
    assert driver.pull(0, 0).result().workers == 3
    for worker in (1, 2):
        driver.ask(Step(worker, None, None))
    assert driver.pull(0, 1).result().workers == 1
