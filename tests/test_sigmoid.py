"""Scores keep the order of their logits."""

import numpy as np
import pytest

from ps_trainer.sigmoid import logits_of, ordered_sigmoid

SIZES = np.geomspace(1e-3, 1e38, 5000).astype(np.float32)
LOGITS = np.concatenate([-SIZES[::-1], SIZES])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_score_is_within_rounding_of_the_probability_and_never_falls(dtype):
    scores = ordered_sigmoid(LOGITS, dtype)
    assert scores.dtype == dtype
    assert (np.diff(scores) >= 0).all()
    np.testing.assert_allclose(scores, (1 + np.tanh(LOGITS.astype(float) / 2)) / 2, atol=1e-5, rtol=0)


def test_float64_tells_neighbouring_logits_apart_and_can_be_inverted():
    scores = ordered_sigmoid(LOGITS, np.float64)
    assert (ordered_sigmoid(np.nextafter(LOGITS, np.float32(np.inf)), np.float64) > scores).all()
    np.testing.assert_allclose(logits_of(scores), LOGITS, rtol=1e-6)


def test_float32_tells_apart_logits_at_which_the_plain_sigmoid_is_0_or_1():
    logits = np.array([-1e4, -200, -199.9, 17, 17.5, 20, 30, 31, 50, 100, 200], np.float32)
    scores = ordered_sigmoid(logits, np.float32)
    assert (np.diff(scores) > 0).all()
    np.testing.assert_allclose(logits_of(scores), logits, rtol=0.06)
