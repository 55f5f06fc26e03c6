"""Outputs of both kinds, and a lease and retries that take moments instead of seconds."""

import secrets
from pathlib import Path

import pytest

from ps_trainer import outages
from ps_trainer.store import lease
from ps_trainer.store.output import Output


@pytest.fixture
def local(tmp_path: Path) -> Output:
    return Output(tmp_path / "out")


@pytest.fixture
def remote() -> Output:
    return Output(f"memory://{secrets.token_hex(4)}/out[1]")


@pytest.fixture(params=["local", "remote"])
def either(request: pytest.FixtureRequest) -> Output:
    return request.getfixturevalue(request.param)


@pytest.fixture
def quick_renewal(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)


@pytest.fixture
def quick_expiry(monkeypatch: pytest.MonkeyPatch) -> None:
    """A claim goes stale long before its holder renews it, as if that holder had stalled."""
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.05)


@pytest.fixture
def quick_retries(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(outages, "RETRY_DELAYS", (0.001, 0.002, 0.004))
