"""The alert rules of deploy/: put through promtool, and compared with what is really exported."""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from ps_trainer.config import Config
from ps_trainer.monitor.live.prometheus import PrometheusMetrics
from ps_trainer.monitor.state import EVENT_KINDS, JobState
from ps_trainer.serving.http.metrics import ServerMetrics
from ps_trainer.store.donefile import Record
from tests.monitor.jobs import configure, hour, summary
from tests.servers import PROMTOOL

DEPLOY = Path(__file__).parents[2] / "deploy"
FILES = {"ps-trainer": DEPLOY / "alerts.yaml", "ps-trainer-serve": DEPLOY / "serve-alerts.yaml"}
RULES = [
    (job, rule)
    for job, path in FILES.items()
    for group in yaml.safe_load(path.read_text())["groups"]
    for rule in group["rules"]
]
CASES = yaml.safe_load(Path(__file__).with_name("alert_cases.yaml").read_text())


def exported(**passes):
    """The samples of a job that has trained a pass, and of a server of its model, by the scrape job."""
    config = configure("unused")
    config = Config(output="unused", data=config.data, passes={"days": "20240101+", **passes})
    job = PrometheusMetrics(JobState(), Record(), [], config.passes)
    job.add(summary(hour(0)))
    server, dump = ServerMetrics(1), SimpleNamespace(manifest=SimpleNamespace(pass_=hour(0)))
    server.make_room(config.spec.data)
    server.count_load(SimpleNamespace(spec=config.spec, name="20240101/1", dump=dump))
    server.lagging_callers.count(frozenset(["price"]), "::1", "ranker")
    return {
        name: [sample for family in collector.collect() for sample in family.samples]
        for name, collector in zip(FILES, (job, server), strict=True)
    }


def series_of(job, case):
    """The full name, the labels and the values of each series of a case."""
    for key, values in case.items():
        name = key.partition("{")[0]
        if name != "step":
            full_name = name if name == "up" else f"{job.replace('-', '_')}_{name}"
            yield full_name, dict(re.findall(r'(\w+)="([^"]*)"', key)), str(values)


def test_every_rule_has_a_case_that_fires_it_and_one_that_does_not():
    assert sorted(CASES) == sorted(rule["alert"] for _, rule in RULES)
    assert all(each["fires"] and each["quiet"] for each in CASES.values())


def test_the_rules_and_their_cases_use_only_series_that_are_exported():
    samples = exported()
    for job, rule in RULES:
        series = [("up", {}), *((sample.name, sample.labels) for sample in samples[job])]
        named = set(re.findall(r"\b(?:ps_trainer_\w+|up)\b", rule["expr"]))
        assert named and named <= {name for name, _ in series}, rule["alert"]
        for kinds in re.findall(r'kind=~?"([^"]*)"', rule["expr"]):
            assert set(kinds.split("|")) <= set(EVENT_KINDS), rule["alert"]
        for case in (*CASES[rule["alert"]]["fires"], *CASES[rule["alert"]]["quiet"]):
            for name, labels, _ in series_of(job, case):
                assert (name, labels) in series, rule["alert"]


@pytest.mark.parametrize(
    ("minutes", "dump_every", "hours"), [(60, 1, 1), (1440, 1, 24), (60, 24, 24), (120, 3, 6), (60, 99, 24)]
)
def test_a_job_and_its_servers_tell_how_far_apart_its_dumps_are(minutes, dump_every, hours):
    for samples in exported(minutes=minutes, dump_every=dump_every).values():
        assert [each.value for each in samples if "dump_interval" in each.name] == [3600 * hours]


def promtool_test(job, case, fires):
    """Asks whether the alert has fired at any time up to the case's last sample."""
    inputs, step, samples = [], case.get("step", 1), 0
    for name, labels, values in series_of(job, case):
        selector = ", ".join(f'{key}="{value}"' for key, value in {"job": job, **labels}.items())
        inputs.append({"series": f"{name}{{{selector}}}", "values": values})
        samples = sum(int(run.partition("x")[2] or 0) + 1 for run in values.split())
    query = {
        "expr": 'count(max_over_time(ALERTS{alertstate="firing"}[1w]))',
        "eval_time": f"{(samples - 1) * step}m",
        "exp_samples": [{"labels": "{}", "value": 1}] * fires,
    }
    test = {"name": str(case), "interval": f"{step}m", "input_series": inputs, "promql_expr_test": [query]}
    return {"evaluation_interval": f"{step}m", "tests": [test]}


@pytest.mark.skipif(not PROMTOOL, reason="there is no promtool; run .ci/install-promtool")
def test_each_rule_fires_in_its_cases_and_stays_quiet_in_the_others(tmp_path):
    subprocess.run([PROMTOOL, "check", "rules", *FILES.values()], check=True)
    for job, rule in RULES:
        alone = tmp_path / f"{rule['alert']}.rules"
        alone.write_text(yaml.safe_dump({"groups": [{"name": job, "rules": [rule]}]}))
        for kind, cases in CASES[rule["alert"]].items():
            for number, case in enumerate(cases):
                test = promtool_test(job, case, kind == "fires") | {"rule_files": [alone.name]}
                (tmp_path / f"{rule['alert']}-{kind}-{number}.yaml").write_text(yaml.safe_dump(test))
    subprocess.run([PROMTOOL, "test", "rules", *sorted(tmp_path.glob("*.yaml"))], check=True)
