"""The peer that a careful engineer would build: LightGBM on decayed counts, fitted again as time goes on.

A row's inputs are its numbers, its ids of few values, and the history of each id and each pair of ids from
before the row's pass: counts and rates at three half-lives, and the passes since it was first and last seen.
"""

from collections.abc import Iterator
from itertools import combinations, product

import lightgbm
import numpy as np
import pandas as pd

HALF_LIVES = np.array([2, 24, np.inf])
WINDOW = 200_000  # the latest rows that a fit learns from
LEAVES, TREES, FITS = (7, 31), (60, 120, 300), (8, 24)
SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.07,
    "min_data_in_leaf": 200,
    "feature_fraction": 0.6,
    "lambda_l2": 10,
    "max_bin": 63,
    "num_threads": 1,
    "verbose": -1,
    "seed": 0,
}


def history(ids: np.ndarray, labels: np.ndarray, passes: np.ndarray) -> np.ndarray:
    size = ids.max() + 1
    (shows, clicks), (first, last) = np.zeros((2, size, 3)), np.full((2, size), np.nan)
    inputs, priors = np.empty((len(ids), 8), np.float32), np.cumsum(labels) / np.arange(1, len(ids) + 1)
    for rows in np.split(np.arange(len(ids)), np.flatnonzero(np.diff(passes)) + 1):
        now, prior = passes[rows[0]], priors[rows[0] - 1] if rows[0] else 0.5
        keys, places = np.unique(ids[rows], return_inverse=True)
        kept = 0.5 ** (np.nan_to_num(now - last[keys])[:, None] / HALF_LIVES)
        seen, clicked = shows[keys] * kept, clicks[keys] * kept
        rates = (clicked + 4 * prior) / (seen + 4) - prior
        inputs[rows] = np.column_stack([seen, rates, now - first[keys], now - last[keys]])[places]
        shows[keys] = seen + np.bincount(places)[:, None]
        clicks[keys] = clicked + np.bincount(places, labels[rows])[:, None]
        first[keys], last[keys] = np.fmin(first[keys], now), now
    return inputs


def grid_scores(
    sparse: pd.DataFrame, dense: pd.DataFrame, labels: np.ndarray, passes: np.ndarray, start: int
) -> Iterator[tuple[str, np.ndarray]]:
    """For each setting of the grid, its scores of the rows from `start` on.

    Fewer trees are the first ones of the same model, and fewer fits are some of the same fits.
    """
    ids = [pd.factorize(column, use_na_sentinel=False)[0] for _, column in sparse.items()]
    pairs = [pd.factorize(a * (b.max() + 1) + b)[0] for a, b in combinations(ids, 2)]
    few = [each for each in ids if each.max() < 64]
    histories = (history(each, labels, passes) for each in [0 * passes, *ids, *pairs])
    inputs = np.column_stack([*few, dense.to_numpy(float), *histories]).astype(np.float32)
    stretches = np.array_split(np.unique(passes[start:]), max(FITS))
    edges = [*np.searchsorted(passes, [each[0] for each in stretches if len(each)]), len(passes)]
    scores: dict[tuple[int, int, int], list[np.ndarray]] = {each: [] for each in product(LEAVES, TREES, FITS)}
    for number, low in enumerate(edges[:-1]):
        past = slice(max(low - WINDOW, 0), low)
        rows = lightgbm.Dataset(inputs[past], labels[past], categorical_feature=list(range(len(few))))
        for leaves in LEAVES:
            model = lightgbm.train(SETTINGS | {"num_leaves": leaves}, rows, max(TREES))
            for trees, fits in product(TREES, FITS):
                if number % (stride := max(FITS) // fits) == 0:
                    ahead = inputs[low : edges[min(number + stride, len(edges) - 1)]]
                    scores[leaves, trees, fits].append(
                        model.predict(ahead, num_iteration=trees, num_threads=1)
                    )
    for (leaves, trees, fits), parts in scores.items():
        yield f"{trees} trees of {leaves} leaves, {fits} fits", np.concatenate(parts)
