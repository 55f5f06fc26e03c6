"""The table as a map: against a plain dict, at the edges of the ids, and as it grows."""

import subprocess
import sys

import numpy as np
import pytest

from ps_trainer.table.index import ABSENT
from ps_trainer.table.keys import Keys, Sums, held_by
from ps_trainer.table.layout import Layout
from ps_trainer.table.saving.changes import Since
from ps_trainer.table.shard import Tables, warm_up
from tests.table.driving import contents, make_config, make_keys, push

RATES = np.full(2, 0.5, np.float32)


def pairs(keys: Keys) -> list[tuple[int, int]]:
    return list(zip(keys.tables.tolist(), keys.ids.tolist(), strict=True))


@pytest.mark.parametrize(("seed", "universe"), [(0, 900), (1, 1300), (2, 20_000)])
def test_any_mix_of_pushes_and_deletions_agrees_with_a_dict(seed, universe):
    rng = np.random.default_rng(seed)
    table = Tables.of(make_config(optimizer={"name": "sgd"}, init_range=0, bounds=(-1e6, 1e6)))[0]
    everyone = make_keys(
        np.repeat(rng.integers(0, 2**64, universe // 2, np.uint64), 2), np.arange(universe) % 2
    )
    expected, changed = {}, set()
    for _ in range(60):
        keys = everyone.take(rng.choice(universe, rng.integers(0, universe // 10), replace=False))
        if rng.random() < 0.3:
            table.discard(keys)
            for key in pairs(keys):
                expected.pop(key, None)
                changed.discard(key)
        else:
            shows = rng.integers(0, 4, len(keys.ids)).astype(np.float32)
            gradients = np.repeat(shows[:, None], 9, axis=1)
            table.push(keys, table.find(keys), Sums(gradients, shows, shows / 2), RATES, 0)
            for key, count in zip(pairs(keys), shows.tolist(), strict=True):
                if count:
                    expected[key] = expected.get(key, 0) + count
                    changed.add(key)
        rows = table.find(everyone)
        counts = np.array([expected.get(key, 0) for key in pairs(everyone)])
        assert len(table) == len(expected)
        np.testing.assert_array_equal(rows != ABSENT, counts > 0)
        np.testing.assert_array_equal(table.gather(rows)[:, 8], -0.5 * counts)
        np.testing.assert_array_equal(table.records["shows"][rows[counts > 0]], counts[counts > 0])
        marked = table.records[[row for chunk in table.changes.rows(Since.DUMP, 64) for row in chunk]]
        assert set(pairs(Keys(marked["id"], marked["table"]))) == changed
        if rng.random() < 0.3:
            table.changes.forget(Since.DUMP)
            changed.clear()


def test_keys_stay_apart_where_their_hashes_collide():
    """Among 400,000 keys, about 18 pairs share all 32 bits that the index holds."""
    table, keys = Tables.of(make_config())[0], make_keys(np.arange(400_000))
    rows = table.insert(keys)
    hashes = table._slots[table._slots > 0] >> 32
    assert len(np.unique(hashes)) < len(hashes)
    np.testing.assert_array_equal(table.find(keys), np.arange(400_000))
    table.delete(rows[::2].copy())
    rows = table.find(keys)
    assert (rows[::2] == ABSENT).all()
    np.testing.assert_array_equal(table.records["id"][rows[1::2]], keys.ids[1::2])


def test_ids_are_exact_over_all_64_bits():
    ids = [0, 2**53, 2**53 + 1, 2**63, 2**64 - 1]
    tables = Tables.of(make_config())
    push(tables, make_keys(ids), shows=[1, 2, 3, 4, 5])
    assert {id_: row[0] for (_, id_), row in contents(tables).items()} == dict(
        zip(ids, range(1, 6), strict=True)
    )


def test_a_lookup_creates_nothing_and_gives_zeros_and_a_fresh_state():
    table = Tables.of(make_config())[0]
    rows = table.find(make_keys([7]))
    assert len(table) == 0
    assert table.gather(rows).tolist() == [[0] * 9]
    assert table.gather(rows, with_state=True)[0].tolist() == pytest.approx([0] * 9 + [0.03])


@pytest.mark.parametrize("admit_after", [1, 2])
def test_two_pushes_that_both_found_a_key_absent_share_one_row(admit_after):
    table, keys = Tables.of(make_config(admit_after=admit_after, admission_mb=1))[0], make_keys([7])
    rows = table.find(keys)
    for shows in np.array([[2], [1]], np.float32):
        table.push(keys, rows, Sums(np.zeros((1, 9), np.float32), shows, shows), RATES, 0)
    assert table.records["shows"].tolist() == [3]


def test_shows_keep_counting_past_what_float32_can():
    tables = Tables.of(make_config())
    push(tables, make_keys([7]), shows=2**24)
    push(tables, make_keys([7]))
    assert contents(tables)["a", 7][0] == 2**24 + 1


def test_initial_weights_depend_only_on_seed_table_name_and_id():
    def initial(sparse, ids, seed=0):
        tables = Tables.of(make_config(sparse, {"seed": seed}, init_range=0.5))
        push(tables, make_keys(ids, sparse.index("a")), lr=1e-30)
        return np.array([row[3][:9] for _, row in sorted(contents(tables).items())])

    weights = initial(["a", "b"], range(2000))
    np.testing.assert_array_equal(initial(["c", "b", "a"], range(1999, -1, -1)), weights)
    assert (initial(["a"], range(2000), seed=1) != weights).mean() > 0.999
    assert np.abs(weights).max() <= 0.5
    assert weights.std() == pytest.approx(12**-0.5, rel=0.02)
    assert np.abs(np.corrcoef(weights.T) - np.eye(9)).max() < 0.1


def test_a_frozen_table_counts_but_does_not_learn():
    tables = Tables.of(make_config())
    push(tables, make_keys([1]))
    learned = contents(tables)["a", 1][3]
    push(tables, make_keys([1, 2]), clicks=1, day=5, lr=0)
    assert contents(tables)["a", 1] == (2, 1, 5, learned)
    assert contents(tables)["a", 2][3] == pytest.approx([0] * 9 + [0.03])


def test_a_nan_gradient_is_not_hidden_by_the_bounds():
    tables, keys, one = (
        Tables.of(make_config(optimizer={"name": "sgd"})),
        make_keys([1]),
        np.ones(1, np.float32),
    )
    push(tables, make_keys([1, 2]))
    assert tables.finite()
    tables[0].push(keys, tables[0].find(keys), Sums(np.full((1, 9), np.nan, np.float32), one, one), RATES, 0)
    assert not tables.finite()


def test_growing_keeps_the_rows_even_while_a_view_of_them_is_held():
    tables = Tables.of(make_config())
    push(tables, make_keys(range(10)))
    before, view = contents(tables), tables[0].records
    push(tables, make_keys(range(10, 5000)))
    assert before.items() <= contents(tables).items()
    assert view["id"].tolist() == list(range(10))


def test_tables_with_equal_settings_share_a_group():
    layout = Layout(make_config(["a", {"name": "b", "dim": 4}, "c", {"name": "d", "table": "a"}]).tables)
    assert layout.names == ("a", "b", "c")
    assert [(group.settings.dim, group.tables) for group in layout.groups] == [(9, (0, 2)), (4, (1,))]


def test_consecutive_ids_spread_evenly_over_the_servers():
    held = np.array([held_by(np.arange(30_000, dtype=np.uint64), server, 3) for server in range(3)])
    assert (held.sum(axis=0) == 1).all()
    assert held.sum(axis=1) == pytest.approx(10_000, rel=0.03)


GROW = """
import numpy as np, psutil
from ps_trainer.table.keys import Sums
from ps_trainer.table.shard import Tables, warm_up
from tests.table.driving import make_config, make_keys, push
warm_up(make_config())
tables = Tables.of(make_config())
push(tables, make_keys(range(10_000)))
gradients, ones = np.ones((10_000, 9), np.float32), np.ones(10_000, np.float32)
before = psutil.Process().memory_info().rss
for start in range(10_000, 2_000_000, 10_000):
    keys = make_keys(np.arange(start, start + 10_000))
    tables[0].push(keys, tables[0].find(keys), Sums(gradients, ones, ones), ones[:2], 0)
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print((peak * 1024 - before) / len(tables))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can grow memory in place")
def test_a_key_costs_under_90_bytes_even_at_the_peak_of_growing(pytestconfig):
    warm_up(make_config())  # compiling takes memory too, so the child is to find the kernels cached
    push(Tables.of(make_config()), make_keys([1]))
    printed = subprocess.check_output([sys.executable, "-c", GROW], cwd=pytestconfig.rootpath)
    assert 64 < float(printed) < 90
