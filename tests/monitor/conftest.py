import logging

import pytest

from ps_trainer.monitor.live import monitor
from ps_trainer.store.output import Output


@pytest.fixture(autouse=True)
def restore_logging():
    log = logging.getLogger("ps_trainer")
    before = log.handlers[:], log.level, log.propagate
    yield
    for handler in set(log.handlers) - set(before[0]):
        handler.flush()
        handler.close()
    log.handlers, log.propagate = before[0], before[2]
    log.setLevel(before[1])
    logging.getLogger("asyncio").handlers, logging.getLogger("asyncio").propagate = [], True


@pytest.fixture(autouse=True)
def quick_monitor(monkeypatch):
    for name in ("TICK_SECONDS", "SAVE_SECONDS", "BAR_SECONDS"):
        monkeypatch.setattr(monitor, name, 0.01)


@pytest.fixture
def output(tmp_path):
    return Output(tmp_path / "output")


@pytest.fixture
def remote(tmp_path):
    output = Output(f"memory://{tmp_path.parent.name}/{tmp_path.name}")
    yield output
    output.remove("")
