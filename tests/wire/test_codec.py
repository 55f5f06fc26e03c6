import math
import os
import pickle

import msgspec
import numpy as np
import pytest

from ps_trainer.clock import Pass
from ps_trainer.data.rows import BadRow, Breakdown
from ps_trainer.data.splits import Split
from ps_trainer.store.snapshot import FileInfo
from ps_trainer.table.keys import Keys
from ps_trainer.wire.codec import TYPES, MalformedPacket, decode, encode
from ps_trainer.wire.messages import DONE, Assignment, EndPass, Probe, Pull, Report, Saved, Scored, Step

ODD_NAME = "données/part-\udcff\udc80.csv"


def carried(message):
    return decode(encode(message))[0]


@pytest.mark.parametrize("shift", [0, 3])
@pytest.mark.parametrize(
    "array",
    [
        np.array([0, 2**53 + 1, 2**64 - 1], np.uint64),
        np.arange(3, dtype=np.uint16),
        np.arange(12, dtype=np.float32).reshape(3, 4)[:, 1:3],
        np.arange(12.0).reshape(3, 4).T,
        np.arange(12)[::2],
        np.empty((0, 9), np.float32),
        np.array([True]),
        np.array(1.5),
    ],
)
def test_arrays_arrive_equal_aligned_and_writable_wherever_the_packet_lies(array, shift):
    packet = encode(Step(3, None, Pull(7, [Keys(np.ones(3, np.uint8), array)])), generation=5)
    step, generation = decode(np.frombuffer(bytes(shift) + packet.tobytes(), np.uint8)[shift:])
    arrived = step.pull.keys[0].tables
    assert (step.worker, step.push, step.pull.ticket, generation) == (3, None, 7, 5)
    assert (arrived.dtype, arrived.shape) == (array.dtype, array.shape)
    assert np.array_equal(arrived, array)
    assert arrived.flags.carray


def test_the_sender_may_change_an_array_at_once_and_the_receiver_copies_nothing():
    array = np.zeros(4)
    packet = encode(array)
    array += 1
    arrived, _ = decode(packet)
    assert not arrived.any() and np.shares_memory(arrived, packet)


@pytest.mark.parametrize(
    "message",
    [
        None,
        True,
        2**64 - 1,
        -(2**63),
        b"\xff",
        [],
        [Saved([FileInfo("a", 1, "b", "dense")])],
        EndPass(Pass(0, 60, 60), 1.0),
        Probe(1, {"click": (-math.inf, math.nan)}),
        Assignment(0, Split(ODD_NAME, 0, 1, 2, mixed_with=(Split("é", 0, 1, 2),)), DONE, (1, 2)),
        Report(1, {ODD_NAME: 2}, [BadRow(ODD_NAME, 3, "\ud83d\ude00 is not 😀")], None, None),
        Scored(
            np.ones(1), np.ones(1), None, b"", Breakdown(None, np.ones(1, np.uint64), {2**64 - 1: ODD_NAME})
        ),
    ],
    ids=ascii,
)
def test_values_keep_their_types(message):
    assert repr(carried(message)) == repr(message)


def test_every_field_of_every_message_has_a_type_from_which_it_can_be_built():
    described = repr(msgspec.inspect.multi_type_info(TYPES))
    assert "Step" in described and "AnyType" not in described
    assert described.count("CustomType(") == described.count("CustomType(cls=<class 'numpy.ndarray'>")


@pytest.mark.parametrize("value", [os.getpid, np.array([None]), (1, 2), Step(0, os.getpid, None)])
def test_only_messages_are_sent(value):
    with pytest.raises(TypeError, match="message"):
        encode(value)


def test_a_pickle_and_a_field_of_another_type_are_refused():
    for packet in np.frombuffer(pickle.dumps([os.getpid] * 20), np.uint8), encode(Step("one", None, None)):
        with pytest.raises(MalformedPacket):
            decode(packet)


def test_a_damaged_packet_is_refused_or_stays_within_its_bytes():
    rng, refused = np.random.default_rng(0), 0
    whole = encode(Pull(7, [Keys(np.arange(3, dtype=np.uint64), np.ones((3, 2), np.uint16))] * 2))
    for _ in range(20_000):
        packet = whole[: rng.choice([len(whole), rng.integers(1, len(whole))])].copy()
        packet[rng.integers(len(packet), size=2)] = rng.integers(256, size=2)
        try:
            message, _ = decode(packet)
        except MalformedPacket:
            refused += 1
            continue
        first, end = np.lib.array_utils.byte_bounds(packet)
        for array in (each for keys in getattr(message, "keys", ()) for each in keys):
            assert first <= array.ctypes.data <= end - array.nbytes
    assert 10_000 < refused < 20_000
