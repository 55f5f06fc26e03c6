"""Jobs on data that is late, bad, or more than is wanted; and `check`."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ps_trainer import train
from ps_trainer.errors import UserError
from tests.jobs import faults
from tests.jobs.harness import assert_identical, to_csv
from tests.waiting import wait_until


def spoil(count):
    def edit(columns):
        columns["price"][-count:] = ["n/a?"] * count

    return edit


def test_partitions_that_arrive_late_and_out_of_order_are_trained_in_order(site):
    site.settings["passes.days"] = "20240101+"
    site.write_pass(0, 10)
    run = site.start()
    wait_until(lambda: "waiting for" in run.console, "the job waits")
    assert "data/20240101/06/_SUCCESS" in run.console
    site.write_pass(3, 40)
    site.write_pass(2, 30)
    site.write_pass(1, 20, ready=False)
    wait_until(lambda: site.status()["state"] == "waiting", "status shows the wait")
    assert site.passes("rows") == [10]
    (site.partition(1) / "_SUCCESS").touch()
    wait_until(lambda: f"waiting for {site.partition(4)}" in run.console, "the job waits for the next day")
    assert site.passes("rows") == [10, 20, 30, 40]
    run.process.terminate()
    run.wait(143)
    site.assert_each_row_trained_once()


def test_an_overdue_partition_fails_the_run_or_is_skipped_on_record(site):
    site.write_pass(1, 50, ready=False)
    site.forget(1)
    site.write_days(1, 50)
    site.settings["data.on_missing"] = "fail"
    assert "20240101/06/_SUCCESS is overdue" in site.train(expect=2)
    site.settings["data.on_missing"] = "skip"
    site.train()
    assert site.passes("missing") == [[], [str(site.partition(1))], [], []]
    site.assert_each_row_trained_once()


def test_a_few_bad_rows_are_counted_and_sampled_exactly_across_a_kill(site):
    site.settings |= {"data.split_mb": 0.004, "cluster.servers": 2}
    site.write_days(1, 600, edits={2: spoil(3)})
    in_scoring = site.fault(faults.STEP, 5, action=faults.kill_process, while_scoring=True)
    site.train(in_scoring, site.fault(faults.STEP, 30, action=faults.kill_process))
    assert site.passes("bad_rows") == [0, 0, 3, 0]
    assert site.passes("rows") == [600, 600, 597, 600]
    sample = site.output.read("bad_rows/20240101/0003.txt").decode().splitlines()
    reason = 'column "price" holds "n/a?", which is not a number'
    assert sample == [f"{site.partition(2)}/part-0.csv line {line}: {reason}" for line in (599, 600, 601)]


@pytest.mark.parametrize("trouble", ["bad rows", "truncated file"])
def test_nothing_of_a_failed_pass_stays_and_the_mended_one_carries_on(sites, trouble):
    clean, site = sites(), sites()
    for each in (clean, site):
        each.settings |= {"train.strategy": "sync", "passes.checkpoint_steps": 3, "cluster.workers": 1}
        each.write_days(1, 400, 400)
    clean.train()
    file = site.partition(2) / "part-1.csv"
    if trouble == "bad rows":
        spoiled = {name: list(values) for name, values in site.files[file].items()}
        spoil(11)(spoiled)
        file.write_text(to_csv(spoiled))
    else:
        file.write_bytes(gzip.compress(file.read_bytes())[:-300])
    console = site.train(expect=2)
    assert str(file) in console
    assert "Traceback" not in console
    if trouble == "bad rows":  # a truncated file fails already when the pass is scored
        assert [record.kind for record in site.records[-2:]] == ["provisional", "abandon"]
    assert (site.records[-1].provisional, str(site.records[-1].through)) == (None, "20240101/2")
    file.write_text(to_csv(site.files[file]))
    site.train()
    assert_identical(clean.state(), site.state())


def test_a_cap_on_batches_counts_the_rest_as_left_out(site):
    site.settings["passes.max_batches"] = 4
    site.write_days(1, 200, 200)
    site.train()
    assert site.passes("rows") == [128] * 4
    assert site.passes("left_out") == [{"capped": 272}] * 4


EDGE_IDS = [0, 2**53, 2**53 + 1, 2**63, 2**64 - 1]
LINES = {
    "jsonl": lambda y, a, b: json.dumps({"click": y, "1": a, "2": b}),
    "multislot": lambda y, a, b: f"1 {y} 1 {a} 1 {b}",
    "slot": lambda y, a, b: f"click:{y} 1:{a} 2:{b}",
    "feasign": lambda y, a, b: f"{y}:0 {a}:1 {b}:2",
    "libffm": lambda y, a, b: f"{y} 1:{a}:1 2:{b}:1",
}


def test_every_format_gives_the_same_checkpoint_and_keeps_ids_apart(sites):
    rows = [(number % 3 % 2, EDGE_IDS[number % 5], number % 7) for number in range(100)]
    columns = dict(zip(["click", "1", "2"], map(list, zip(*rows, strict=True)), strict=True))
    states = []
    for name in ("csv", "parquet", *LINES):
        site = sites()
        site.write_days(1)
        site.settings |= {
            "train.strategy": "sync",
            "data.dense": [],
            "data.keep": [],
            "data.sparse": ["1", "2"],
        }
        site.settings |= {
            "multislot": {"data.columns": list(columns)},
            "feasign": {"data.label": "0"},
            "libffm": {"data.label": "label"},
        }.get(name, {})
        file = site.partition(0) / "part"
        if name == "parquet":
            pq.write_table(pa.table(columns | {"1": pa.array(columns["1"], pa.uint64())}), file)
        else:
            file.write_text(
                to_csv(columns) if name == "csv" else "\n".join(LINES[name](*row) for row in rows)
            )
        site.train()
        states.append(site.state())
        assert_identical(states[0], states[-1])
    site.command("export", "output", "--feature", "1", "--out", "ids.parquet")
    exported = pq.read_table(site.folder / "ids.parquet").to_pydict()
    assert (exported["id"], exported["shows"]) == (EDGE_IDS, [20] * 5)


def test_check_shows_the_plan_trains_two_batches_and_writes_nothing(site):
    site.write_pass(0)
    site.write_days(1, 100, edits={1: spoil(99)})
    console = site.command("check", site.write_config(), expect=2)
    assert 'line 3: column "price" holds "n/a?"' in console

    site.write_pass(1, 100)
    console = site.command("check", "config.yaml")
    assert "a new job" in console
    assert console.count("trained 32 rows") == 2
    assert not (site.folder / "output").exists()

    site.train()
    before = sorted((path, path.stat().st_mtime_ns) for path in (site.folder / "output").rglob("*"))
    assert "after pass 20240101/4" in site.command("check", "config.yaml")
    assert "dim 9 in the checkpoint" in site.command("check", "config.yaml", "embedding.dim=3", expect=2)
    assert sorted((path, path.stat().st_mtime_ns) for path in (site.folder / "output").rglob("*")) == before


def test_check_does_not_claim_to_wait(site):
    site.write_pass(0, 100)
    assert "_SUCCESS is overdue; the job would wait for it" in site.command("check", site.write_config())


def test_train_from_python_returns_the_status_or_raises(site):
    site.write_days(1, 100)
    status = train(site.write_config(), {"cluster.workers": 1, "model.name": "lr"})
    assert (status["state"], [each["rows"] for each in status["passes"]]) == ("finished", [100] * 4)
    with pytest.raises(UserError, match=r"cluster\.workers"):
        train(site.write_config(), {"cluster.worker": 1})
