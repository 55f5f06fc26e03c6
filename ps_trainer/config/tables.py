"""Works out each table's settings from `embedding` and from what the table's features set themselves."""

from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from ps_trainer.config.data import SparseFeature
from ps_trainer.config.embedding import EmbeddingSettings, TableSettings
from ps_trainer.config.problems import describe


def merge_tables(embedding: EmbeddingSettings, features: Iterable[SparseFeature]) -> dict[str, TableSettings]:
    common = embedding.model_dump(include=set(TableSettings.model_fields))
    plain = TableSettings(**common)
    sharing: dict[str, list[SparseFeature]] = {}
    for feature in features:
        sharing.setdefault(feature.table_name, []).append(feature)
    return {
        name: _merge(common, group) if any(feature.embedding for feature in group) else plain
        for name, group in sharing.items()
    }


def _merge(common: dict[str, Any], features: list[SparseFeature]) -> TableSettings:
    chosen: dict[str, Any] = {}
    chosen_by: dict[str, str] = {}
    for feature in features:
        own = _own_settings(common, feature)
        for key in feature.embedding:
            if chosen.setdefault(key, getattr(own, key)) != getattr(own, key):
                raise ValueError(
                    f'data.sparse: "{chosen_by[key]}" and "{feature.name}" share the table '
                    f'"{feature.table_name}" but differ in {key}; set it on one of them only'
                )
            chosen_by.setdefault(key, feature.name)
    return TableSettings(**common | chosen)


def _own_settings(common: dict[str, Any], feature: SparseFeature) -> TableSettings:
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
        return TableSettings.model_validate(common | own)
    except ValidationError as error:
        raise ValueError("\n".join(f"{place}.{line}" for line in describe(error, TableSettings))) from None
