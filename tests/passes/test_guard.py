"""The guard's decisions, on made-up passes whose metrics have the noise of their size."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from passes.guard.blocks import Block, block_of
from passes.guard.breaks import find_break
from passes.guard.verdict import Evidence, GuardState, Observation, accepted, after_setback, judge
from ps_trainer.clock import Pass
from ps_trainer.config.passes import GuardSettings
from ps_trainer.spec import LabelSpec
from ps_trainer.wire.messages import Probe

CLICK, AMOUNT = LabelSpec("click"), LabelSpec("amount", losses=("squared",))
SOUND = Probe(32, {"click": (0.1, 0.9)})


def metrics(labels, scores, label):
    found = {"rows": len(labels), "actual_rate": labels.mean(), "predicted_rate": scores.mean()}
    found |= {"label_std": labels.std(), "score_std": scores.std(), "auc": None, "logloss": None}
    found |= {"mae": abs(labels - scores).mean(), "rmse": np.sqrt(((labels - scores) ** 2).mean())}
    if not label.is_regression:
        found["logloss"] = -np.log(np.where(labels == 1, scores, 1 - scores)).mean()
        found["auc"] = roc_auc_score(labels, scores) if labels.std() else None
    return found


class Job:
    """Its served model knows each row's true logit. Its trained model does too, unless it is `damaged`."""

    def __init__(self, rows=3000, bias=-2.0, label=CLICK, minutes=60, **settings):
        self.rows, self.bias, self.label, self.settings = rows, bias, label, GuardSettings(**settings)
        self.state, self.draws, self.count = GuardState(), np.random.default_rng(0), 0
        self.minutes, self.served_factor = minutes, 1.0  # the scores are multiplied by that factor

    def run(self, passes=1, edit=None, shift=0.0, damaged=None, rollbacks=0, **evidence):
        """Returns the verdicts. `shift` moves the true logits, and `edit` changes the labels."""
        verdicts = []
        for _ in range(passes):
            logits = self.bias + 1.6 * self.draws.normal(size=self.rows)
            if self.label.is_regression:
                scores, labels = logits, logits + shift + self.draws.normal(size=self.rows)
            else:
                scores = self.served_factor / (1 + np.exp(-logits))
                labels = 1.0 * (self.draws.logistic(size=self.rows) < logits + shift)
            labels = edit(labels) if edit else labels
            served = metrics(labels, scores, self.label)
            trained = metrics(labels, damaged(scores), self.label) if damaged else served
            seen = Observation("the label", self.label, block_of(served, served, trained), has_limits=True)
            pass_ = Pass(self.count * self.minutes, (self.count + 1) * self.minutes, self.minutes)
            found = Evidence(pass_, self.rows, 0, True, [seen], SOUND)._replace(**evidence)
            verdicts.append(judge(self.settings, self.state, found, rollbacks))
            self.state, self.count = verdicts[-1].state, self.count + 1
        return verdicts

    def published(self, *arguments, **options):
        return [each.state.may_publish for each in self.run(*arguments, **options)]


BREAKS = {
    "flipped": lambda labels: 1 - labels,
    "zeros": np.zeros_like,
    "ones": np.ones_like,
    "shuffled": np.random.default_rng(1).permutation,
    "mostly lost": lambda labels: labels * (np.arange(len(labels)) % 10 == 0),
    "a third flipped": lambda labels: abs(labels - (np.arange(len(labels)) % 3 == 0)),
}


@pytest.mark.parametrize("kind", BREAKS)
@pytest.mark.parametrize(("rows", "bias"), [(3000, -2), (3000, 0), (30_000, -6)])
def test_a_break_is_held_from_its_first_pass_for_as_long_as_it_lasts(kind, rows, bias):
    job = Job(rows, bias)
    assert all(job.published(7))
    assert not any(job.published(6, BREAKS[kind]))
    assert job.published(2) == [True, True]


@pytest.mark.parametrize("kind", BREAKS)
def test_small_passes_are_pooled_and_a_lasting_break_stays_held(kind):
    job = Job(rows=20)
    assert all(job.published(150))
    assert not any(job.published(80, BREAKS[kind])[45 if kind in ("shuffled", "a third flipped") else 15 :])
    assert all(job.published(60)[40:])


def test_the_auc_of_a_jobs_first_few_hundred_rows_sets_no_standard():
    def block(rows, rate, auc):
        pairs, positives = rows * rate * (1 - rate), rows * rate
        return Block(rows, positives, 0, positives, positives, 0, 0, pairs, pairs * auc, pairs * auc)

    # The first hours of the Online Retail data, in each of which a few orders make all the rows.
    past = [block(149, 0.42, 0.7), block(114, 0.38, 0.69), block(369, 0.054, 0.96), block(420, 0.081, 0.51)]
    assert not find_break(past, block(268, 0.26, 0.29), regression=False)
    assert find_break([block(1000, 0.26, 0.7)] * 4, block(268, 0.26, 0.29), regression=False)


def test_a_rare_label_is_judged_over_many_passes():
    job = Job(rows=500, bias=-7)  # one or two positives in a pass
    assert all(job.published(120))
    assert not any(job.published(40, np.zeros_like)[25:])


@pytest.mark.parametrize("shift", [-1.2, 1.5, 2.8])
def test_drift_that_leaves_the_ranking_alone_is_published(shift):
    job = Job()
    assert all(job.published(7) + job.published(5, shift=shift) + job.published(5))


def lost_by(share):
    return lambda labels: labels * (np.arange(len(labels)) >= share * len(labels))


@pytest.mark.parametrize("ending", ["mended", "accepted"])
def test_with_short_passes_a_break_that_spreads_over_an_hour_is_held_although_the_model_follows_it(ending):
    job = Job(rows=400, minutes=1)
    assert all(job.published(300))
    published = []
    for minute in range(90):
        kept = max(1 - 0.9 * minute / 60, 0.1)
        job.served_factor = job.served_factor if job.state.hold else kept
        published += job.published(1, lost_by(1 - kept))
    assert all(published[:40]) and not any(published[65:])
    if ending == "accepted":
        job.state = accepted(job.state)
    job.served_factor = 0.1 if ending == "accepted" else job.served_factor
    assert all(job.published(30, lost_by(0.9) if ending == "accepted" else None))


def test_with_short_passes_a_daily_cycle_is_no_break():
    job = Job(rows=200, minutes=3)
    assert all(job.published(shift=np.sin(2 * np.pi * number / 480))[0] for number in range(600))


def test_a_trained_model_that_has_learned_flipped_labels_does_not_end_the_hold():
    job = Job(bias=0)
    job.run(7)
    assert not any(
        job.published(1, BREAKS["flipped"]) + job.published(9, BREAKS["flipped"], damaged=lambda p: 1 - p)
    )


def test_a_hold_lasts_until_the_trained_model_is_as_good_as_the_served_one():
    job = Job()
    job.run(7)
    job.run(1, np.ones_like)
    assert not any(job.published(3, damaged=np.sqrt))
    assert job.state.hold.recovering
    assert job.published() == [True]


def test_an_accepted_change_is_the_new_normal():
    job = Job()
    job.run(7)
    assert not any(job.published(2, shift=-3))
    job.state = accepted(job.state)
    assert all(job.published(5, shift=-3))
    assert not any(job.published(1, np.ones_like))


def test_a_model_that_a_new_config_has_set_back_is_held_until_it_has_caught_up():
    job = Job()
    job.run(3)
    job.state = after_setback(job.state, "why", 3)
    assert job.published(2, damaged=np.flip) + job.published() == [False, False, True]


def test_a_first_pass_of_one_class_does_not_make_the_real_data_a_break():
    job = Job()
    assert all(job.published(1, np.zeros_like) + job.published(5))


@pytest.mark.parametrize(
    "edit",
    [np.zeros_like, np.negative, lambda labels: 100 * labels, lambda labels: labels + 50, BREAKS["shuffled"]],
)
def test_a_regression_is_judged_too(edit):
    job = Job(label=AMOUNT)
    assert all(job.published(7) + job.published(2, shift=1))
    assert not any(job.published(3, edit))
    assert job.published() == [True]


def test_heavy_tails_are_no_break():
    job = Job(rows=300, label=AMOUNT)
    assert all(job.published(200, lambda labels: np.exp(labels / 1.5)))


@pytest.mark.parametrize("bias", [-50, 0, 50])
def test_rate_band_spares_a_perfect_regression_whatever_its_mean(bias):
    job = Job(bias=bias, label=AMOUNT, rate_band=(0.9, 1.1))
    assert all(job.published(10))
    assert "guard.rate_band" in job.run(shift=-7 if bias else 1)[0].reason


@pytest.mark.parametrize(
    ("limits", "change"),
    [
        ({"min_auc": 0.8}, {"edit": lambda labels: np.append(labels[:2400], labels[:600])}),
        ({"max_auc_drop": 0.03}, {"edit": lambda labels: np.append(labels[:2400], labels[:600])}),
        ({"rate_band": (0.7, 1.4)}, {"shift": 1}),
        ({"rate_band": (0.7, 1.4)}, {"shift": -1}),
    ],
)
def test_a_limit_catches_what_the_defaults_let_pass(limits, change):
    plain, limited = Job(), Job(**limits)
    assert all(plain.published(5) + limited.published(5) + plain.published(**change))
    assert f"guard.{next(iter(limits))}" in limited.run(**change)[0].reason


def test_a_limit_spares_a_new_model_and_pools_passes_below_min_rows():
    assert Job(rows=400, min_auc=0.95, warmup_passes=2).published(7) == [True] * 5 + [False] * 2


@pytest.mark.parametrize(
    ("minutes", "warmup_passes", "spared"), [(1440, None, 3), (60, None, 3), (15, None, 12), (15, 3, 3)]
)
def test_by_default_the_warm_up_lasts_three_passes_and_three_hours(minutes, warmup_passes, spared):
    job = Job(minutes=minutes, min_auc=0.95, warmup_passes=warmup_passes)
    assert job.published(spared + 1) == [True] * spared + [False]


@pytest.mark.parametrize(
    ("action", "rollbacks", "expected", "publishes"),
    [
        ("rollback", 2, "rollback", False),
        ("rollback", 3, "hold", False),
        ("stop", 0, "stop", False),
        ("warn", 0, "warn", True),
    ],
)
def test_what_follows_a_break(action, rollbacks, expected, publishes):
    job = Job(action=action)
    job.run(3)
    (verdict,) = job.run(1, np.ones_like, rollbacks=rollbacks)
    assert (verdict.action, verdict.state.may_publish) == (expected, publishes)


@pytest.mark.parametrize(
    ("action", "rollbacks", "expected"), [("hold", 0, "rollback"), ("hold", 3, "stop"), ("stop", 0, "stop")]
)
def test_weights_that_are_not_finite_are_never_kept(action, rollbacks, expected):
    assert Job(action=action).run(rollbacks=rollbacks, finite_weights=False)[0].action == expected


def test_a_pass_that_is_mostly_not_finite_is_unhealthy():
    assert "not finite" in Job().run(non_finite_rows=4000)[0].reason
    assert Job().run(non_finite_rows=2000)[0].reason is None


@pytest.mark.parametrize("action", ["hold", "warn"])
@pytest.mark.parametrize("scores", [(0.3, 0.3), None])
def test_broken_scores_of_any_label_are_held_until_a_probe_finds_them_sound(action, scores):
    job = Job(action=action)
    (verdict,) = job.run(probe=Probe(32, {"click": (0.1, 0.9), "buy": scores}))
    assert '"buy"' in verdict.reason and not verdict.state.hold.acceptable
    assert job.published(probe=None) + job.published() == [False, True]
