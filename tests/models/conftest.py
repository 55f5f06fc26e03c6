"""Gives each test the single thread that a worker has on a small machine."""

from collections.abc import Iterator

import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _plain_logits(without_prior):
    """These tests compare gradients with formulas. tests/jobs/test_default_guard.py has the prior."""
