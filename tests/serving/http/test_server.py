"""`ps-trainer serve` in real processes."""

import json
import random
import signal
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose

from ps_trainer import Predictor
from ps_trainer.store.requests import submit
from ps_trainer.store.rollback import Rollback
from tests.launch.stage import all_dead
from tests.serving.http.running import RunningServer
from tests.serving.publishing import REQUEST, Publisher, job_config
from tests.serving.ranking import CANDIDATES, CONTEXT, ROWS, publish_ranker, scores_of_a_file
from tests.waiting import wait_until

CLIENTS = Path(__file__).parents[3] / ".tools/clients/bin/python"
INFER = "/v2/models/ranker/infer"
BODY = {"rows": [dict(zip(REQUEST, values, strict=True)) for values in zip(*REQUEST.values(), strict=True)]}
NAN = float("nan")
TENSORS = [
    ("user", "UINT64", [2**64 - 3] * 3),
    ("item", "BYTES", ["a1", "", 'é "2"']),
    ("tags", "INT64", [[3, 7], [-1, 9], [2**53 + 1, 3]]),
    ("history", "BYTES", [["a1", "007", ""]] * 3),
    ("member", "BOOL", [True, False, True]),
    ("price", "FP32", [3.5, NAN, 0.25]),
    ("taste", "FP64", [[0.5, -1, 2], [1, 2, 3], [0, 0, 0]]),
]


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranker")
    publish_ranker(folder)
    with closing(RunningServer(folder, folder / "log", "--name", "ranker", fresh=True)) as server:
        server.wait_for_log("serving the dump")
        server.folder = folder
        yield server


def test_a_request_as_a_person_types_it_gets_the_scores_of_a_file(ranker):
    typed = json.dumps({"context": CONTEXT, "rows": CANDIDATES}, indent=2, ensure_ascii=False).encode()
    status, reply = ranker.call("/predict", typed, {"content-type": "application/x-www-form-urlencoded"})
    assert (ranker.host, status, reply["dump"]) == ("127.0.0.1", 200, "20240101/1")
    assert_allclose(reply["scores"], scores_of_a_file(ranker.folder, ROWS), atol=1e-6)


def test_the_triton_and_kserve_clients_get_the_scores_of_the_predictor(ranker):
    if not CLIENTS.exists():
        pytest.skip("the Triton and KServe clients are not under .tools/; run .ci/install-clients")
    script = Path(__file__).with_name("clients.py")
    printed = subprocess.check_output(
        [CLIENTS, "-I", script, str(ranker.port), "ranker", json.dumps(TENSORS)]
    )
    found, columns = json.loads(printed), {name: values for name, _, values in TENSORS}
    expected = Predictor(ranker.folder).predict(
        columns | {"price": [3.5, None, 0.25], "item": ["a1", None, 'é "2"'], "history": [["a1", "007"]] * 3}
    )
    assert len(np.unique(expected)) == 6
    for client, calls in (("triton", 4), ("kserve", 2)):
        assert found[client]["health"] == [True] * 3
        assert found[client]["dumps"] == ["20240101/1"] * calls
        assert_allclose(found[client]["scores"], [expected] * calls, atol=1e-6)
    metadata = found["triton"]["metadata"]
    assert {each["name"] for each in metadata["inputs"]} == columns.keys()
    assert metadata["outputs"] == [{"name": "score", "datatype": "FP32", "shape": [-1, 2]}]
    assert found["triton"]["config"]["name"] == "ranker"
    assert found["triton"]["server"] == "ps-trainer"
    assert "[400]" in found["triton"]["error"] and 'there is no column "user"' in found["triton"]["error"]


def test_all_processes_map_the_same_tables(ranker):
    def tables(process):
        lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "ps-trainer-table" in line}

    first, second, loader = map(tables, ranker.children())
    assert first == second == loader != set()


def test_endless_headers_and_a_huge_body_are_refused_before_they_are_sent(ranker):
    for start in (b"X-Long: " + b"x" * 70_000, b"Content-Length: 99999999999\r\n\r\n"):
        with socket.create_connection((ranker.host, ranker.port), 60) as connection:
            connection.sendall(b"POST /predict HTTP/1.1\r\nHost: test\r\n" + start)
            reply = b""
            while b"limit of" not in reply:
                reply += (piece := connection.recv(4096))
                assert piece, reply
            assert reply.startswith((b"HTTP/1.0 400", b"HTTP/1.1 413"))


ODD = [None, True, -1, 0, 2**31, 2**64, 10**400, 1e308, 3e38, NAN, "", "\0", "\ud800", "x" * 999, "BYTES"]
ODD += ["FP16", [], {}, [[]], [{}], [0], [2, 0], [[1], 2], [2**40, 2**40]]
ODD += [{"context": "user,"}, {"binary_data_size": 4}]


def changed(value, rng):
    """A copy with one part, at any depth, replaced, dropped or repeated."""
    if not (value and isinstance(value, list | dict)) or rng.random() < 0.1:
        return rng.choice(ODD)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    match rng.randrange(10):
        case 0:
            del value[key]
        case 1 if isinstance(value, list):
            value += value * rng.choice([1, 30])
        case 1:
            value[rng.choice(["parameters", "context", key.upper(), str(rng.random())])] = rng.choice(ODD)
        case _:
            value[key] = changed(value[key], rng)
    return value


def fuzzed_request(rng):
    path, headers, binary = INFER, {}, b""
    body = {
        "inputs": [{"name": n, "datatype": k, "shape": list(np.shape(v)), "data": v} for n, k, v in TENSORS]
    }
    if (kind := rng.randrange(3)) == 0:
        path, body = "/predict", {"context": CONTEXT, "rows": CANDIDATES}
    elif kind == 1:
        parts = [struct.pack("<3Q", 1, 2, 3), b"\2\0\0\0a1" * 3]
        for tensor, part in zip(body["inputs"], parts, strict=False):
            tensor["parameters"], binary = {"binary_data_size": len(part)}, binary + part
    for _ in range(rng.randrange(3)):
        body = changed(body, rng)
    text = bytearray(json.dumps(body).encode())
    if binary:
        headers["Inference-Header-Content-Length"] = rng.choice([str(len(text))] * 20 + ["-1", "x", "9" * 30])
    text += binary
    for _ in range(rng.choice([0, 0, 0, 1, 4])):
        at = rng.choice([rng.randrange(len(text) + 1), max(len(text) - rng.randrange(40), 0)])
        text[at : at + rng.randrange(3)] = rng.choice([rng.randbytes(1), b"[" * 50, b'"', b"\\", b"\n", b""])
    return path, bytes(text), headers


def test_fuzzed_bodies_get_no_server_error_and_leave_no_memory_behind(ranker):
    rng, statuses, memory = random.Random(0), [], []
    with closing(ranker.connect()) as connection:
        for count in (1000, 3000):
            for _ in range(count):
                status, reply = ranker.call(*(request := fuzzed_request(rng)), connection)
                assert status == 200 or (status < 500 and 0 < len(reply["error"]) < 1000), (request, reply)
                statuses.append(status)
            memory.append(sum(child.memory_info().rss for child in ranker.children()))
    assert statuses.count(200) > 500 and statuses.count(400) > 500
    assert memory[1] - memory[0] < 3 << 20
    assert "Traceback" not in ranker.log.read_text()


def test_a_server_follows_a_job_from_before_its_first_dump_until_sigterm(tmp_path):
    (tmp_path / "token").write_text("s3cret\r\n")
    flags, headers = ("--token-file", tmp_path / "token"), {"Authorization": "Bearer s3cret"}
    with closing(RunningServer(tmp_path / "output", tmp_path / "log", *flags, headers=headers)) as server:
        server.wait_for_log("not ready: .* holds no published model")
        assert server.call("/v2/health/live") == (200, {"live": True, "ready": False})
        assert server.call("/v2/health/ready")[0] == server.call("/predict", BODY)[0] == 503
        assert server.call("/predict", BODY, {"Authorization": "Bearer wrong"})[0] == 401
        assert server.metrics()["refresh_failures_total"] == 0

        job = Publisher(tmp_path / "output", job_config(expire_days=1))
        job.run_pass()
        wait_until(lambda: server.call("/v2/health/ready")[0] == 200)
        check_scores_through_commits_a_base_and_a_rollback(server, job)
        check_that_damage_and_an_outage_leave_the_model_serving(server, job, tmp_path / "output")
        check_that_sigterm_finishes_a_request_in_flight(server)


def wait_for_dump(server, name):
    wait_until(lambda: f"dump_info {name}" in server.metrics(), f"{name} is served")


def check_scores_through_commits_a_base_and_a_rollback(server, job):
    expected, done = {str(job.pass_): job.scores()}, threading.Event()

    def keep_asking(rows):
        replies = []
        with closing(server.connect()) as connection:
            while not done.wait(0.015):
                replies.append(
                    (rows, *server.call("/predict", {"rows": BODY["rows"][rows]}, None, connection))
                )
        return replies

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking, slice(*ends)) for ends in ((0, 60), (7, 8), (10, 30), (59, 60))]
        try:
            for number in range(16):
                job.run_pass(base=number == 7)
                expected[str(job.pass_)] = job.scores()
                if number % 2:  # otherwise the server may meet two deltas at once
                    wait_for_dump(server, job.pass_)
            submit(job.output, Rollback(target := list(expected)[12]))
            wait_for_dump(server, target)
            last = [(slice(None), *server.call("/predict", BODY)) for _ in range(8)]
        finally:
            done.set()
    replies = [reply for client in clients for reply in client.result()]
    for rows, status, reply in replies + last:
        assert status == 200
        assert_allclose(reply["scores"], expected[reply["dump"]][rows], atol=1e-6)
    assert len({reply["dump"] for *_, reply in replies}) >= 6
    assert {reply["dump"] for *_, reply in last} == {target}
    assert server.metrics()["requests_total predict 200"] == len(replies + last)


def check_that_damage_and_an_outage_leave_the_model_serving(server, job, folder):
    served, loader = server.call("/predict", BODY), server.children()[-1]
    loader.suspend()
    next((folder / job.run_pass(base=True)).glob("keys-*")).write_bytes(b"damaged")
    loader.resume()
    server.wait_for_log(f"still serving {served[1]['dump']}: .*keys-")
    assert server.metrics()["refresh_failing"] == 1
    assert server.call("/predict", BODY) == served
    job.run_pass(base=True)
    wait_for_dump(server, job.pass_)
    wait_until(lambda: not server.metrics()["refresh_failing"])

    served, failures = server.call("/predict", BODY), server.metrics()["refresh_failures_total"]
    away = folder.rename(folder.with_name("away"))
    wait_until(lambda: server.metrics()["refresh_failures_total"] > failures)
    assert server.call("/predict", BODY) == served
    assert server.call("/v2/health/ready")[0] == 200
    away.rename(folder)
    job.run_pass()
    wait_for_dump(server, job.pass_)
    assert_allclose(server.call("/predict", BODY)[1]["scores"], job.scores(), atol=1e-6)


def check_that_sigterm_finishes_a_request_in_flight(server):
    body, children = json.dumps(BODY).encode(), [child.pid for child in server.children()]

    def refuses_connections():
        with suppress(ConnectionError), socket.create_connection((server.host, server.port)):
            return False
        return True

    with socket.create_connection((server.host, server.port), 60) as connection:
        start = f"POST /predict HTTP/1.1\r\nAuthorization: Bearer s3cret\r\nContent-Length: {len(body)}\r\n"
        connection.sendall(start.encode() + b"Host: test\r\nExpect: 100-continue\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        server.process.terminate()
        wait_until(refuses_connections)
        connection.sendall(body)
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 200") and b'"scores"' in reply
    assert server.wait() == 143
    assert all_dead(children) and "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("victim", ["scorer", "parent"])
def test_when_one_process_is_killed_all_end(tmp_path, victim):
    with closing(RunningServer(tmp_path, tmp_path / "log")) as server:
        server.wait_for_log("not ready")
        children = server.children()
        (children[0] if victim == "scorer" else psutil.Process(server.process.pid)).kill()
        assert server.wait() == (1 if victim == "scorer" else -signal.SIGKILL)
        wait_until(lambda: all_dead([child.pid for child in children]))
        assert ("error: scorer 0 was killed by SIGKILL" in server.log.read_text()) == (victim == "scorer")
