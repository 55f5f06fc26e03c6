"""Has contestants take turns, so that a change in the machine's speed hits them alike."""

from collections.abc import Callable
from statistics import median
from typing import Any

Figures = dict[str, float]
Line = tuple[Any, ...]


def medians(repeats: int, **contestants: Callable[[], Figures]) -> dict[str, Figures]:
    rounds = [{name: measure() for name, measure in contestants.items()} for _ in range(repeats)]
    return {
        name: {key: median(each[name][key] for each in rounds) for key in rounds[0][name]}
        for name in contestants
    }
