"""`erase`, on finished and running jobs, and through kills. Every byte of the output is searched."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from numpy.testing import assert_allclose

from ps_trainer import Predictor
from ps_trainer.metrics.groups import hash_groups
from ps_trainer.storage import open_url
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.erasure.erase import Erasure
from ps_trainer.store.requests import pending, submit
from ps_trainer.store.verify import verify
from ps_trainer.table.pairs import Pairs
from tests.jobs.faults import RECORD, STEP, kill_process, wrap
from tests.jobs.harness import Site, assert_identical
from tests.waiting import wait_until

WORDS = ["ann-3f9c", "8111222333444"]  # a text and a number
IDS = [xxhash.xxh64_intdigest(WORDS[0].encode()), int(WORDS[1])]
OTHER = "user-17"


def name_users(columns):
    names = [WORDS[user] if user < 2 else f"user-{user}" for user in columns["user"]]
    columns["user"], columns["seller"] = names, names[1:] + names[:1]
    columns["friends"] = [f"{a}|{b}" for a, b in zip(names[::-1], names[2:] + names[:2], strict=True)]


def write_days(site, days):
    """The ids are in three columns, the groups, the slices, the kept columns and the bad rows."""
    site.settings |= {
        "data.sparse": ["user", "item", {"name": "friends", "separator": "|", "table": "user"}],
        "embedding.pairs": [["user", "item"]],
        "data.keep": ["row", "user", "friends"],
        "data.group": "user",
        "data.slices": ["user"],
        "passes.save_predictions": True,
        "retention.checkpoints": 20,
        "train.strategy": "sync",
    }
    site.write_days(days, 160, users=20, edits=dict.fromkeys(range(4 * days), name_users))
    for path in site.files:
        path.write_text(path.read_text() + f"1,{WORDS[0]},{WORDS[1]}\n")
    (site.folder / "ids.txt").write_text("\r\n".join(WORDS), "utf-8-sig")


def traces(site, words=WORDS, ids=IDS):
    """The kinds of file that hold one of the ids: as text, as its number, or as the hash of its group."""
    numbers = np.array(ids, np.uint64)
    needles = [each.encode() for each in (*words, *map(str, ids))]
    needles += [each.tobytes() for each in (*numbers, *hash_groups(numbers))]
    output, found = site.output, set()

    fs, root = open_url(output.url, site.settings.get("storage_options"))
    for name in (path.removeprefix(f"{root}/") for path in fs.find(root)):
        data = output.read_or_empty(name)
        if name.endswith(".parquet"):  # which is compressed
            data += repr(pq.read_table(pa.BufferReader(data)).to_pydict()).encode()
        if any(needle in data for needle in needles):
            kind, file = name.partition("/")[0], name.rpartition("/")[2]
            is_snapshot = kind in ("checkpoints", "inference")
            found.add(f"{kind}/{file.partition('.')[0].partition('-')[0]}" if is_snapshot else kind)
    return found


def erase(site, **options):
    return site.command("erase", "output", "--feature", "user", "ids.txt", **options)


def assert_erased(site):
    assert not traces(site) and not pending(site.output)
    assert not verify(site.output).damage


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A job that has gained a feature, has evicted keys, and was stopped within its seventh pass."""
    site = Site(tmp_path_factory.mktemp("erasing"), traces=False)
    write_days(site, 2)
    site.settings |= {"passes.days": "20240101+1", "monitor.log_format": "json", "embedding.max_keys": 30}
    site.settings["embedding.click_weight"] = 0
    site.train()
    site.settings["data.sparse"] += [{"name": "seller", "table": "user"}]
    site.settings |= {"passes.days": "20240101+2", "monitor.log_format": "text", "embedding.max_keys": None}
    site.train_until(STEP, 14)
    site.command("report", "output")
    assert site.records[-1].provisional
    return site


@pytest.fixture
def copy(trained, site):
    shutil.copytree(trained.folder, site.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("fault-*"))
    site.settings, site.files = dict(trained.settings), trained.files
    return site


def test_no_byte_holds_the_ids_and_all_else_stays(copy):
    assert traces(copy) >= {
        *(f"checkpoints/{role}" for role in ("keys", "added", "tallies", "manifest")),
        *("inference/keys", "inference/added", "predictions", "bad_rows", "metrics", "logs", "report.html"),
    }
    checkpoints = list(Donefile(copy.output).checkpoints())
    before, rows = [copy.state(each) for each in checkpoints], list(copy.files.values())
    copy.command("pin", "output", "20240102/1")
    predictor = Predictor(copy.folder / "output")
    request = [
        {"price": 1, "item": 3, "friends": "", "seller": "", "user": each} for each in (*WORDS, "?", OTHER)
    ]
    scores, pairs = predictor.predict(request), Pairs(predictor._follower.model.spec)

    assert 'from "friends", "seller", "user". Ids that had a key: 2.' in erase(copy)

    assert_erased(copy)
    assert len(traces(copy, [OTHER], [xxhash.xxh64_intdigest(OTHER.encode())])) >= 7
    ((side, halves),) = pairs.halves(0, np.array(IDS, np.uint64))
    for old, ref in zip(before, Donefile(copy.output).checkpoints(), strict=True):
        of_pairs = np.isin(np.divmod(old["pairs/id"], np.uint64(1 << 32))[side], halves)
        gone = {"user": np.isin(old["user/id"], np.array(IDS, np.uint64)), "pairs": of_pairs}
        kept = {
            name: each[~gone[table]] for name, each in old.items() if (table := name.split("/")[0]) in gone
        }
        assert of_pairs.any()
        assert_identical(copy.state(ref), old | kept | {"recent": old["recent"][:0]})
    assert len(before[0]["recent"])
    # Without keys or pairs, they score as an unknown user does.
    assert predictor.refresh() and predictor.dump == "20240102/1" and scores[0] != scores[2] != scores[1]
    assert_allclose(predictor.predict(request), [scores[2]] * 3 + [scores[3]], atol=1e-6)
    saved = pq.read_table(copy.folder / "output/predictions/20240101/0001")["row"].to_pylist()
    cells = zip(rows[0]["row"], rows[0]["user"], rows[0]["friends"], strict=True)
    assert sorted(map(int, saved)) == [
        row for row, *own in cells if not set(WORDS) & {*"|".join(own).split("|")}
    ]


def test_a_resume_and_a_rollback_do_not_bring_the_ids_back(copy):
    erase(copy)
    assert "resuming within pass 20240102/3" in copy.train()
    assert_erased(copy)
    copy.command("rollback", "output", "--to", "20240102/1")
    copy.settings["passes.dump_every"] = 2  # so that server 0 scores rows with the served dump too
    copy.train()
    assert_erased(copy)
    for summary in copy.status()["passes"][-3:]:
        assert summary["left_out"]["erased"] and summary["rows"] + summary["left_out"]["erased"] == 160


def test_ids_in_data_from_after_the_request_are_learned_anew(copy):
    submit(copy.output, Erasure("user", WORDS, 1704218400 - 120))  # two minutes before the last pass
    copy.train()
    assert ["erased" in each for each in copy.passes("left_out")[-2:]] == [True, False]
    state = copy.state()
    shows = state["user/shows"][state["user/id"] == IDS[0]]
    last = list(copy.files.values())[-1]
    assert shows == sum(cell.count(WORDS[0]) for name in ("user", "seller", "friends") for cell in last[name])


@pytest.mark.parametrize(
    ("target", "nth", "after"),
    [
        ("ps_trainer.store.snapshot:write_arrays", 3, True),
        (RECORD, 2, False),
        (RECORD, 2, True),
        ("ps_trainer.store.output:Output.remove", 12, True),
        ("pyarrow.parquet:write_table", 2, True),
    ],
)
def test_a_killed_eraser_leaves_a_whole_output_and_is_finished_by_the_next_job_or_command(
    copy, target, nth, after
):
    fault = copy.fault(target, nth, after=after)
    erase(copy, patches=[fault], expect=-9)
    assert fault.fired and pending(copy.output)
    assert (
        "intact" in copy.command("verify", "output")
        and Predictor(copy.folder / "output").dump == "20240102/2"
    )
    if target == RECORD:
        assert "Erased the ids" in copy.train()
    else:
        erase(copy)
    assert_erased(copy)


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_a_running_job_erases_within_a_pass_and_trains_no_row_twice(site, store, request):
    write_days(site, 1)
    if store == "s3":
        url, options = request.getfixturevalue(store)
        site.settings |= {"output": f"{url}/run", "storage_options": options}
    site.settings |= {"cluster.servers": 2, "train.strategy": "async"}
    steps, printed, watchers = [], [], []

    def note_watcher(original, watcher):
        watchers.append(watcher)
        return original(watcher)

    def in_the_third_pass(original, client, push, pull):
        if push and push.update and len(steps.append(push) or steps) == 11:
            printed.append(thread.submit(submit, site.output, Erasure("user", WORDS, 2e9)))
            wait_until(lambda: watchers[0].has_arrived)
        return original(client, push, pull)

    with ThreadPoolExecutor(1) as thread:
        site.train(
            lambda: wrap(STEP, in_the_third_pass),
            lambda: wrap("passes.requests:RequestWatcher.running", note_watcher),
        )
    assert "Ids that had a key: 2" in printed[0].result()
    kinds = [record.kind for record in site.records]
    assert kinds[:4] == ["pass", "pass", "provisional", "erase"] and kinds[-2:] == ["pass", "pass"]
    assert_erased(site)
    left_out = sum(each.get("erased", 0) for each in site.passes("left_out"))
    assert site.state()["item/shows"].sum() == sum(site.passes("rows")) == 640 - left_out


def test_a_waiting_job_that_is_killed_as_it_erases_finishes_and_goes_on(site):
    write_days(site, 1)
    (site.partition(2) / "_SUCCESS").unlink()
    fault = site.fault("ps_trainer.store.erasure.snapshots:_tidy", 2, action=kill_process)
    job = site.start(fault)
    wait_until(lambda: "waiting for" in job.console)
    assert {"logs", "checkpoints/keys"} <= traces(site)
    assert "Waiting for the running job" in erase(site) and fault.fired
    assert_erased(site)
    (site.partition(2) / "_SUCCESS").touch()
    job.wait()
    assert_erased(site)
    assert "20240101/4" in site.output.read("logs/server-0.log").decode()


def test_damage_is_refused_in_a_snapshot_that_is_in_use_and_otherwise_removed(copy):
    def damage(ref):
        path = min((copy.folder / "output" / ref.path).glob("keys-*"))
        path.write_bytes((whole := path.read_bytes()) + b"?")
        return lambda: path.write_bytes(whole)

    mend = damage(copy.records[-1].dump)
    assert "the ids are not all erased" in erase(copy, expect=1) and not pending(copy.output)
    mend()
    damage(old := copy.records[3].checkpoint)
    assert f"Removed {old.path} whole" in erase(copy)
    assert_erased(copy)


@pytest.mark.parametrize(
    ("feature", "content", "cause"),
    [
        ("usr", b"1", 'did you mean "user"?'),
        ("user", None, "ids.txt: cannot be read"),
        ("user", b" \n\n", "holds no id"),
        ("user", b"1\n1.23457E+17\n", "ids.txt line 2: is no id"),
        ("user", b"caf\xe9\n", "is not text in UTF-8"),
    ],
)
def test_a_mistake_gets_its_cause_and_changes_nothing(trained, tmp_path, feature, content, cause):
    if content:
        (tmp_path / "ids.txt").write_bytes(content)
    assert cause in trained.command("erase", "output", "--feature", feature, tmp_path / "ids.txt", expect=2)
    assert not trained.output.exists("erased")
