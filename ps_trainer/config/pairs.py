"""Chooses the pairs of features whose combinations of ids get stats."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice

from ps_trainer.config.problems import nearest
from ps_trainer.spec import Pair, SparseSpec

_DEFAULT_PAIRS = 21  # all pairs of seven features
_WIDE = 12  # with more sparse features, a few of their many pairs would add less than they cost


def default_pairs(features: Sequence[SparseSpec], trained: Iterable[Pair] = ()) -> tuple[Pair, ...]:
    """Pairs of features with single ids, those of the first features first.

    A model keeps the pairs that it was `trained` with, as long as it has both their features. A pair's inputs
    stand among those of its first feature, and the order alternates so that each feature gets equally many.
    """
    names = _of_single_ids(features)
    places = {name: at for at, name in enumerate(names)}
    found = [(places[a], places[b]) for a, b in trained if a in places and b in places]
    kept = {(max(each), min(each)) for each in found}
    room = max(_DEFAULT_PAIRS - len(kept), 0) if len(features) <= _WIDE else 0
    every = ((later, earlier) for later in range(len(names)) for earlier in range(later))
    added = islice((each for each in every if each not in kept), room)
    return tuple(
        (names[earlier], names[later]) if (later - earlier) % 2 else (names[later], names[earlier])
        for later, earlier in sorted([*kept, *added])
    )


def leaves_pairs_out(features: Sequence[SparseSpec]) -> bool:
    """Whether a trained model could have a pair that a new one does not get."""
    return len(default_pairs(features)) < math.comb(len(_of_single_ids(features)), 2)


def _of_single_ids(features: Sequence[SparseSpec]) -> list[str]:
    return [each.name for each in features if not (each.is_list or each.cross)]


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
