"""Tells which of a retrieval model's two towers is the query, whatever the order of their keys.

The order says nothing, since many tools sort the keys of a mapping when they write it.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ps_trainer.errors import UserError
from ps_trainer.spec import SparseSpec

_OF_A_QUERY = {"query", "queries", "q", "user", "u", "uid", "customer", "member", "viewer", "visitor"}
_OF_A_QUERY |= {"session", "context", "request", "search", "question", "history", "anchor", "source"}
_OF_AN_ITEM = {"item", "i", "iid", "candidate", "result", "target", "product", "sku", "document", "doc"}
_OF_AN_ITEM |= {"passage", "answer", "article", "movie", "film", "video", "song", "track", "ad", "listing"}


def towers_in(args: Mapping[str, Any]) -> dict[str, list[str]] | None:
    """`model.args.towers`, if that is two lists of features. The model refuses anything else."""
    towers = args.get("towers")
    if not isinstance(towers, Mapping) or len(towers) != 2:
        return None
    if not all(own and isinstance(own, list | tuple) for own in towers.values()):
        return None
    return {str(name): list(map(str, own)) for name, own in towers.items()}


def query_of(
    towers: dict[str, list[str]], sparse: Sequence[SparseSpec], trained: dict[str, list[str]] | None = None
) -> str:
    """The name of the query's tower. `trained` is the towers of the checkpoint, with the query first.

    Each clue counts only if those before it leave the question open.
    """
    by_name = {each.name: each for each in sparse}
    roles = list(zip((1, -1), trained.items(), strict=True)) if trained else []

    def clues(name: str, other: str) -> tuple[int, ...]:
        own, others = ([by_name[each] for each in towers[key] if each in by_name] for key in (name, other))
        single_tables = {each.table_name for each in others if not each.is_list}
        return (
            sum(sign * len({*towers[name]} & {*features}) for sign, (_, features) in roles),
            sum(sign * (name == was) for sign, (was, _) in roles),
            (name == "query") - (name == "item"),
            _leaning([name]),
            any(each.is_list and each.table_name in single_tables for each in own),  # a history of items
            _leaning(towers[name]),
        )

    one, other = sorted(towers)
    if clues(one, other) == clues(other, one):
        raise UserError(
            f'model.args.towers: cannot tell whether "{one}" or "{other}" is the query, and the order of '
            "keys does not count. Name the towers query and item, as in {query: [user], item: [item]}"
        )
    return one if clues(one, other) > clues(other, one) else other


def _leaning(names: Iterable[str]) -> int:
    """1 if the names speak only of a query, -1 if only of an item, and otherwise 0."""
    words = {word.lower() for name in names for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    words |= {word.removesuffix("s") for word in words}
    return bool(words & _OF_A_QUERY) - bool(words & _OF_AN_ITEM)
