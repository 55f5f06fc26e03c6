"""The server's own metrics, put through its alert rules by Prometheus's promtool."""

import subprocess
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import yaml
from prometheus_client import generate_latest

from ps_trainer.metrics.features import no_counts
from ps_trainer.serving.http.metrics import ServerMetrics
from ps_trainer.spec import DataSpec, LabelSpec
from tests.servers import PROMTOOL

RULES = Path(__file__).parents[3] / "deploy/serve-alerts.yaml"
pytestmark = pytest.mark.skipif(not PROMTOOL, reason="there is no promtool; run .ci/install-promtool")

# By label: the scores of a day, and those of the three hours after it.
SHIFTING = {"click": ([0.1], [0.2]), "spend": ([20], [9]), "debt": ([-5], [-10]), "gain": ([-3, 3], [-1, 5])}
STEADY = {"buy": ([0.1], [0.13]), "loss": ([-5], [-6]), "margin": ([-3, 3], [-2.9, 3.1])}


def test_shifted_scores_fire_for_classes_and_for_regressions_of_any_sign(tmp_path):
    labels, metrics, series = SHIFTING | STEADY, ServerMetrics(1), defaultdict(list)
    losses = {name: "logloss" if name in ("click", "buy") else "squared" for name in labels}
    data = DataSpec(tuple(LabelSpec(name, losses=(loss,)) for name, loss in losses.items()))
    metrics.make_room(data)
    for step in range(27 * 4):
        scores = [np.resize(each[step >= 24 * 4], 2) for each in labels.values()]
        metrics.count_batch(np.column_stack(scores), no_counts(data))
        text = generate_latest(metrics).decode()
        for name, value in (line.split() for line in text.splitlines() if "label=" in line):
            series[name].append(value)
    assert 'ps_trainer_serve_score_sum{label="spend"}' in series

    def case(hours, firing):
        alerts = [
            {
                "exp_labels": {"label": name, "severity": "warning"},
                "exp_annotations": {"summary": f"The mean score of {name} is far off the last day's."},
            }
            for name in firing
        ]
        return {"eval_time": f"{hours}h", "alertname": "ServingScoresShifted", "exp_alerts": alerts}

    test = {
        "interval": "15m",
        "input_series": [{"series": name, "values": " ".join(values)} for name, values in series.items()],
        "alert_rule_test": [case(23, []), case(26, SHIFTING)],
    }
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(RULES)], "evaluation_interval": "15m", "tests": [test]})
    )
    subprocess.run([PROMTOOL, "test", "rules", tmp_path / "test.yaml"], check=True)
    subprocess.run([PROMTOOL, "check", "metrics"], input=text, text=True, check=True)
