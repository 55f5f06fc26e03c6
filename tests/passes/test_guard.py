import pytest
from msgspec import structs

from passes.guard import Evidence, GuardState, judge
from ps_trainer.config.passes import GuardSettings
from ps_trainer.wire.messages import Probe

SEASONED = GuardState((0.8, 0.7, 0.81), judged=3, trained=True)


def evidence(rows=5000, auc=0.8, predicted=0.1, **others):
    before = {"rows": rows, "auc": auc, "actual_rate": 0.1, "predicted_rate": predicted}
    return Evidence(rows, 0, True, before, None)._replace(**others)


@pytest.mark.parametrize(
    ("limits", "bad", "fine"),
    [
        ({"min_auc": 0.6}, evidence(auc=0.59), evidence(auc=0.61)),
        ({"max_auc_drop": 0.05}, evidence(auc=0.74), evidence(auc=0.76)),
        ({"rate_band": (0.5, 2)}, evidence(predicted=0.21), evidence(predicted=0.19)),
        ({"rate_band": (0.5, 2)}, evidence(predicted=0.04), evidence(predicted=0.06)),
    ],
)
def test_a_limit_is_judged_on_enough_rows_and_not_on_a_new_model(limits, bad, fine):
    settings = GuardSettings(**limits)
    verdict = judge(settings, SEASONED, bad, 0)
    assert verdict.action == "rollback"
    assert f"guard.{next(iter(limits))}" in verdict.reason
    assert judge(settings, SEASONED, fine, 0).cleared
    assert judge(settings, GuardState(), bad, 0).action == "go on"
    few = judge(settings, SEASONED, bad._replace(before=bad.before | {"rows": 999}), 0)
    assert (few.action, few.cleared, few.state) == ("go on", False, SEASONED)


def test_a_pass_of_one_class_has_no_auc_to_judge():
    verdict = judge(GuardSettings(min_auc=0.6, max_auc_drop=0.01), SEASONED, evidence(auc=None), 0)
    assert (verdict.action, verdict.state.recent_aucs) == ("go on", SEASONED.recent_aucs)


@pytest.mark.parametrize(
    ("action", "rollbacks", "expected"),
    [("hold", 0, "rollback"), ("rollback", 2, "rollback"), ("rollback", 3, "stop"), ("stop", 0, "stop")],
)
def test_non_finite_weights_are_never_trained_on(action, rollbacks, expected):
    verdict = judge(GuardSettings(action=action), SEASONED, evidence(finite_weights=False), rollbacks)
    assert verdict.action == expected


def test_a_pass_that_drops_most_of_its_rows_is_unhealthy():
    assert judge(GuardSettings(), SEASONED, evidence(non_finite_rows=4000), 0).action == "go on"
    assert "6,000 of 11,000" in judge(GuardSettings(), SEASONED, evidence(non_finite_rows=6000), 0).reason


def test_a_hold_ends_only_once_the_scores_were_seen_to_vary():
    held = structs.replace(SEASONED, held="the scores have collapsed")
    assert judge(GuardSettings(), held, evidence(), 0).state.held
    assert not judge(GuardSettings(), held, evidence(after=Probe(32, (0.1, 0.2))), 0).state.held
