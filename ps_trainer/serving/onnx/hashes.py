"""The hashes that the graph computes: those of crosses, of pairs and of the lookup. Values are uint64."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from ps_trainer.serving.onnx.graph import Graph, Value

_P1, _P2, _P3 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9  # the primes of XXH64
_P4, _P5 = 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5
_STRIPE = 4  # words that XXH64 takes side by side


def xxh64(graph: Graph, words: Sequence[Value]) -> Value:
    """The XXH64 of the words' little-endian bytes. Their shapes are broadcast."""

    def scramble(word: Value, state: Value | None = None) -> Value:
        product = graph.Mul(word, _word(_P2))
        return graph.Mul(_rotate(graph, graph.Add(state, product) if state else product, 31), _word(_P1))

    def merge(state: Value, word: Value, rotation: int = 0) -> Value:
        mixed = graph.BitwiseXor(state, scramble(word))
        return graph.Add(graph.Mul(_rotate(graph, mixed, rotation), _word(_P1)), _word(_P4))

    state, striped = graph.constant(_word(_P5)), len(words) - len(words) % _STRIPE
    if striped:
        lanes = [graph.constant(_word(start)) for start in (_P1 + _P2, _P2, 0, -_P1)]
        for at, word in enumerate(words[:striped]):
            lanes[at % _STRIPE] = scramble(word, lanes[at % _STRIPE])
        rotated = (_rotate(graph, *each) for each in zip(lanes, (1, 7, 12, 18), strict=True))
        state = reduce(merge, lanes, reduce(graph.Add, rotated))
    state = graph.Add(state, _word(8 * len(words)))
    for word in words[striped:]:
        state = merge(state, word, 27)
    return _avalanche(graph, state, (33, 29, 32), (_P2, _P3))


def mix(graph: Graph, value: Value) -> Value:
    """As `table.keys.mix`."""
    return _avalanche(graph, value, (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def pair_ids(graph: Graph, members: Value, salts: np.ndarray) -> Value:
    """As `Pairs.ids`, from the ids [rows, pairs, 2] of the pairs' features."""
    halves = _shift(graph, graph.Mul(graph.Add(members, salts), salts), 32, "RIGHT")
    upper, lower = (graph.Gather(halves, at, axis=2) for at in range(2))
    return graph.BitwiseOr(_shift(graph, upper, 32, "LEFT"), lower)


def _avalanche(graph: Graph, value: Value, shifts: Sequence[int], factors: Sequence[int]) -> Value:
    for at, bits in enumerate(shifts):
        value = graph.BitwiseXor(value, _shift(graph, value, bits, "RIGHT"))
        if at < len(factors):
            value = graph.Mul(value, _word(factors[at]))
    return value


def _rotate(graph: Graph, value: Value, bits: int) -> Value:
    if not bits:
        return value
    return graph.BitwiseOr(_shift(graph, value, bits, "LEFT"), _shift(graph, value, 64 - bits, "RIGHT"))


def _shift(graph: Graph, value: Value, bits: int, direction: str) -> Value:
    return graph.BitShift(value, _word(bits), direction=direction)


def _word(number: int) -> np.uint64:
    return np.uint64(number % 2**64)
