"""Labels that are unknown or have losses of their own, and the losses that compare rows."""

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from ps_trainer.data.rows import NO_VALUE, Breakdown, Rows
from ps_trainer.errors import UserError
from ps_trainer.metrics.recall import count_hits, summarize_recall
from ps_trainer.models.build import build_model
from ps_trainer.models.objectives.base import LossInputs
from ps_trainer.models.scores import to_scores
from tests.models.in_process import (
    CHAIN,
    configure,
    learn,
    network_of,
    random_inputs,
    rows_of,
    write_model_file,
)

ROWS = 40


def gradient_of(config, rows, root, scores=None, shows=None):
    inputs = LossInputs(rows, root, scores, np.nan_to_num(rows.labels), shows)
    return network_of(config).objective.gradient(inputs)


def found_and_expected(config, rows, formula):
    logits = np.random.default_rng(1).normal(size=rows.labels.shape).astype(np.float32)
    found = gradient_of(config, rows, logits, to_scores(logits, config.spec.data.regressions))
    leaf = torch.tensor(logits, requires_grad=True)
    return found, torch.autograd.grad(formula(leaf), leaf)[0].numpy()


def some_rows(labels=1):
    random = np.random.default_rng(0)
    weights = random.integers(0, 4, ROWS).astype(np.float32)
    return rows_of(random.random((ROWS, labels)) < 0.4, np.empty((ROWS, 0)), weights)


def test_each_label_has_its_own_loss_and_weight_and_none_where_it_is_unknown():
    watched = {"name": "watched", "optional": True, "loss": "squared", "weight": 0.1}
    config, rows = configure("mmoe", label=["click", watched]), some_rows(2)
    rows.labels[:, 1] = np.where(np.arange(ROWS) % 3, np.arange(ROWS), np.nan)
    labels, weights, known = torch.tensor(rows.labels), torch.tensor(rows.weights), np.arange(ROWS) % 3 > 0

    def formula(logits):
        clicks = binary_cross_entropy_with_logits(logits[:, 0], labels[:, 0], weights, reduction="sum")
        return clicks + 0.1 * (weights[known] * (logits[known, 1] - labels[known, 1]) ** 2).sum()

    np.testing.assert_allclose(*found_and_expected(config, rows, formula), atol=1e-5)


def test_fake_negative_weighs_log_loss_by_the_scores_with_no_gradient_through_them():
    rows = some_rows()
    labels, weights = torch.tensor(rows.labels), torch.tensor(rows.weights)[:, None]

    def formula(logits):
        p = logits.detach().sigmoid()
        factors = torch.where(labels == 1, 1 + p, (1 - p) * (1 + p))
        return binary_cross_entropy_with_logits(logits, labels, weights * factors, reduction="sum")

    config = configure(train={"loss": "fake_negative"})
    np.testing.assert_allclose(*found_and_expected(config, rows, formula), atol=1e-5)


def pairwise(logits, labels, weights):
    pairs = (weights * labels)[:, None] * (weights * (1 - labels))
    return 2 * (pairs * softplus(logits - logits[:, None])).sum() / weights.sum()


def softmax(logits, labels, weights):
    return -(weights * labels * (logits - (weights * logits.exp()).sum().log())).sum()


@pytest.mark.parametrize("loss", [pairwise, softmax])
def test_a_ranking_loss_compares_the_known_rows_of_each_run_of_a_group(loss):
    rows, groups = some_rows(), np.repeat(np.array([5, 6, NO_VALUE, 5, 7], np.uint64), [9, 12, 4, 14, 1])
    rows.breakdown, rows.labels[3] = Breakdown(groups, np.empty((ROWS, 0), np.uint64), {}), np.nan
    labels, weights = torch.tensor(rows.labels[:, 0]).nan_to_num(), torch.tensor(rows.weights)
    weights[3] = 0

    def formula(logits):
        runs = slice(0, 9), slice(9, 21), slice(25, 39)
        return sum(loss(logits[run, 0], labels[run], weights[run]) for run in runs)

    config = configure(train={"loss": loss.__name__}, group="request")
    np.testing.assert_allclose(*found_and_expected(config, rows, formula), atol=1e-5)


def test_esmm_has_the_loss_of_the_click_and_of_both_over_all_rows():
    config = configure("esmm", label=CHAIN)
    logits, rows = torch.randn(ROWS, 2, generator=torch.Generator().manual_seed(0)), some_rows(2)
    rows.labels[rows.labels[:, 0] == 0, 1], rows.weights = np.nan, None
    labels = torch.tensor(rows.labels).nan_to_num()
    losses = build_model(config.spec).loss(logits, labels).numpy()
    found = losses * gradient_of(config, rows, losses)
    expected = torch.nn.functional.binary_cross_entropy(logits.sigmoid().cumprod(1), labels, reduction="none")
    np.testing.assert_allclose(found.sum(1), expected.sum(1), rtol=1e-5)


def test_a_models_own_loss_must_keep_the_labels_apart_if_some_are_unknown(tmp_path):
    code = """
    class Net(nn.Linear):
        def __init__(self, schema):
            super().__init__(schema.width, 2)

        def forward(self, batch):
            return super().forward(batch.embeddings)

        def loss(self, logits, labels):
            return (logits - labels).square().sum(1)
    """
    config = configure(write_model_file(tmp_path, code), label=CHAIN)
    with pytest.raises(UserError, match="a loss for each row and label"):
        learn(network_of(config), random_inputs(config, 5))
    with pytest.raises(UserError, match="has a method loss, which would replace fake_negative"):
        build_model(configure(config.model.name, train={"loss": "fake_negative"}).spec)


def interactions(users, items, labels):
    ids = np.column_stack([users, items]).astype(np.uint64).ravel()
    return Rows(
        np.array(labels, "f4")[:, None], np.empty((len(users), 0), "f4"), ids, np.arange(len(ids) + 1)
    )


def test_the_negatives_are_the_other_items_corrected_for_their_frequency():
    rows, shows = (
        interactions([1, 1, 2, 3, 1], [7, 8, 7, 9, 6], [1, 1, 1, 0, 0]),
        np.array([5, 0, 5, 90, 2], "f4"),
    )
    vectors = torch.randn(5, 6, generator=torch.Generator().manual_seed(0), requires_grad=True)
    logits = vectors[:, :3] @ vectors[:, 3:].T - torch.tensor([7.0, 1, 7, 91, 3]).log()
    loss = -logits.log_softmax(1).diagonal()[:3].sum()
    config = configure("two_tower", {"towers": {"query": ["age", "user"], "item": ["item"]}})
    found = gradient_of(config, rows, vectors.detach().numpy(), shows=shows)
    np.testing.assert_allclose(found, torch.autograd.grad(loss, vectors)[0], atol=1e-5)


def test_recall_ranks_each_distinct_item_once_and_gives_ties_no_credit():
    items = np.array([*range(60), 0, 0])
    rows = interactions(np.arange(62), items, [1] * 61 + [0])
    vectors = np.column_stack([np.ones(62), -items]).astype("f4")  # every query ranks item 0 first
    expected = {"recall_at_1": 2 / 61, "recall_at_10": 11 / 61, "recall_at_50": 51 / 61}
    assert summarize_recall(count_hits(vectors, rows, 1)) == pytest.approx(expected)
    assert summarize_recall(count_hits(vectors * 0, rows, 1))["recall_at_10"] == 0
