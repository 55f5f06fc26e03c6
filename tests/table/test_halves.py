"""Weights in 16 bits, against NumPy's float16."""

import numpy as np
import pytest

from ps_trainer.table import halves
from ps_trainer.table.intrinsics import as_constant
from ps_trainer.table.keys import Sums
from ps_trainer.table.shard import Tables
from tests.table.driving import contents, make_config, make_keys, push

DIM = as_constant(4)


def stored_as(weights, shows=1.0):
    count = len(weights)
    bits, ids, rows = (
        np.zeros((count, 4), np.uint16),
        np.arange(count, dtype=np.uint64),
        np.arange(count, dtype="i4"),
    )
    halves.narrow(bits, np.zeros((count, 0), "f4"), ids, np.full(count, shows), rows, DIM, weights)
    return bits.view(np.float16)


def test_every_float16_is_widened_exactly_and_stored_again_unchanged():
    every = np.arange(1 << 16).astype(np.uint16).reshape(-1, 4)
    wide, rows = np.empty(every.shape, np.float32), np.arange(len(every), dtype=np.int32)
    halves.widen(every, np.zeros((len(every), 0), "f4"), rows, np.zeros(4, "f4"), DIM, wide)
    np.testing.assert_array_equal(wide, every.view(np.float16).astype(np.float32))
    finite = np.isfinite(wide)
    np.testing.assert_array_equal(stored_as(wide).view(np.uint16)[finite], every[finite])
    assert np.isnan(stored_as(wide)[~finite]).all()


@pytest.mark.parametrize("weight", [1e-8, -3.3e-6, 6.1e-5, 0.0123, -0.9999, 7.7777, 65503])
def test_a_weight_is_rounded_to_a_neighbour_and_keeps_its_mean(weight):
    stored = stored_as(np.full((40_000, 4), weight, np.float32))
    low, high = np.unique(stored)
    assert low < np.float32(weight) < high == np.nextafter(low, np.float16(np.inf))
    np.testing.assert_allclose(
        stored.astype(float).mean(axis=0), weight, rtol=0, atol=0.01 * float(high - low)
    )


@pytest.mark.parametrize("day", [0, None], ids=["counted", "in a later phase"])
def test_updates_far_below_the_last_bit_add_up_for_each_key(day):
    table, rng = (
        Tables.of(make_config(dtype="float16", optimizer="sgd", init_range=0))[0],
        np.random.default_rng(0),
    )
    keys, ones, rates = make_keys(range(200)), np.ones(200, np.float32), np.ones(2, np.float32)
    table.push(keys, table.find(keys), Sums(np.full((200, 9), -1, "f4"), ones, ones), rates, 0)
    for _ in range(1000):  # at 1, float16 has steps of 1e-3
        table.push(keys, table.find(keys), Sums(-2e-5 * rng.random((200, 9), "f4"), ones, ones), rates, day)
    assert table.gather(table.find(keys)).std() < 0.004
    assert table.gather(table.find(keys)).mean() == pytest.approx(1.01, abs=3e-4)


@pytest.mark.parametrize("optimizer", ["adagrad", "adagrad_elementwise", "sgd", "adam", "ftrl"])
def test_each_optimizer_stays_close_to_float32_and_gives_the_same_bits_on_any_servers(optimizer):
    exact, config = (
        Tables.of(make_config(optimizer=optimizer)),
        make_config(optimizer=optimizer, dtype="float16"),
    )
    one, three = Tables.of(config), [Tables.of(config, shard, 3) for shard in range(3)]
    for step in range(5):
        push([exact, one], make_keys(range(step, 300)))
        push(three, make_keys(range(step, 300)[::-1]))
    assert contents(one) == contents(*three)
    wanted, found = ([row[3] for _, row in sorted(contents(each).items())] for each in (exact, one))
    np.testing.assert_allclose(found, wanted, atol=2e-3)


def test_a_row_of_nine_weights_takes_46_bytes():
    assert Tables.of(make_config(dtype="float16"))[0].row_type.itemsize == 46
