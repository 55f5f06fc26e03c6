import numpy as np

from ps_trainer.bfloat16 import narrow, widen


def test_changes_of_any_size_keep_their_first_digits():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(500, 10)) * 10.0 ** rng.integers(-30, 30, (500, 10))).astype(np.float32)
    values[0, :3] = 0, np.inf, np.nan
    assert narrow(values).nbytes == values.nbytes // 2
    np.testing.assert_allclose(widen(narrow(values)), values, rtol=0.004)
    assert widen(narrow(values[:0])).shape == (0, 10)
