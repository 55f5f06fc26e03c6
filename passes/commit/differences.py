"""How the spec of a checkpoint differs from the config's. These are pure functions."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict

from ps_trainer.config.comparing import differing_settings
from ps_trainer.errors import UserError
from ps_trainer.spec import PAIR_TABLE, DenseSpec, LabelSpec, ModelSpec, Pair, SparseSpec
from ps_trainer.table.stats import successors

WARM_START = "Put the old value back, or train into a new output with warm_start set to this one"

# These describe the run, or are compared feature by feature.
_UNLISTED = (
    "output",
    "warm_start",
    "cluster",
    "monitor",
    "passes.days",
    "data.dense",
    "data.sparse",
    "data.label",
)


def definitions(spec: ModelSpec) -> dict[tuple[str, str], dict[str, Any]]:
    """All that decides each feature's values, by its kind and name. A cross holds the rules of its parts."""
    dense = {("dense", each.name): _definition(each) for each in spec.data.dense}
    return dense | {
        ("sparse", each.name): _definition(each)
        | {"table": each.table_name, "cross": _id_rule(spec, each)[-1]}
        for each in spec.data.sparse
    }


def reset_tables(old: ModelSpec, new: ModelSpec) -> list[str]:
    """The tables whose keys mean nothing any more, since no feature makes its ids as one did before."""
    before, now = (
        {(each.table_name, _id_rule(spec, each)) for each in spec.data.sparse} for spec in (old, new)
    )
    kept = {PAIR_TABLE, *(table for table, _ in before & now)}
    return [name for name in new.tables if name in old.tables and name not in kept]


def redefined(old: ModelSpec, new: ModelSpec) -> list[str]:
    before = definitions(old)
    return [key[1] for key, now in definitions(new).items() if before.get(key, now) != now]


def dropped_pairs(old: ModelSpec, new: ModelSpec) -> list[Pair]:
    """The pairs that have lost their stats, though both their features still have theirs."""
    names, kept = {each.name for each in new.data.sparse if new.stats}, set(map(frozenset, new.pairs))
    return [pair for pair in old.pairs if names.issuperset(pair) and frozenset(pair) not in kept]


def gives_the_same_inputs(old: ModelSpec, new: ModelSpec) -> bool:
    """Whether the inputs and labels that a row had under the old spec mean the same under the new."""
    before, now = (
        (list(definitions(s).items()), s.data.labels, s.data.weight, s.data.group, s.stats_inputs, s.pairs)
        for s in (old, new)
    )
    return before == now


def means_the_same(old: LabelSpec, new: LabelSpec) -> bool:
    return (old.name, old.is_regression, old.given) == (new.name, new.is_regression, new.given)


def keeps_labels(old: ModelSpec, new: ModelSpec) -> bool:
    """Labels may be added at the end."""
    before, now = old.data.labels, new.data.labels
    return len(before) <= len(now) and all(map(means_the_same, before, now))


def refuse(old: ModelSpec, new: ModelSpec, *, warm: bool) -> None:
    """Raises for a change that the stored weights cannot follow."""
    for name in sorted((old.tables.keys() & new.tables.keys()).difference(reset_tables(old, new))):
        if (was := old.tables[name].dim) != (now := new.tables[name].dim):
            raise UserError(
                f'embedding.dim: table "{name}" has dim {was} in the checkpoint, but {now} in the config. '
                "Put the old value back, or give the feature's `table` a new name to start it afresh"
            )
    if not warm and not keeps_labels(old, new):
        raise UserError(
            f"data.label: the checkpoint's model predicts {_labels(old)}, "
            f"but the config names {_labels(new)}. {WARM_START}"
        )


def notes(old: ModelSpec, new: ModelSpec) -> Iterator[str]:
    """A sentence for each feature, table and label that has changed."""
    before, now, reset = definitions(old), definitions(new), reset_tables(old, new)
    for key, own in now.items():
        if key not in before:
            yield f'feature "{key[1]}" is new'
        elif changes := [
            _change(name, was, own[name]) for name, was in before[key].items() if was != own[name]
        ]:
            yield f'feature "{key[1]}" is redefined and starts afresh: {", ".join(changes)}'
    yield from (f'feature "{key[1]}" is removed' for key in before if key not in now)
    for name, table in new.tables.items():
        if name == PAIR_TABLE:
            continue
        was, start = old.tables.get(name), "from its init_from" if table.pretrained else "empty"
        if was is None or name in reset:
            yield f'table "{name}" {"loses its keys" if was else "is new"} and starts {start}'
            continue
        if was.optimizer != table.optimizer:
            yield f'table "{name}" used {was.optimizer}; the state of {table.optimizer} starts fresh'
        if table.pretrained and not was.pretrained:
            yield f'table "{name}" is in the checkpoint, so its init_from is not read'
    for name in (name for name in old.tables if name not in (*new.tables, PAIR_TABLE)):
        yield f'table "{name}" is no longer in the config, and its keys are dropped'
    if (stored := old.half_lives) != (wanted := new.half_lives):
        is_new = set(wanted) - set(successors(stored, wanted))
        start = "; the counts of a new half-life start at zero" if is_new else ""
        yield f"embedding.stats was {list(stored)} passes and is now {list(wanted)}{start}"
    if dropped := dropped_pairs(old, new):
        yield f"embedding.pairs no longer has {', '.join(' with '.join(pair) for pair in dropped)}"
    if not means_the_same(old.data.labels[0], new.data.labels[0]):
        yield f'the keys\' stats were about the label "{old.data.labels[0].name}", and start at zero'
    for was_label, label in zip(old.data.labels, new.data.labels, strict=False):
        if was_label.losses != label.losses:
            yield f'label "{label.name}": {_change("loss", was_label.losses, label.losses)}'
    yield from (f'label "{each.name}" is new' for each in new.data.labels[len(old.data.labels) :])


def changed_settings(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """Compares two configs as plain values."""
    for key, (was, now) in differing_settings([old, new]):
        if not key.startswith((*_UNLISTED, "embedding.stats")):
            yield _change(key, was, now)


def _definition(feature: DenseSpec | SparseSpec) -> dict[str, Any]:
    return asdict(feature) | {"column": feature.column_name}


def _id_rule(spec: ModelSpec, feature: SparseSpec) -> tuple[Any, ...]:
    """What decides the id of a value. Its last item holds the rules of a cross's parts."""
    by_name = {each.name: each for each in spec.data.sparse} if feature.cross else {}
    parts = tuple(_id_rule(spec, by_name.get(name) or SparseSpec(name)) for name in feature.cross)
    return None if parts else feature.column_name, feature.type, feature.buckets, parts


def _change(key: str, was: Any, now: Any) -> str:
    if key == "cross":
        return "what it crosses has changed"
    was, now = (
        "not set" if each in (None, (), []) else list(each) if isinstance(each, tuple) else each
        for each in (was, now)
    )
    return f"{key} was {was} and is now {now}"


def _labels(spec: ModelSpec) -> str:
    return ", ".join(
        f'"{each.name}"'
        + " as a number" * each.is_regression
        + (f' given "{each.given}"' if each.given else "")
        for each in spec.data.labels
    )
