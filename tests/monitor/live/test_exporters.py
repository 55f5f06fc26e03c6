import json
import socket
import subprocess
from http.client import HTTPConnection

import psutil
import pytest
from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families

from ps_trainer.errors import UserError
from ps_trainer.monitor.live.monitor import Monitor
from tests.monitor.jobs import FEATURES, METRICS, NO_METRICS, commit, configure, hour, summary
from tests.servers import PROMTOOL


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def get(port, path, headers=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", path, headers=headers or {})
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def scrape(port):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([each.name, *each.labels.values()]): each.value for each in samples}


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
def monitor(output, port):
    monitor = Monitor(configure(output.url, monitor={"port": port}), output, "job")
    yield monitor
    monitor.close("finished")


def test_no_port_is_opened_unless_one_is_set(output):
    before = listening()
    monitor = Monitor(configure(output.url), output, "job")
    assert listening() == before
    monitor.close("finished")


def test_health_is_served_on_loopback_until_the_job_ends(monitor, port):
    assert [address.ip for address in listening() if address.port == port] == ["127.0.0.1"]
    monitor.waiting("a partition", 0)
    code, body = get(port, "/healthz")
    assert (code, json.loads(body)) == (200, {"state": "waiting"})
    assert get(port, "/other")[0] == 404
    monitor.close("finished")
    assert port not in [address.port for address in listening()]


def test_a_scraper_gets_the_format_that_it_asks_for(monitor, port):
    _, text = get(port, "/metrics", {"Accept": "application/openmetrics-text; version=1.0.0"})
    assert "ps_trainer_passes" in {family.name for family in openmetrics.text_string_to_metric_families(text)}


def test_a_busy_port_is_an_error_that_names_the_key(output):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UserError, match=f"monitor.port: cannot listen on 127.0.0.1 port {port}"):
            Monitor(configure(output.url, monitor={"port": port}), output, "job")


def test_metrics_follow_the_passes(monitor, port):
    assert "ps_trainer_auc" not in scrape(port)
    monitor.finished_pass(summary(hour(0), bad_rows=2))
    monitor.finished_pass(summary(hour(1), auc=0.4, held="AUC fell", published=False))
    monitor.finished_pass(summary(hour(2), **NO_METRICS, published=False))
    monitor.event("restart", "worker 0 died")
    found = scrape(port)
    expected = {
        "passes_total": 3,
        "rows_total": 18_000,
        "bad_rows_total": 2,
        "auc": 0.4,
        "held": 1,
        "keys": 120_000,
        "pass_seconds_total train": 1.5,
        "events_total restart": 1,
        "events_total rollback": 0,
    }
    assert {name: found[f"ps_trainer_{name}"] for name in expected} == expected
    assert found["ps_trainer_dump_lag_seconds"] - found["ps_trainer_lag_seconds"] == pytest.approx(
        7200, abs=60
    )
    monitor.finished_pass(summary(hour(3)))
    assert scrape(port)["ps_trainer_held"] == 0


def test_a_feature_that_has_gone_empty_has_a_metric(monitor, port):
    gone = {"coverage": 0.0, "unknown": None, "drift": 1.0, "empty": True}
    monitor.finished_pass(summary(hour(0), features=FEATURES | {"city": gone}))
    monitor.finished_pass(summary(hour(1), **NO_METRICS, features={}))
    found = scrape(port)
    assert (found["ps_trainer_feature_empty city"], found["ps_trainer_feature_empty user"]) == (1, 0)
    assert found["ps_trainer_feature_unknown user"] == 0.25
    assert "ps_trainer_feature_unknown city" not in found


def test_a_restarted_job_shows_its_lag_before_any_pass(output, port):
    commit(output, [summary(hour(0))], through=hour(0))
    monitor = Monitor(configure(output.url, monitor={"port": port}), output, "job")
    assert scrape(port)["ps_trainer_lag_seconds"] > 86_400
    monitor.close("stopped")


@pytest.mark.skipif(not PROMTOOL, reason="promtool is not on PATH or under .tools/; run .ci/install-promtool")
def test_prometheus_accepts_the_metrics(monitor, port):
    monitor.finished_pass(summary(hour(0)))
    subprocess.run([PROMTOOL, "check", "metrics"], input=get(port, "/metrics")[1], text=True, check=True)


@pytest.mark.parametrize("where", ["output", "remote"])
def test_tensorboard_reads_the_scalars(where, request, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    output = request.getfixturevalue(where)
    monitor = Monitor(configure(output.url, monitor={"tensorboard": True}), output, "job")
    monitor.finished_pass(summary(hour(0), auc=0.5))
    monitor.finished_pass(summary(hour(1), auc=None))
    monitor.finished_pass(summary(hour(2), auc=0.75, holdout={**METRICS, "auc": 0.25}))
    monitor.close("finished")
    for name in output.list("logs/tensorboard"):
        (tmp_path / name).write_bytes(output.read(f"logs/tensorboard/{name}"))
    events = reader.EventAccumulator(str(tmp_path)).Reload()
    assert [(each.step, each.value) for each in events.Scalars("pass/auc")] == [(60, 0.5), (180, 0.75)]
    assert [each.value for each in events.Scalars("holdout/auc")] == [0.25]


def test_a_feature_stays_empty_through_a_restart(output, port):
    features = {"user": FEATURES["user"] | {"empty": True}}
    commit(
        output, [summary(hour(0), features=features), summary(hour(1), **NO_METRICS, features={})], hour(1)
    )
    monitor = Monitor(configure(output.url, monitor={"port": port}), output, "job")
    before = scrape(port)
    monitor.finished_pass(summary(hour(2)))
    after = scrape(port)
    monitor.close("finished")
    assert [each["ps_trainer_feature_empty user"] for each in (before, after)] == [1, 0]
