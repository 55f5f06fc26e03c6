import os
import pickle

import numpy as np
import pytest

from ps_trainer.clock import Pass
from ps_trainer.table.keys import Keys
from ps_trainer.wire.codec import decode, encode
from ps_trainer.wire.messages import EndPass, Pull, Step


@pytest.mark.parametrize(
    "array",
    [
        np.array([0, 2**53 + 1, 2**64 - 1], np.uint64),
        np.arange(3, dtype=np.uint16),
        np.arange(12, dtype=np.float32).reshape(3, 4)[:, 1:3],
        np.empty((0, 9), np.float32),
        np.array([True]),
    ],
)
def test_arrays_arrive_equal_aligned_and_writable(array):
    odd = np.ones(3, np.uint8)
    step = decode(encode(Step(3, None, Pull(7, [Keys(odd, array)]))))
    arrived = step.pull.keys[0].tables
    assert (step.worker, step.push, step.pull.ticket) == (3, None, 7)
    assert (arrived.dtype, arrived.shape) == (array.dtype, array.shape)
    assert np.array_equal(arrived, array)
    assert arrived.flags.aligned
    assert arrived.flags.writeable
    assert arrived.flags.c_contiguous


def test_the_sender_may_change_an_array_at_once():
    array = np.zeros(4)
    packet = encode(array)
    array += 1
    assert not decode(packet).any()


def test_only_messages_are_built():
    assert decode(encode(EndPass(Pass(0, 60, 60), 1))).pass_.day == "19700101"
    with pytest.raises(pickle.UnpicklingError, match="getpid is not allowed"):
        decode(encode(os.getpid))
    with pytest.raises(ValueError, match="OBJECT"):
        decode(encode(np.array([None])))
