"""The settings of a whole job, and how stages change them from one pass to another."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Self, TypeVar

import msgspec
from pydantic import Field, NonNegativeInt, ValidationError, model_validator

from ps_trainer.clock import Pass
from ps_trainer.config import conflicts
from ps_trainer.config.cluster import ClusterSettings, MonitorSettings
from ps_trainer.config.data import DataSettings, SparseFeature
from ps_trainer.config.days import parse_pass
from ps_trainer.config.embedding import FLOAT16_MAX, EmbeddingSettings, SparseOptimizer, TableSettings
from ps_trainer.config.labels import LABEL_REQUIRED, LossTerm, is_ranking
from ps_trainer.config.pairs import default_pairs
from ps_trainer.config.passes import (
    DumpSettings,
    GuardSettings,
    HoldoutSettings,
    PassSettings,
    RetentionSettings,
)
from ps_trainer.config.problems import describe
from ps_trainer.config.section import Section
from ps_trainer.config.training import ModelSettings, Override, Stage, TrainSettings
from ps_trainer.spec import PAIR_TABLE, Dataset, DataSpec, ModelSpec, Pair, TableSpec
from ps_trainer.storage import redact
from ps_trainer.variables import REFERENCE

_S = TypeVar("_S", bound=Section)

# A URL's login or whole query, if it holds references in place of the credentials.
_BY_REFERENCE = re.compile(
    rf"(?<=://)(?:[^/:@\s]*:)?{REFERENCE.pattern}@|\?(?:[^\s=&]+={REFERENCE.pattern}&?)+(?![^\s'\"])"
)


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
    def spec(self) -> ModelSpec:
        tables = {
            name: TableSpec(
                each.dim,
                each.dtype,
                each.optimizer.name,
                each.click_weight,
                name in self._pretrained,
                name in self._pretrained and all(own._freezes(name) for own in self.phases.values()),
            )
            for name, each in self.tables.items()
        }
        return ModelSpec(
            data=msgspec.convert(msgspec.structs.asdict(self.dataset), DataSpec),
            tables=tables,
            stats=tuple("inf" if math.isinf(each) else each for each in self._half_lives),
            name=self.model.name,
            args=self.model.args,
            phases=tuple(phase.name for phase in self.train.phases),
            seed=self.seed,
            timezone=self.passes.timezone,
            threshold=self.monitor.threshold,
            batch_size=self.train.batch_size,
            ages=not self._repeats_rows,
            pairs=self.pairs(),
            dump_minutes=self.passes.dump_minutes,
        )

    def pairs(self, trained: Iterable[Pair] = ()) -> tuple[Pair, ...]:
        """The pairs that get stats."""
        if not self.may_have_pairs:
            return ()
        chosen = self.embedding.pairs
        return default_pairs(self.dataset.sparse, trained) if chosen is None else chosen

    @property
    def may_have_pairs(self) -> bool:
        """A tower must not see the other's features, so a model of towers has none."""
        return bool(self._half_lives) and not self._repeats_rows and "towers" not in self.model.args

    @property
    def rehearses(self) -> bool:
        """Under a cap on the batches, the sample that is remembered would hold rows that are left out."""
        return self.train.rehearse and not self._repeats_rows and not self.passes.max_batches

    @property
    def _repeats_rows(self) -> bool:
        """A row that comes again for a late label finds its first copy in its ids' stats.

        Pairs, ages and rehearsal would each let the net tell such a row by that, and so learn its label.
        """
        return any(label.is_late for label in self.dataset.labels)

    @property
    def _half_lives(self) -> tuple[float, ...]:
        return self.embedding.half_lives(self.passes.minutes)

    @cached_property
    def dataset(self) -> Dataset:
        return self.data.to_dataset(self.train.loss)

    @cached_property
    def losses(self) -> tuple[tuple[LossTerm, ...], ...]:
        """The terms of each label's loss."""
        return tuple(label.loss or self.train.loss for label in self.data.label) or (self.train.loss,)

    @cached_property
    def ranks_within_groups(self) -> bool:
        return any(map(is_ranking, self.losses))

    @cached_property
    def tables(self) -> dict[str, TableSettings]:
        """The settings of each table by its name, in the order of first use, and last that of the pairs."""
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
        given = {name: TableSettings(**common | own) for name, own in chosen.items() if own}
        plain = _with_defaults(TableSettings(**common))
        tables = {name: _with_defaults(given[name]) if name in given else plain for name in chosen}
        if paired := {name for pair in self.pairs() for name in pair}:
            tables[PAIR_TABLE] = _of_pairs(tables[f.table_name] for f in self.data.sparse if f.name in paired)
        return tables | {name: _unbounded(tables[name]) for name in self._pretrained}

    @cached_property
    def _pretrained(self) -> set[str]:
        return {each.table_name for each in self.data.sparse if each.init_from}

    def _freezes(self, table: str) -> bool:
        return not self.tables[table].optimizer.lr or any(
            fnmatchcase(table, each) for each in self.train.freeze
        )

    def at(self, pass_: Pass) -> "Config":
        """Returns the settings of a pass, with stages applied. All passes of a stage get the same object."""
        starts, configs = self._staged
        begun = bisect_left(starts, pass_.end)
        return configs[begun - 1] if begun else self

    @cached_property
    def phases(self) -> dict[str, "Config"]:
        """The settings of each phase, by its name. A job without phases has one, whose name is empty."""
        return {phase.name: self._with(phase) for phase in self.train.phases} or {"": self}

    @cached_property
    def awaited(self) -> DataSettings:
        """`data`, with the paths of all phases."""
        paths = (path for phase in self.phases.values() for path in phase.data.path)
        return _changed(self.data, path=tuple(dict.fromkeys(paths))) if self.train.phases else self.data

    @property
    def overrides(self) -> dict[str, Override]:
        """The stages and the phases, by their places in the config."""
        stages = {f"stages[{number}]": stage for number, stage in enumerate(self.stages)}
        return stages | {f"train.phases[{phase.name}]": phase for phase in self.train.phases}

    def public(self) -> dict[str, Any]:
        """Returns the settings as JSON values without credentials, so that they can be stored and shown."""
        return _without_secrets(self.model_dump(mode="json"))

    def public_spec(self) -> ModelSpec:
        """Returns the spec as it is stored: the model's arguments are JSON values, and no credentials."""
        spec = msgspec.structs.replace(self.spec, args=self.model.model_dump(mode="json")["args"])
        return msgspec.convert(_without_secrets(msgspec.to_builtins(spec)), ModelSpec)

    @cached_property
    def _staged(self) -> tuple[list[int], list["Config"]]:
        starts = [parse_pass(stage.start, self.passes.minutes) for stage in self.stages]
        configs = [self]
        for stage in self.stages:
            config = configs[-1]._with(stage)
            configs.append(_changed(config, data=_changed(config.data, negative_rate=stage.negative_rate)))
        return starts, configs[1:]

    def _with(self, override: Override) -> "Config":
        data = _changed(self.data, path=override.path)
        optimizer = _changed(self.train.optimizer, lr=override.dense_lr)
        train = _changed(self.train, optimizer=optimizer, freeze=override.freeze)
        embedding = self.embedding
        if (lr := override.embedding_lr) is not None:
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
            *conflicts.of_labels(self.dataset, self.ranks_within_groups, stages, self.guard, self.holdout),
            *conflicts.of_phases(train, data, stages),
            *conflicts.of_stats(self.embedding, self.passes.minutes, self.dataset),
            *conflicts.of_sizes(data, self.embedding, self.tables, self.cluster.servers),
        ]
        if not data.label and self.model.name != "two_tower" and ":" not in self.model.name:
            found.append(LABEL_REQUIRED)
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


def _with_defaults(table: TableSettings) -> TableSettings:
    return _changed(table, optimizer=table.optimizer.with_defaults())


def _of_pairs(paired: Iterable[TableSettings]) -> TableSettings:
    """The table has no weights. Its keys expire as soon as those of any paired feature do."""
    days = min((each.expire_days for each in paired if each.expire_days), default=None)
    optimizer = SparseOptimizer(name="sgd", lr=0).with_defaults()
    return TableSettings.model_construct(dim=0, optimizer=optimizer, expire_days=days)


def _unbounded(table: TableSettings) -> TableSettings:
    """Pretrained vectors may have any scale, so by default only their type bounds them."""
    most = float(FLOAT16_MAX) if table.dtype == "float16" else 3e38
    return _changed(table, bounds=table.bounds or (-most, most))


def _changed(section: _S, **values: Any) -> _S:
    return section.model_copy(update={key: value for key, value in values.items() if value is not None})


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items() if key != "storage_options"}
    if isinstance(value, list | tuple):
        return [_without_secrets(item) for item in value]
    return _redacted(value) if isinstance(value, str) else value


def _redacted(text: str) -> str:
    """Keeps the logins and queries that are only references, since serving needs them."""
    kept = {f"\0{number}\0": match[0] for number, match in enumerate(_BY_REFERENCE.finditer(text))}
    marks = iter(kept)
    text = redact(_BY_REFERENCE.sub(lambda _: next(marks), text))
    for mark, original in kept.items():
        text = text.replace(mark, original)
    return text
