import numpy as np
import pytest

from passes.execution.recent_rows import LARGE_PASS, RecentRows, RowSample, rehearsal_steps
from tests.table.driving import make_config


@pytest.mark.parametrize(
    ("pass_rows", "held_rows", "weights", "batch_size", "steps"),
    [
        (0, 100_000, 5000, 512, 0),
        (5, 100_000, 5000, 512, 200 / 512),
        (50, 100_000, 5000, 512, 2),
        (1024, 100_000, 5000, 512, 20),
        (1024, 100_000, 50_000, 512, 6),
        (1024, 100_000, 5_000_000, 512, 2),
        (1024, 1024, 10, 512, 4),
        (LARGE_PASS // 2, 100_000, 5000, 512, 128),
        (LARGE_PASS // 2, 100_000, 5000, 32, 128),
        (LARGE_PASS // 2, 100_000, 5000, 8192, 8),
        (LARGE_PASS, 100_000, 5000, 512, 0),
    ],
)
def test_the_steps_follow_from_the_rows_and_the_net(pass_rows, held_rows, weights, batch_size, steps):
    assert rehearsal_steps(pass_rows, 1, held_rows, weights, batch_size) == steps


def test_a_pass_that_is_sampled_earns_steps_only_for_its_sample():
    assert rehearsal_steps(51_200, 0.1, 20_000, 30_000, 512) == 10


def test_a_sample_is_the_same_in_whatever_order_its_parts_come(monkeypatch):
    monkeypatch.setattr("passes.execution.recent_rows._MOST_ROWS", 20)
    rng = np.random.default_rng(0)
    parts = list(rng.integers(0, 256, (30, 7, 12), np.uint8))
    for order in (parts, parts[::-1]):
        sample = RowSample()
        for part in order:
            sample.add(part)
        assert list(map(bytes, sample.sorted()[0])) == sorted(map(bytes, np.concatenate(parts)))[:20]


def test_wide_rows_are_bounded_by_their_bytes_and_the_newest_stay():
    recent = RecentRows(make_config(dim=16_000).spec)
    size = recent.newest(0).shape[1]
    for number in range(12):
        recent.add(np.full((100, size), number, np.uint8))
    assert (64 << 20) - size < recent.newest(len(recent)).nbytes <= 64 << 20
    assert recent.newest(len(recent))[:, 0].tolist() == np.arange(12).repeat(100)[-len(recent) :].tolist()
