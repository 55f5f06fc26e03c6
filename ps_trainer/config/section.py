"""The base of every group of settings, and the shorthands that all of them accept."""

from collections.abc import Mapping
from pathlib import PurePath
from types import UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


class Section(BaseModel):
    """A group of settings. It is frozen, refuses unknown keys, and documents a field by the text under it."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
        hide_input_in_errors=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _spell_out(cls, value: Any, info: ValidationInfo) -> Any:
        return spell_out(value, cls.model_fields[str(info.field_name)].annotation)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copies the settings without their cached properties, which the update may have made stale."""
        copy = super().model_copy(update=update, deep=deep)
        for name in copy.__dict__.keys() - type(self).model_fields.keys():
            del copy.__dict__[name]
        return copy


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """Lists the plain types that an annotation allows."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return tuple(kind for part in get_args(annotation) for kind in alternatives(part))
    return (annotation,)


def is_section(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section)


def item_type(kind: Any) -> Any:
    """Returns X for `tuple[X, ...]`, and None for any other type."""
    return get_args(kind)[0] if get_origin(kind) is tuple and get_args(kind)[-1] is ... else None


def spell_out(value: Any, annotation: Any) -> Any:
    """Expands shorthands: one item for a list of one, a name for `{name: ...}`, null for an empty group."""
    kinds = alternatives(annotation)
    kind = kinds[0]
    if value is None and type(None) in kinds:
        return None
    if isinstance(value, PurePath):
        value = str(value)
    if kind is str and hasattr(value, "shape") and value.shape:
        raise ValueError(
            f"is a {type(value).__name__}, but must be text. A job reads files, so that it can resume: "
            'save rows first, as with frame.to_parquet("rows.parquet"), and give that path'
        )
    if item := item_type(kind):
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return [spell_out(each, item) for each in items]
    if value is None and (is_section(kind) or get_origin(kind) is dict):
        return {}
    if isinstance(value, str | int | float) and is_section(kind) and "name" in kind.model_fields:
        return {"name": value}
    if isinstance(value, str) and get_origin(kind) is Literal:
        plain = value.lower().replace("-", "_")
        return plain if plain in get_args(kind) else value
    if isinstance(value, bool) and kind in (int, float) and bool not in kinds:
        raise ValueError("must be a number, not true or false")
    return value
