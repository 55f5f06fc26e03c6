import pytest


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("ps_trainer.kafka.topic.POLL_SECONDS", 0.05)
    monkeypatch.setattr("ps_trainer.kafka.copying.PAUSE_SECONDS", 0)
    monkeypatch.setattr("ps_trainer.kafka.copying.HELD_BYTES", 1 << 16)
    monkeypatch.setattr("ps_trainer.kafka.copying._held_seconds", lambda _: 0)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
