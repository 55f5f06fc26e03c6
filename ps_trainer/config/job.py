"""The settings of a whole job, and how stages change them from one pass to another."""

from bisect import bisect_left
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

from pydantic import Field, NonNegativeInt, ValidationError, model_validator

from ps_trainer.clock import Pass
from ps_trainer.config import conflicts
from ps_trainer.config.cluster import ClusterSettings, MonitorSettings
from ps_trainer.config.data import DataSettings, SparseFeature
from ps_trainer.config.days import parse_pass
from ps_trainer.config.embedding import HALF_LIVES, EmbeddingSettings, TableSettings
from ps_trainer.config.labels import LossTerm, is_ranking
from ps_trainer.config.passes import (
    DumpSettings,
    GuardSettings,
    HoldoutSettings,
    PassSettings,
    RetentionSettings,
)
from ps_trainer.config.problems import describe
from ps_trainer.config.section import Section
from ps_trainer.config.training import ModelSettings, Phase, Stage, TrainSettings
from ps_trainer.storage import redact

_S = TypeVar("_S", bound=Section)


class Choices(NamedTuple):
    """The settings that an output keeps as it was started with them, unless a config names others."""

    half_lives: tuple[float, ...]
    scale_labels: bool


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
    def choices(self) -> Choices:
        """What is left open has the value for a new output."""
        stats, scale = self.embedding.stats, self.train.scale_labels
        scale = ":" not in self.model.name if scale is None else scale
        return Choices(HALF_LIVES if stats is None else stats, scale and any(self.regressions))

    @cached_property
    def losses(self) -> tuple[tuple[LossTerm, ...], ...]:
        """The terms of each label's loss."""
        return tuple(label.loss or self.train.loss for label in self.data.labels)

    @cached_property
    def regressions(self) -> tuple[bool, ...]:
        """By label, whether it is any number and not one of two classes."""
        return self.data.regressions(self.train.regression)

    @cached_property
    def ranks_within_groups(self) -> bool:
        return any(map(is_ranking, self.losses))

    def choosing(self, choices: Choices) -> "Config":
        """Returns the settings with these values for what was left open."""
        embedding, train = self.embedding, self.train
        if embedding.stats is None:
            embedding = _changed(embedding, stats=choices.half_lives)
        if train.scale_labels is None:
            train = _changed(train, scale_labels=choices.scale_labels)
        return _changed(self, embedding=embedding, train=train)

    @cached_property
    def tables(self) -> dict[str, TableSettings]:
        """The settings of each table by its name, in the order in which features first use them."""
        stats = bool(self.choices.half_lives)
        return {
            name: _changed(each, optimizer=each.optimizer.with_defaults(stats))
            for name, each in self.tables_as_given.items()
        }

    @cached_property
    def tables_as_given(self) -> dict[str, TableSettings]:
        """Like `tables`, but a learning rate that the config leaves open is None."""
        common = self.embedding.model_dump(include=set(TableSettings.model_fields))
        chosen: dict[str, dict[str, Any]] = {}  # by table, the keys that its features set
        chosen_by: dict[tuple[str, str], str] = {}
        for feature in self.data.sparse:
            table = chosen.setdefault(feature.table_name, {})
            for key, value in _own_settings(common, feature).items() if feature.embedding else ():
                first = chosen_by.setdefault((feature.table_name, key), feature.name)
                if table.setdefault(key, value) != value:
                    raise ValueError(
                        f'data.sparse: "{first}" and "{feature.name}" share the table '
                        f'"{feature.table_name}" but differ in {key}; set it on one of them only'
                    )
        plain = TableSettings(**common)
        return {name: TableSettings(**common | own) if own else plain for name, own in chosen.items()}

    def at(self, pass_: Pass) -> "Config":
        """Returns the settings of a pass, with stages applied. All passes of a stage get the same object."""
        starts, configs = self._staged
        begun = bisect_left(starts, pass_.end)
        return configs[begun - 1] if begun else self

    @cached_property
    def phases(self) -> dict[str, "Config"]:
        """The settings of each phase, by its name. A job without phases has one, whose name is empty."""
        return {phase.name: self._entering(phase) for phase in self.train.phases} or {"": self}

    @cached_property
    def awaited(self) -> DataSettings:
        """`data`, with the paths of all phases."""
        paths = (path for phase in self.phases.values() for path in phase.data.path)
        return _changed(self.data, path=tuple(dict.fromkeys(paths))) if self.train.phases else self.data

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

    def _entering(self, stage: Stage | Phase) -> "Config":
        data = _changed(self.data, path=stage.path, negative_rate=getattr(stage, "negative_rate", None))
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
        train, data, stages = self.train, self.data, self.stages
        found = [
            *conflicts.of_time(self.passes, data, stages),
            *conflicts.of_training(train, self.tables),
            *conflicts.of_labels(train, data, stages, self.guard, self.holdout),
            *conflicts.of_phases(train, data, stages),
            *conflicts.of_sizes(data, self.embedding, self.tables, self.cluster.servers),
        ]
        if found:
            raise ValueError("\n".join(found))
        return self


def _own_settings(common: dict[str, Any], feature: SparseFeature) -> dict[str, Any]:
    """Validates the keys of `embedding` that a feature sets, and returns their values."""
    place = f"data.sparse[{feature.name}]"
    for key in feature.embedding:
        if key in EmbeddingSettings.model_fields and key not in common:
            raise ValueError(f"{place}.{key}: holds for all tables together; set embedding.{key} instead")
    own = dict(feature.embedding)
    optimizer = own.get("optimizer")
    if isinstance(optimizer, str):
        optimizer = {"name": optimizer}
    # Another optimizer starts from its own defaults: a rate that suits AdaGrad would wreck Adam.
    if isinstance(optimizer, dict) and optimizer.get("name") in (None, common["optimizer"]["name"]):
        own["optimizer"] = common["optimizer"] | optimizer
    try:
        return TableSettings.model_validate(common | own).model_dump(include=set(own))
    except ValidationError as error:
        raise ValueError("\n".join(f"{place}.{line}" for line in describe(error, TableSettings))) from None


def _changed(section: _S, **values: Any) -> _S:
    return section.model_copy(update={key: value for key, value in values.items() if value is not None})


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items() if key != "storage_options"}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return redact(value) if isinstance(value, str) else value
