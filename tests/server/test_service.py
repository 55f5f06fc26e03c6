from ps_trainer.store.output import Output
from ps_trainer.wire.messages import Save, WriteSaves
from tests.server.steps import Driver


def test_a_save_uploads_without_the_lock(tmp_path, monkeypatch):
    driver, locked = Driver(output=tmp_path), []
    driver.pull(0, 0)
    driver.push(0, 0, 0)
    monkeypatch.setattr(Output, "create", lambda *_: locked.append(driver.server._lock.locked()))
    driver.ask(Save("checkpoints", "checkpoints/one", full=True))
    driver.ask(WriteSaves()).result()
    assert locked == [False]
