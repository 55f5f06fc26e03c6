"""Settings of the labels, and of the losses that they are learned by."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat

from ps_trainer.config.section import Section

LABEL_REQUIRED = "data.label: is required, unless the model is one for retrieval; name the column to predict"


class LossTerm(Section):
    name: Literal["logloss", "focal", "squared", "fake_negative", "pairwise", "softmax"] = "logloss"
    """With `squared`, labels are any numbers and the model's output is the score itself."""
    weight: PositiveFloat = 1.0
    """This term's factor in a list of losses."""
    positive_weight: PositiveFloat = 1.0
    """Log loss and focal loss: how much more a positive row counts."""
    smoothing: float = Field(0.0, ge=0, lt=1)
    """Log loss: moves each label this share of the way to one half."""
    gamma: NonNegativeFloat = 2.0
    """Focal loss: how strongly easy rows are discounted."""


def is_ranking(terms: tuple[LossTerm, ...]) -> bool:
    return any(term.name in ("pairwise", "softmax") for term in terms)


def _of_one_kind(terms: tuple[LossTerm, ...]) -> tuple[LossTerm, ...]:
    if len({term.name == "squared" for term in terms}) > 1:
        raise ValueError("squared takes the output as a number and the others as a logit; keep one kind")
    return terms


Loss = Annotated[tuple[LossTerm, ...], Field(min_length=1), AfterValidator(_of_one_kind)]


class Label(Section):
    name: str
    """Its column. A range such as `y1..y3` stands for one label each."""
    optional: bool = False
    """An empty cell is an unknown label. Such a row adds nothing to this label's loss and metrics."""
    given: str | None = None
    """An earlier label. This one is learned and judged only in the rows where that one is 1."""
    loss: Annotated[tuple[LossTerm, ...], AfterValidator(_of_one_kind)] = ()
    """Takes the place of `train.loss` for this label."""
    weight: PositiveFloat = 1.0
    """The factor on this label's loss."""
