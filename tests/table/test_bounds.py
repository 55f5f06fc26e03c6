"""Admission, decay, expiry and the cap on keys."""

import numpy as np
import pytest

from ps_trainer.table.shard import Tables
from tests.table.driving import contents, ids_in, make_config, make_keys, push


def test_an_id_gets_a_row_with_the_show_that_reaches_the_threshold():
    tables = Tables.of(make_config(admit_after=3, admission_mb=1))
    for shows, admitted in ([1, 2, 3], {3}), ([1, 1, 1], {2, 3}), ([1, 1, 1], {1, 2, 3}):
        push(tables, make_keys([1, 2, 3]), shows)
        assert ids_in(tables) == admitted
    assert [contents(tables)["a", id_][0] for id_ in (1, 2, 3)] == [1, 2, 5]


def test_each_table_counts_its_own_ids_against_its_own_threshold():
    tables = Tables.of(
        make_config(["a", "b", {"name": "c", "admit_after": 1}], admit_after=2, admission_mb=1)
    )
    push(tables, make_keys([7, 7, 7], [0, 1, 2]))
    assert set(contents(tables)) == {("c", 7)}


def test_few_ids_are_admitted_early_and_none_late():
    tables, keys = Tables.of(make_config(admit_after=2, admission_mb=1)), make_keys(np.arange(50_000))
    push(tables, keys)
    assert len(tables) < 250
    push(tables, keys)
    assert len(tables) == 50_000


def test_admission_counts_halve_each_day():
    tables = Tables.of(make_config(admit_after=5, admission_mb=1))
    push(tables, make_keys([1, 2]), 4)
    tables.end_day(0)
    push(tables, make_keys([1, 2]), [2, 3])
    assert ids_in(tables) == {2}


def test_no_sketch_is_kept_unless_a_table_needs_it():
    assert Tables.of(make_config()).nbytes < 20_000


def test_keys_expire_after_whole_days_without_a_show():
    tables = Tables.of(make_config(["a", {"name": "b", "expire_days": None}], expire_days=2))
    push(tables, make_keys([1, 2, 3], [0, 0, 1]), day=100)
    assert tables.end_day(100) == 0
    push(tables, make_keys([2]), day=101)
    assert [(tables.end_day(day), ids_in(tables)) for day in (101, 102, 103)] == [
        (0, {1, 2, 3}),
        (1, {2, 3}),
        (1, {3}),
    ]


def test_counts_decay_before_the_score_is_judged():
    tables = Tables.of(make_config(decay=0.5, min_score=2, click_weight=10))
    push(tables, make_keys([1, 2, 3]), shows=[3, 4, 1], clicks=[0, 0, 1])
    assert tables.end_day(0) == 1
    assert {id_: row[:2] for (_, id_), row in contents(tables).items()} == {2: (2, 0), 3: (0.5, 0.5)}


def test_a_key_that_comes_back_starts_afresh():
    used, fresh = Tables.of(make_config(expire_days=1)), Tables.of(make_config())
    push(used, make_keys([1, 2]), shows=9, clicks=9)
    used.end_day(1)
    push([used, fresh], make_keys([2]), day=2)
    assert contents(used) == contents(fresh)


def test_memory_is_flat_under_ever_new_ids():
    tables, sizes = Tables.of(make_config(expire_days=3)), []
    for day in range(12):
        push(tables, make_keys(np.arange(5000) + day * 5000), day=day)
        tables.end_day(day)
        sizes.append((len(tables), tables.nbytes, len(tables[0]._records)))
    assert len(set(sizes[3:])) == 1
    assert sizes[-1][0] == 15_000


def test_the_cap_evicts_the_longest_unseen_and_then_the_lowest_score():
    tables = Tables.of(make_config(["a", {"name": "b", "dim": 4}], max_keys=3))
    push(tables, make_keys([1]), shows=1000, day=1)
    push(tables, make_keys([2, 3, 4], [0, 1, 1]), shows=[5, 4, 1], clicks=[0, 0, 1], day=2)
    push(tables, make_keys([5]), day=3)
    assert tables.enforce_cap() == 2
    assert ids_in(tables) == {2, 4, 5}
    assert tables.enforce_cap() == 0


@pytest.mark.parametrize("count", [1, 3])
def test_the_cap_is_shared_out_and_ignores_the_order_of_rows(count):
    def survivors(ids):
        servers = [Tables.of(make_config(max_keys=1000), shard, count) for shard in range(count)]
        push(servers, make_keys(ids))
        assert sum(tables.enforce_cap() for tables in servers) == 39_000
        return ids_in(*servers)

    assert survivors(np.arange(40_000)) == survivors(np.arange(40_000)[::-1])
