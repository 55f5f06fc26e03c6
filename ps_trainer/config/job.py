"""The settings of a whole job, and how stages change them from one pass to another."""

from bisect import bisect_left
from functools import cached_property
from typing import Any, Self, TypeVar

from pydantic import Field, NonNegativeInt, model_validator

from ps_trainer.clock import Pass
from ps_trainer.config import conflicts
from ps_trainer.config.cluster import ClusterSettings
from ps_trainer.config.data import DataSettings
from ps_trainer.config.days import parse_pass
from ps_trainer.config.embedding import EmbeddingSettings, TableSettings
from ps_trainer.config.monitor import MonitorSettings
from ps_trainer.config.passes import (
    DumpSettings,
    GuardSettings,
    HoldoutSettings,
    PassSettings,
    RetentionSettings,
)
from ps_trainer.config.section import Section
from ps_trainer.config.tables import merge_tables
from ps_trainer.config.training import ModelSettings, Stage, TrainSettings
from ps_trainer.storage import redact

_S = TypeVar("_S", bound=Section)


class Config(Section):
    """A whole job. It takes the same keys and shorthands as the YAML file."""

    output: str = Field(min_length=1)
    """Where checkpoints, dumps, logs and the donefile go: a path or any fsspec URL."""
    storage_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """What fsspec needs to open `output` and `warm_start`, such as credentials."""
    warm_start: str | None = None
    """Another run's output, or one of its checkpoints, for a new job to start from."""
    seed: NonNegativeInt = 0
    """Decides initial weights, dropout, shuffling and sampling."""
    passes: PassSettings
    data: DataSettings
    model: ModelSettings = ModelSettings()
    embedding: EmbeddingSettings = EmbeddingSettings()
    train: TrainSettings = TrainSettings()
    stages: tuple[Stage, ...] = ()
    dump: DumpSettings = DumpSettings()
    retention: RetentionSettings = RetentionSettings()
    guard: GuardSettings = GuardSettings()
    holdout: HoldoutSettings = HoldoutSettings()
    cluster: ClusterSettings = ClusterSettings()
    monitor: MonitorSettings = MonitorSettings()

    @cached_property
    def tables(self) -> dict[str, TableSettings]:
        """The settings of each table by its name, in the order in which features first use them."""
        return merge_tables(self.embedding, self.data.sparse)

    def at(self, pass_: Pass) -> "Config":
        """Returns the settings of a pass, with stages applied. All passes of a stage get the same object."""
        starts, configs = self._staged
        begun = bisect_left(starts, pass_.end)
        return configs[begun - 1] if begun else self

    def public(self) -> dict[str, Any]:
        """Returns the settings as JSON values without credentials, so that they can be stored and shown."""
        return _without_secrets(self.model_dump(mode="json"))

    @cached_property
    def _staged(self) -> tuple[list[int], list["Config"]]:
        starts = [parse_pass(stage.start, self.passes.minutes) for stage in self.stages]
        configs = [self]
        for stage in self.stages:
            configs.append(configs[-1]._entering(stage))
        return starts, configs[1:]

    def _entering(self, stage: Stage) -> "Config":
        data = _changed(self.data, path=stage.path, negative_rate=stage.negative_rate)
        optimizer = _changed(self.train.optimizer, lr=stage.dense_lr)
        train = _changed(self.train, optimizer=optimizer, freeze=stage.freeze)
        embedding = self.embedding
        if (lr := stage.embedding_lr) is not None:
            embedding = _changed(embedding, optimizer=_changed(embedding.optimizer, lr=lr))
            sparse = []
            for feature in data.sparse:
                own = _changed(self.tables[feature.table_name].optimizer, lr=lr).model_dump()
                sparse.append(_changed(feature, embedding=feature.embedding | {"optimizer": own}))
            data = _changed(data, sparse=tuple(sparse))
        return _changed(self, data=data, train=train, embedding=embedding)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        found = [
            *conflicts.of_time(self.passes, self.data),
            *conflicts.of_stages(self.stages, self.passes),
            *conflicts.of_strategy(self.train, self.tables),
        ]
        if self.train.regression:
            found += conflicts.of_regression(self.data, self.stages, self.guard, self.holdout)
        if found:
            raise ValueError("\n".join(found))
        return self


def _changed(section: _S, **values: Any) -> _S:
    return section.model_copy(update={key: value for key, value in values.items() if value is not None})


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items() if key != "storage_options"}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return redact(value) if isinstance(value, str) else value
