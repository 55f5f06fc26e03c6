"""The routes, batches, limits and metrics, called in process as a web server calls them."""

import asyncio
import json
import re
import socket
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import typer
import yaml
from aiohttp import StreamReader
from aiohttp.test_utils import make_mocked_request
from numpy.testing import assert_allclose

from ps_trainer import Predictor, UserError
from ps_trainer.cli.app import app as command_line
from ps_trainer.launch.serve import serve
from ps_trainer.serving.http import app, batching, bodies, open_inference
from ps_trainer.serving.http.metrics import ServerMetrics
from tests.serving.http.running import read_metrics
from tests.serving.ranking import CANDIDATES, CONTEXT, ROWS, publish_ranker

DEPLOY = Path(__file__).parents[3] / "deploy"
INFER = "/v2/models/model/infer"
GOOD = {"context": CONTEXT, "rows": CANDIDATES}


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    publish_ranker(folder := tmp_path_factory.mktemp("ranker"))
    predictor = Predictor(folder)
    predictor._follower.model.warm_up()
    return predictor


class Caller:
    def __init__(self, predictor, token=None):
        metrics = ServerMetrics(1)
        batcher = batching.Batcher(metrics)
        batcher.switch_to(predictor._follower.model)
        metrics.count_load(predictor._follower.model)
        self.app = app.App(app.ServeOptions(token=token), batcher, metrics)

    async def call(self, path, body=None, headers=None, *, stalls=False):
        content = StreamReader(Mock(), 1 << 30, loop=asyncio.get_running_loop())
        content.feed_data(json.dumps(body).encode() if isinstance(body, dict) else body or b"")
        if not stalls:
            content.feed_eof()
        method = "GET" if body is None else "POST"
        reply = await self.app(make_mocked_request(method, path, headers, payload=content))
        return reply.status, reply.body if path == "/metrics" else json.loads(reply.body)

    def __call__(self, *request, **options):
        return asyncio.run(self.call(*request, **options))

    def together(self, requests):
        async def call_all():
            return await asyncio.gather(*(self.call("/predict", body) for body in requests))

        return asyncio.run(call_all())

    def metrics(self):
        return read_metrics(self("/metrics")[1])


@pytest.fixture
def call(predictor, monkeypatch):
    monkeypatch.setattr(batching, "_READING_SECONDS", 60)  # so that a busy machine changes no batch
    monkeypatch.setattr(batching, "MAX_WAIT_SECONDS", 60)
    return Caller(predictor)


def test_requests_that_arrive_together_share_one_call_of_the_net(call, predictor):
    replies = call.together([{"rows": [row]} for row in ROWS] + [GOOD, {"rows": []}])
    scores = [score for _, reply in replies for score in reply["scores"]]
    assert_allclose(scores, predictor.predict(ROWS * 2), atol=1e-6)
    assert call.metrics()["batches_total"] == 1


def test_a_wrong_request_fails_alone(call, predictor):
    wrong = {"context": CONTEXT, "rows": [CANDIDATES[0], CANDIDATES[1] | {"price": "n/a?"}]}
    first, second, third, fourth = call.together([GOOD, wrong, b"{", GOOD])
    assert second == (400, {"error": 'row 2: column "price" holds "n/a?", which is not a number'})
    assert third[0] == 400
    assert_allclose([first[1]["scores"], fourth[1]["scores"]], [predictor.predict(ROWS)] * 2, atol=1e-6)


def inference(**change):
    inputs = {
        name: {"name": name, "datatype": "BYTES", "shape": [2], "data": [None, None]} for name in ROWS[0]
    }
    return {"inputs": list((inputs | {"price": inputs["price"] | change}).values())}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/predict", b"", 400, 'the body must be JSON such as {"context"'),
        ("/predict", ROWS[0], 400, "unknown field `user`"),
        ("/predict", {"rows": [ROWS[0], 5]}, 400, "row 2: is not an object"),
        ("/predict", {"rows": CANDIDATES}, 400, 'row 1: there is no column "taste"'),
        ("/predict", {"rows": [ROWS[0] | {"item": {"a": 1}}]}, 400, 'row 1: column "item" holds'),
        ("/predict", GOOD | {"rows": [{}, ROWS[0]]}, 400, 'row 2: column "history" is in the context too'),
        ("/predict", GOOD | {"context": CONTEXT | {"taste": "x"}}, 400, 'context: column "taste" holds "x"'),
        ("/predict", {"rows": [{}] * 10_001}, 413, "limit of 10,000 rows"),
        ("/predict", {"rows": [{"tags": [0] * 1_000_000}]}, 413, "limit of 1,000,000 values"),
        ("/predict", b" " * (8 << 20) + b"{}", 413, "limit of 8,388,608 bytes"),
        ("/predict", b'{"rows": [{"a": "\\"", "b": ' + b"[" * 14, 400, "limit of 16 levels"),
        ("/predict", None, 405, "POST"),
        ("/retrieve", GOOD, 404, "start it with --items"),
        ("/", None, 404, "try POST /predict"),
        ("/v2/models/other/infer", inference(), 404, 'the only model is "model"'),
        ("/v2/models/model/versions/2", None, 404, "of version 1"),
        (INFER, inference(data=[1, "x"]), 400, 'row 2 of the input: column "price" holds "x"'),
        (INFER, inference(data=[1]), 400, 'column "price" has 1 items of data'),
        (INFER, inference(data=[1], shape=[1]), 400, '"price" has 1'),
        (INFER, inference(datatype="FP8"), 400, 'column "price" must have one of the datatypes'),
        (INFER, inference(name="item"), 400, 'column "item" is given twice'),
        (
            INFER,
            inference(datatype="FP32", parameters={"binary_data_size": 8}),
            400,
            'column "price" has 0 bytes',
        ),
        (INFER, inference(shape=[10**9, 0]), 413, "limit of 10,000 rows"),
        (INFER, inference(shape=[2, 10**9]), 413, "limit of 1,000,000 values"),
        (INFER, inference() | {"outputs": [{"name": "y"}]}, 400, 'the only one is "score"'),
        (INFER, inference() | {"parameters": {"context": "user"}}, 400, '"user" must be an input of one row'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_what_is_wrong(call, path, body, status, words):
    found, reply = call(path, body)
    assert found == status and words in reply["error"]


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize(
    ("padded", "histories"),
    [
        ([["a1", "007", "", ""], ["", "", "NaN", "a1"]], [["a1", "007"], [None, "a1"]]),
        ([["", ""], ["", ""]], [[], []]),
        ([["a1"], [""]], [["a1"], []]),
        ([["a1", "", ""]], [["a1"]] * 2),
        ([["", ""]], [[]] * 2),
    ],
)
def test_the_padding_of_a_tensor_is_no_part_of_a_sequence(call, predictor, is_binary, padded, histories):
    items = [item.encode() for row in padded for item in row]
    binary = b"".join(len(item).to_bytes(4, "little") + item for item in items) * is_binary
    history = {"name": "History", "datatype": "BYTES", "shape": np.shape(padded)}
    history |= {"parameters": {"binary_data_size": len(binary)}} if is_binary else {"data": padded}
    others = [each for each in inference()["inputs"] if each["name"] != "history"]
    context = {"context": "History"} if len(padded) == 1 else {}
    text = json.dumps({"inputs": [*others, history], "parameters": context}).encode()
    _, reply = call(INFER, text + binary, {open_inference.JSON_LENGTH: str(len(text))})
    expected = predictor.predict([dict.fromkeys(ROWS[0]) | {"history": each} for each in histories])
    assert_allclose(reply["outputs"][0]["data"], expected.ravel(), atol=1e-6)


def test_brackets_and_commas_inside_text_count_towards_no_limit(call):
    assert call("/predict", {"rows": [ROWS[0] | {"item": '\\"' + "[{," * 1_000_001}]})[0] == 200


def test_a_cross_of_long_lists_is_refused_before_it_is_made(call):
    body = {
        "context": CONTEXT | {"user": list(range(300))},
        "rows": [CANDIDATES[0] | {"item": [1] * 300}] * 2000,
    }
    status, reply = call("/predict", body)
    assert status == 400 and "ids" in reply["error"]


def test_a_failing_net_gets_500_and_a_score_that_is_no_number_422(call, predictor, monkeypatch):
    model = predictor._follower.model
    monkeypatch.setattr(model, "_scorer", lambda *_: np.array([[0, 0], [0, 0], [0, np.nan], [0, 0]]))
    assert call("/predict", GOOD) == (
        422,
        {"error": "row 3: the model gives it no finite score; check its numbers"},
    )
    monkeypatch.setattr(model, "_scorer", lambda *_: 1 / 0)
    assert call("/predict", GOOD)[0] == 500
    assert call.metrics()["requests_total predict 500"] == 1


@pytest.mark.parametrize(
    ("module", "limit", "value", "answered"),
    [
        (batching, "MAX_WAITING", 3, 3),
        (bodies, "MAX_HELD_BYTES", 2.5 * len(json.dumps(GOOD)), 2),
        (batching, "MAX_WAIT_SECONDS", 0, 0),
    ],
)
def test_overload_gets_503_and_passes(call, monkeypatch, module, limit, value, answered):
    monkeypatch.setattr(module, limit, value)
    for _ in range(2):
        assert [status for status, _ in call.together([GOOD] * 8)] == [200] * answered + [503] * (
            8 - answered
        )


def test_a_body_that_stalls_or_is_compressed_is_refused(call, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.01)
    assert call("/predict", b"{", stalls=True)[0] == 408
    assert call("/predict", GOOD, {"content-encoding": "gzip"})[0] == 415


def test_all_but_the_probes_need_the_token(predictor):
    call = Caller(predictor, b"s3cret")
    for request in (("/predict", GOOD), (INFER, inference()), ("/metrics", None), ("/v2/models/model", None)):
        for given, status in (
            (b"", 401),
            (b"Bearer s3cre", 401),
            (b"Basic s3cret", 401),
            (b"bearer s3cret", 200),
        ):
            assert call(*request, {"authorization": given.decode()})[0] == status
    assert call("/v2/health/live")[0] == 200


def test_the_models_configuration_lists_its_tensors_as_triton_does(call):
    status, found = call("/v2/models/model/versions/1/config")
    inputs = {each["name"]: (each["data_type"], each["dims"]) for each in found["input"]}
    assert status == 200 and inputs.keys() == ROWS[0].keys()
    assert (inputs["user"], inputs["taste"]) == (("TYPE_STRING", [-1]), ("TYPE_FP32", [-1, 3]))
    assert found["output"] == [{"name": "score", "data_type": "TYPE_FP32", "dims": [-1, 2]}]


def test_the_metrics_show_scores_and_each_features_unknown_ids(call):
    context = CONTEXT | {"history": ["a1", "never seen"], "member": None}
    rows = [*CANDIDATES, {"item": "new", "tags": [3], "price": 1}]
    scores = np.array(call("/predict", {"context": context, "rows": rows})[1]["scores"])
    call("/predict", b"{")
    found = call.metrics()
    counts = {
        name: (found[f"unknown_ids_total {name}"], found[f"ids_total {name}"])
        for name in ROWS[0].keys() - {"price", "taste", "user"}
    }
    assert counts == {"item": (1, 4), "tags": (0, 7), "history": (1, 2), "member": (0, 0)}
    assert found["unknown_share item"] == 0.25
    assert found["score_sum buy"] == pytest.approx(scores[:, 1].sum())
    assert found["score_bucket click 0.5"] == (scores[:, 0] <= 0.5).sum()
    assert found["score_count click"] == 5
    assert found["requests_total predict 200"] == found["requests_total predict 400"] == 1
    assert found["request_seconds_count predict"] == 1 and found["request_seconds_sum predict"] > 0


def test_every_alert_rule_names_metrics_that_are_exported(call):
    call.app._metrics.lagging_callers.count(frozenset(["country"]), "10.0.0.7", "ranker")
    exported = {name.split()[0] for name in call.metrics()}
    for rule in yaml.safe_load((DEPLOY / "serve-alerts.yaml").read_text())["groups"][0]["rules"]:
        named = set(re.findall(r"ps_trainer_serve_(\w+)", rule["expr"]))
        assert named <= exported and (named or rule["alert"] == "ServingDown"), rule["alert"]


def test_the_deployment_gives_flags_that_exist_and_probes_routes_that_need_no_token(predictor):
    _, deployment = yaml.safe_load_all((DEPLOY / "kubernetes/serve.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    name, *arguments = container["args"]
    flags = typer.main.get_command(command_line).commands[name].make_context(name, arguments).params
    assert (flags["host"], flags["port"]) == ("0.0.0.0", container["ports"][0]["containerPort"])
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert Caller(predictor, b"s3cret")(container[probe]["httpGet"]["path"])[0] == 200


def test_a_port_that_another_server_has_is_refused():
    other = socket.create_server(("127.0.0.1", 0), reuse_port=True)
    with other, pytest.raises(UserError, match=r"Address already in use\. Choose a free --port"):
        serve("output", *other.getsockname(), app.ServeOptions(), 1, None)
