"""Which snapshots the checker reads back after a commit."""

from msgspec import structs

from passes.commit import checker
from ps_trainer.clock import Pass
from ps_trainer.store.output import Output
from tests.store.commits import hour, snapshot
from tests.waiting import wait_until


def test_a_commit_has_its_own_snapshot_read_and_each_hour_of_data_all_of_them(tmp_path, monkeypatch):
    output, read, in_use = Output(tmp_path), [], {}
    monkeypatch.setattr(checker, "IDLE_SECONDS", 1000)
    monkeypatch.setattr(checker, "read_bytes", lambda _output, path, _info: read.append(path))
    reader = checker.Checker(output)
    with reader.running(print):
        for minute in (57, 58, 59, 60):
            end = hour(1).start + minute
            ref = structs.replace(snapshot(output, 1), pass_=Pass(end - 1, end, 1))
            in_use = in_use | {ref.path: ref}
            reader.watch(in_use)
            wait_until(lambda path=ref.path: path in read)
    assert read == [*list(in_use)[:3], *in_use]
