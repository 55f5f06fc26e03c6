"""The entire space multi-task model: the second label, given the first, is learned from all rows."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from ps_trainer.errors import UserError
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import Standardize, StatsTerms, Tower
from ps_trainer.spec import LabelSpec


class ESMM(nn.Module):
    """Scores P(click) and P(purchase | click), with a net for each over the same embeddings."""

    replayable = True

    def __init__(self, schema: Schema, hidden: Sequence[int] = (64,), dropout: float = 0.0) -> None:
        super().__init__()
        self.standardize = Standardize(schema.dense_size)
        self.nets = nn.ModuleList(
            Tower(schema.dense_size, schema.pooled_width, hidden, dropout) for _ in range(2)
        )
        self.heads = nn.ModuleList(nn.Linear(hidden[-1], 1) for _ in range(2))
        self.stats = StatsTerms(schema, hidden[0])

    def forward(self, batch: Batch) -> Tensor:
        (recent, shift), dense = self.stats(batch), self.standardize(batch.dense)
        logits = [
            head(net(dense, batch.pooled, shift)) for net, head in zip(self.nets, self.heads, strict=True)
        ]
        return torch.cat(logits, dim=1) + recent

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The log loss of the click, plus that of click and purchase together."""
        (first, second), (clicked, bought) = logits.unbind(1), labels.unbind(1)
        both = logsigmoid(first) + logsigmoid(second)
        not_both = torch.logaddexp(logsigmoid(-first), logsigmoid(first) + logsigmoid(-second))
        of_click = binary_cross_entropy_with_logits(first, clicked, reduction="none")
        of_both = -bought * both - (1 - bought) * not_both
        # The trainer drops the second column in rows without a click, so there `of_both` goes in the first.
        return torch.stack([of_click + (1 - clicked) * of_both, of_both], dim=1)


def check_funnel(labels: tuple[LabelSpec, ...]) -> None:
    """`ESMM.loss` needs two labels with default settings, of which the second is `given` the first."""
    is_funnel = len(labels) == 2 and labels[1].given == labels[0].name
    if not is_funnel or any(
        {*each.losses} != {"logloss"} or each.optional or each.weight != 1 for each in labels
    ):
        raise UserError(
            "model.name: esmm has a loss of its own, for data.label: "
            "[click, {name: purchase, given: click}] with no other settings. For those, use mmoe or ple"
        )
