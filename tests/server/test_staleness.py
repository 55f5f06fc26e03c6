"""The learning rates of a push that many others have overtaken."""

import numpy as np
import pytest

from ps_trainer.wire.messages import GetDense
from server.staleness import key_factors
from tests.server.steps import Driver


def last_step(workers, shows, strategy):
    """All workers pull, and then all push. Returns how far the last push moves the key and the dense net."""
    driver = Driver(workers=range(workers), strategy=strategy, optimizer="sgd")
    for worker in range(workers):
        driver.pull(worker, 0)
    for worker in range(workers):
        key, dense = worker and driver.key, driver.ask(GetDense()).weights.copy()
        driver.push(worker, 0, 0, gradient=float(worker in (0, workers - 1)), shows=shows)
    moved = np.linalg.norm(driver.ask(GetDense()).weights - dense)
    return np.array([np.linalg.norm(driver.key["weights"] - key["weights"]), moved])


@pytest.mark.parametrize("strategy", ["async", "half_async"])
@pytest.mark.parametrize(("shows", "of_key"), [(1, 1), (20, 0.25), (1000, 0.1)])
def test_a_stale_push_moves_the_dense_net_and_frequent_keys_less(shows, of_key, strategy):
    fresh = last_step(2, shows, strategy)
    np.testing.assert_allclose(last_step(5, shows, strategy), fresh, rtol=1e-2)
    np.testing.assert_allclose(last_step(41, shows, strategy), fresh * [of_key, 0.1], rtol=1e-2)


def test_no_rate_is_raised_or_turned_off():
    factors = key_factors(1000, np.array([0, 0.1, 1, 1e9], np.float32))
    np.testing.assert_allclose(factors, [0.2, 0.2, 0.2, 0.004])
