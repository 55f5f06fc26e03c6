"""Chooses the pairs of features whose combinations of ids get stats."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

from ps_trainer.config.problems import nearest
from ps_trainer.spec import Pair, SparseSpec

_DEFAULT_PAIRS = 21  # all pairs of seven features
_WIDE = 12  # with more sparse features, a few of their many pairs would add less than they cost


def possible_pairs(features: Sequence[SparseSpec]) -> Iterator[Pair]:
    """All pairs of features with single ids, those of the first features first.

    A pair's inputs stand among those of its first feature. The order alternates, so each gets equally many.
    """
    names = [each.name for each in features if not (each.is_list or each.cross)]
    for later, name in enumerate(names):
        for earlier in range(later):
            yield (names[earlier], name) if (later - earlier) % 2 else (name, names[earlier])


def default_pairs(features: Sequence[SparseSpec], trained: Iterable[Pair] = ()) -> tuple[Pair, ...]:
    """A model keeps the pairs that it was `trained` with, as long as it has both their features."""
    before = set(map(frozenset, trained))
    kept = {pair for pair in possible_pairs(features) if frozenset(pair) in before}
    room, chosen = _DEFAULT_PAIRS - len(kept) if len(features) <= _WIDE else 0, []
    for pair in possible_pairs(features):
        if pair in kept or room > 0:
            chosen.append(pair)
            room -= pair not in kept
    return tuple(chosen)


def faults_of(pairs: Sequence[Pair], features: Sequence[SparseSpec]) -> Iterator[str]:
    by_name = {each.name: each for each in features}
    for name in dict.fromkeys(name for pair in pairs for name in pair):
        if name not in by_name:
            fix = (
                f'did you mean "{meant}"?' if (meant := nearest(name, by_name)) else "name one of data.sparse"
            )
            yield f'embedding.pairs: "{name}" is no sparse feature; {fix}'
        elif by_name[name].is_list:
            yield f'embedding.pairs: "{name}" is a list; a pair needs features of one id a row'
    for one, other in combinations(pairs, 2):
        if set(one) == set(other):
            yield f"embedding.pairs: [{', '.join(one)}] is there twice; remove one"
    yield from (
        f'embedding.pairs: "{a}" is paired with itself; name two features' for a, b in pairs if a == b
    )
