"""Whatever one client does, a real scorer stays under a cap on its memory and goes on serving the others."""

import asyncio
import json
import re
import resource
import select
import shutil
import socket
import subprocess
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web
from numpy.testing import assert_allclose

from ps_trainer import Predictor
from ps_trainer.serving.http import connections
from tests.serving.http.running import RunningServer
from tests.serving.publishing import Publisher, job_config
from tests.waiting import wait_until

CAP, DESCRIPTORS = 256 << 20, 256
SPARSE = ["user", {"name": "item", "dim": 4}, {"name": "pair", "cross": ["user", "item"]}]
SPARSE += [{"name": "history", "sequence": 2000, "dim": 32}]
ROW = {"user": 1, "item": 2, "price": 3, "history": [4]}
BODY = json.dumps({"rows": [ROW]}).encode()
INFER = "/v2/models/model/infer"


def head(length):
    return b"POST /predict HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n" % length


def memory(process, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("careless")
    job = Publisher(folder, job_config({"sparse": SPARSE}, {"model": {"name": "lr"}}))
    job.run_pass()
    few_descriptors = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    with closing(RunningServer(folder, folder / "log", "--processes=1", patches=[few_descriptors])) as server:
        server.wait_for_log("serving the dump")
        server.job, server.folder, server.scorer = job, folder, server.children()[0]
        assert server.call(INFER, tensors(1))[0] == 200
        server.scorer.rlimit(resource.RLIMIT_DATA, [memory(server.scorer, "VmData") + CAP] * 2)
        server.resident = memory(server.scorer, "VmRSS")
        yield server


@pytest.fixture
def server(running):
    """A careful client keeps its connection throughout. `server.open()` gives a careless one a socket."""
    with ExitStack() as stack, closing(running.connect()) as careful:

        def assert_serves_others():
            assert running.call("/predict", BODY, None, careful)[0] == 200
            assert running.call("/predict", BODY)[0] == running.call("/v2/health/ready")[0] == 200

        running.open = lambda: stack.enter_context(socket.create_connection((running.host, running.port), 60))
        assert_serves_others()
        yield running
        assert_serves_others()
    # An allocator may have reserved its addresses before the cap was set.
    assert memory(running.scorer, "VmHWM") < running.resident + CAP
    assert "Traceback" not in running.log.read_text()


def tensors(rows, **context):
    def tensor(name, values):
        return {"name": name, "datatype": "INT64", "shape": np.shape(values), "data": values}

    inputs = [tensor(name, [context[name]] if name in context else [ROW[name]] * rows) for name in ROW]
    return {"inputs": inputs, "parameters": {"context": ",".join(context)}}


def on_both_routes(server, rows, **context):
    plain = {"context": context, "rows": [{name: ROW[name] for name in ROW.keys() - context.keys()}] * rows}
    return server.call("/predict", plain), server.call(INFER, tensors(rows, **context))


def test_an_offer_to_upgrade_to_http2_is_declined_and_the_body_is_read(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    expected = server.call("/predict", BODY)
    with closing(server.connect()) as connection:
        for body in (BODY, iter([BODY[:9], BODY[9:]]), BODY):  # the second is sent in chunks
            assert server.call("/predict", body, offer, connection) == expected
    if shutil.which("curl"):
        command = ["curl", "-sf", "--noproxy", "*", "--http2", "-d", BODY, f"127.0.0.1:{server.port}/predict"]
        assert json.loads(subprocess.check_output(command)) == expected[1]


def test_a_long_context_is_not_crossed_with_many_rows(server):
    for status, reply in on_both_routes(server, 2000, user=list(range(5000))):
        assert status == 400 and "user is too long to cross with 2,000 rows; send up to 200" in reply["error"]
    assert [status for status, _ in on_both_routes(server, 200, user=list(range(5000)))] == [200, 200]


def test_crosses_make_no_more_ids_on_one_route_than_on_the_other(server):
    row = ROW | {"user": list(range(300)), "item": list(range(300))}
    inputs = [
        {"name": name, "datatype": "INT64", "shape": [1000], "data": [row[name]] * 1000} for name in row
    ]
    for status, reply in (
        server.call("/predict", {"rows": [row] * 1000}),
        server.call(INFER, {"inputs": inputs}),
    ):
        assert status == 400 and "limit of 8,388,608" in reply["error"]


def test_empty_lists_count_as_values(server):
    inputs = [
        {"name": str(name), "datatype": "INT64", "shape": [2000, 0], "data": []} for name in range(2500)
    ]
    status, reply = server.call(INFER, {"inputs": inputs})
    assert status == 413 and "1,000,000 values" in reply["error"]


def test_rows_with_a_long_sequence_are_scored_in_parts_and_limited_by_their_width(server):
    (_, plain), (_, inferred) = on_both_routes(server, 2000, history=[4])  # 512 MB of embeddings
    (expected,) = Predictor(server.folder).predict([ROW])
    assert_allclose(
        [plain["scores"], inferred["outputs"][0]["data"]], np.full((2, 2000), expected), atol=1e-6
    )
    for status, reply in on_both_routes(server, 10_000, history=[4]):
        assert status == 413 and "limit of 2,495 rows" in reply["error"]


def test_a_client_that_pipelines_and_never_reads_is_slowed_down(server):
    # The long replies of /metrics soon fill the connection.
    requests = (head(len(BODY)) + BODY + b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n") * 1000
    connection, sent, answered = server.open(), 0, None
    while sent < CAP and answered != (answered := server.metrics()["requests_total predict 200"]):
        while sent < CAP and select.select([], [connection], [], 0.2)[1]:
            sent += connection.send(requests[sent % len(requests) :])
    assert len(requests) < sent < 32 << 20  # no more than the kernel's buffers hold
    assert connection.recv(12) == b"HTTP/1.1 200"


def test_silent_connections_leave_descriptors_for_the_next_dump(server):
    silent = [server.open() for _ in range(2 * DESCRIPTORS)]
    assert_closed(silent[0])
    server.job.run_pass(base=True)
    wait_until(lambda: server.call("/predict", BODY)[1]["dump"] == str(server.job.pass_))


def assert_closed(connection):
    with suppress(ConnectionResetError):
        assert connection.recv(1) == b""


def test_stalled_bodies_make_room_for_those_that_arrive(server):
    stalled = [server.open() for _ in range(48)]  # together more than the cap
    for connection in stalled:
        connection.sendall(head(8 << 20) + b" " * (7 << 20))
    assert server.call("/predict", BODY.ljust(8 << 20))[0] == 200
    for connection, status in (stalled[0], b"503"), (stalled[-1], b"200"):
        connection.sendall(BODY.ljust(1 << 20))
        assert connection.recv(12) == b"HTTP/1.1 " + status


def test_a_connection_is_closed_if_it_stays_silent_or_idle(monkeypatch):
    async def answer(_):
        return web.Response()

    async def run():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            server = connections.HttpServer(answer)
            serving = asyncio.create_task(server.run(listener))
            used, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(head(0))
            await used.readuntil(b"\r\n\r\n")
            silent, other_writer = await asyncio.open_connection(*listener.getsockname())
            monkeypatch.setattr(connections, "FIRST_REQUEST_SECONDS", 0)
            assert await silent.read() == b"" and not used.at_eof()
            monkeypatch.setattr(connections, "IDLE_SECONDS", 0)
            assert await used.read() == b""
            writer.close(), other_writer.close()
            server._stopping.set()
            await serving

    monkeypatch.setattr(connections, "_SWEEP_SECONDS", 0.01)
    asyncio.run(asyncio.wait_for(run(), 60))
