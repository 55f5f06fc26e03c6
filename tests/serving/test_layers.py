"""Layers of keys, against a dict."""

import errno
import gc
import os
import pickle
from unittest.mock import Mock

import numpy as np
import pytest

from ps_trainer.errors import Failure
from ps_trainer.serving import layers
from ps_trainer.serving.dumps import memory_at
from ps_trainer.serving.layers import Layer, look_up, stack
from ps_trainer.table.system.memory import Pages, SharedPages
from tests.table.driving import make_keys


def layer_of(ids, value, *, deleted=(), is_bottom=False, memory=Pages):
    layer = Layer(2, is_bottom=is_bottom, memory=memory)
    layer.apply(make_keys(deleted), None)
    layer.apply(make_keys(ids), np.full((len(ids), 2), value, np.float32))
    return layer


@pytest.mark.parametrize("kind", ["private", "shared", "disk"])
def test_every_stack_keeps_holding_what_its_changes_add_up_to(monkeypatch, tmp_path, kind):
    memory = {"private": Pages, "shared": SharedPages, "disk": memory_at(tmp_path, "spill_path")}[kind]
    monkeypatch.setattr(layers, "_FEW_KEYS", 4)
    rng, everything = np.random.default_rng(0), make_keys(range(3000))
    held = dict.fromkeys(range(2000), 0.5)
    history = [(stack((), layer_of(list(held), 0.5, is_bottom=True, memory=memory)), held)]
    for number in range(1, 60):
        ids, deleted = (rng.choice(3000, rng.choice([0, 2, 10, 100]), replace=False) for _ in range(2))
        gone = set(deleted.tolist())
        held = {id_: value for id_, value in held.items() if id_ not in gone} | dict.fromkeys(ids, number)
        history.append((stack(history[-1][0], layer_of(ids, number, deleted=deleted, memory=memory)), held))
    for stacked, held in history:
        values, absent = look_up(
            pickle.loads(pickle.dumps(stacked)) if kind != "private" else stacked, everything
        )
        assert values[:, 1].tolist() == [held.get(id_, 0) for id_ in range(3000)]
        assert absent.tolist() == [id_ not in held for id_ in range(3000)]
    heights, bottoms = ([measure(stacked) for stacked, _ in history] for measure in (len, lambda s: id(s[0])))
    assert 3 <= max(heights) <= 6
    assert 2 <= len(set(bottoms)) <= 10  # most deltas leave the large layer as it is


def test_a_disk_without_room_for_a_layer_is_an_error_before_any_page_is_written(tmp_path, monkeypatch):
    layer = layer_of([1], 1, memory=memory_at(tmp_path, "spill_path"))
    monkeypatch.setattr(os, "posix_fallocate", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(Failure, match=r"spill_path: cannot keep keys in .*: No space left"):
        layer.apply(make_keys(range(5000)), np.ones((5000, 2), np.float32))


def test_a_shared_layer_is_pickled_by_reference_and_leaves_no_file_open():
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    layer = layer_of(range(100_000), 1, memory=SharedPages)
    text = pickle.dumps(layer)
    assert len(text) < 2000
    mapped = pickle.loads(text)
    del layer
    assert look_up((mapped,), make_keys([99_999]))[0].tolist() == [[1, 1]]
    del mapped
    assert len(os.listdir("/proc/self/fd")) == before
