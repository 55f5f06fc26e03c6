"""What a model is given: a schema when it is built, and a batch at each call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ps_trainer.errors import UserError
from ps_trainer.spec import ModelSpec


@dataclass(frozen=True)
class Schema:
    """The sizes of a job's inputs. Features are in the config's order."""

    dense_size: int
    sparse_dims: dict[str, int]
    sequences: dict[str, int]  # the length of each feature that is not pooled
    labels: tuple[str, ...]
    tables: dict[str, str]  # each feature's table; features of one table share their ids
    stats_size: int  # the columns of `Batch.stats`: equally many for each sparse feature
    dense_sizes: dict[str, int]  # by feature
    phases: tuple[str, ...]
    frozen: tuple[str, ...] = ()  # the sparse features whose vectors are pretrained, and are not trained
    # The names of the inputs that a key's stats give. They are no part of the model's fingerprint.
    stats_inputs: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, spec: ModelSpec) -> "Schema":
        data = spec.data
        return cls(
            dense_size=sum(feature.size for feature in data.dense),
            sparse_dims={feature.name: spec.tables[feature.table_name].dim for feature in data.sparse},
            sequences={feature.name: feature.sequence for feature in data.sparse if feature.sequence},
            labels=data.label_names,
            tables={feature.name: feature.table_name for feature in data.sparse},
            stats_size=len(spec.stats_keys) * len(spec.stats_inputs),
            dense_sizes={feature.name: feature.size for feature in data.dense},
            phases=spec.phases,
            frozen=tuple(each.name for each in data.sparse if spec.tables[each.table_name].frozen),
            stats_inputs=tuple(spec.stats_inputs),
        )

    @property
    def scoring_phase(self) -> str:
        """The value of `Batch.phase` outside of training: the first phase, or "" if there are none."""
        return next(iter(self.phases), "")

    @cached_property
    def widths(self) -> list[int]:
        """The columns that each feature takes of `Batch.embeddings`."""
        return [dim * self.sequences.get(name, 1) for name, dim in self.sparse_dims.items()]

    @cached_property
    def width(self) -> int:
        return sum(self.widths)

    @cached_property
    def pooled_width(self) -> int:
        return sum(self.sparse_dims.values())


class Batch:
    """A model's input. The views by feature are computed on first use."""

    def __init__(
        self, schema: Schema, dense: Tensor, embeddings: Tensor, lengths: Tensor, stats: Tensor, phase: str
    ) -> None:
        self.schema = schema
        self.dense = dense  # [rows, dense_size]
        self.embeddings = embeddings  # [rows, width]: all features side by side
        self.lengths = lengths  # [rows, sequences]: how many ids each sequence holds
        self.stats = stats  # [rows, stats_size]: recent shows and label rates of the ids; zeros for new ids
        self.phase = phase

    @classmethod
    def blank(cls, schema: Schema, rows: int) -> "Batch":
        """Zero values and unseen ids, for tracing or trying a model."""
        lengths = torch.ones(rows, len(schema.sequences), dtype=torch.int32)
        sizes = schema.dense_size, schema.width, schema.stats_size
        dense, embeddings, stats = (torch.zeros(rows, size) for size in sizes)
        return cls(schema, dense, embeddings, lengths, stats, schema.scoring_phase)

    @cached_property
    def sparse(self) -> dict[str, Tensor]:
        """By feature: [rows, dim], or for a sequence [rows, length, dim], oldest id first and zeros last."""
        schema = self.schema
        if not schema.sparse_dims:
            return {}
        # One split is faster than a slice for each feature, whose backward pass fills a full-size gradient.
        parts = dict(zip(schema.sparse_dims, self.embeddings.split(schema.widths, dim=1), strict=True))
        for name, length in schema.sequences.items():
            parts[name] = parts[name].unflatten(1, (length, -1))
        return parts

    @cached_property
    def mask(self) -> dict[str, Tensor]:
        """By sequence: [rows, length], true where there is an id."""
        return {
            name: torch.arange(length, device=self.lengths.device) < self.lengths[:, column, None]
            for column, (name, length) in enumerate(self.schema.sequences.items())
        }

    @cached_property
    def pooled(self) -> Tensor:
        """[rows, pooled_width]: all features side by side, each sequence as the mean of its ids."""
        if not self.schema.sequences:
            return self.embeddings
        parts = dict(self.sparse)
        for column, name in enumerate(self.schema.sequences):
            parts[name] = parts[name].sum(1) / self.lengths[:, column, None].clamp(min=1)
        return torch.cat(list(parts.values()), dim=1)

    @cached_property
    def fields(self) -> Tensor:
        """[rows, features, greatest dim]: `pooled` by feature, with zeros after the shorter ones."""
        dims = list(self.schema.sparse_dims.values())
        longest = max(dims, default=1)
        if all(dim == longest for dim in dims):
            return self.pooled.unflatten(1, (len(dims), longest))
        parts = self.pooled.split(dims, dim=1)
        return torch.stack([pad(part, (0, longest - part.shape[1])) for part in parts], dim=1)


class Towers(nn.Module, ABC):
    """The base of a retrieval model. `towers` names the features of the query, and then those of the item.

    A job puts `model.args.towers` into that order before it builds the model.
    """

    def __init__(self, schema: Schema, towers: Mapping[str, Sequence[str]]) -> None:
        super().__init__()
        is_pair = isinstance(towers, Mapping) and len(towers) == 2
        if not is_pair or not all(own and isinstance(own, list | tuple) for own in towers.values()):
            raise UserError(
                "model.args.towers: give two lists of features, such as "
                "{query: [user, history], item: [item, price]}"
            )
        self.towers = {str(name): list(map(str, own)) for name, own in towers.items()}
        known = [*schema.sparse_dims, *schema.dense_sizes]
        for name, own in self.towers.items():
            if unknown := [feature for feature in own if feature not in known]:
                raise UserError(
                    f'model.args.towers.{name}: "{unknown[0]}" is no feature; choose from {", ".join(known)}'
                )

    @abstractmethod
    def embed(self, batch: Batch, tower: str) -> Tensor:
        """One tower's vectors, [rows, any], from its own features alone."""

    def forward(self, batch: Batch) -> Tensor:
        queries, items = (self.embed(batch, tower) for tower in self.towers)
        return (queries * items).sum(1, keepdim=True)
