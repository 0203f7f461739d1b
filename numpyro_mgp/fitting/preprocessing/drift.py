"""Undo the drift in features that were computed out of sight, as by SciPy or polars.

The fitted rows show each feature both as it should be and as it came out beside the new rows.
A linear rule that takes one to the other for every fitted row is applied to the new rows.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from numpyro_mgp.data.columns import Column
from numpyro_mgp.fitting.preprocessing.reading import rounding


def without_drift(
    fitted: np.ndarray, joined: np.ndarray, others: Sequence[np.ndarray], raw: Sequence[Column]
) -> np.ndarray:
    """``joined``, mended where a rule is found. ``others`` are the program's other features."""
    if fitted.ndim != joined.ndim or joined.dtype.kind not in "if":
        return joined
    axes = np.flatnonzero(np.not_equal(fitted.shape, joined.shape))
    if len(axes) != 1 or not 0 < fitted.shape[axes[0]] < joined.shape[axes[0]]:
        return joined
    target, source = (np.moveaxis(x, axes[0], 0) for x in (fitted, joined))
    if np.array_equal(target, source[: len(target)], equal_nan=True):
        return joined
    mended = source.reshape(len(source), -1).astype(float)
    for wanted, column in zip(target.reshape(len(target), -1).T, mended.T, strict=True):
        known = np.isfinite(wanted)
        slack = 64 * rounding() * np.abs(wanted[known]).max(initial=0)
        if np.array_equal(wanted, column[: len(wanted)], equal_nan=True):
            continue
        with np.errstate(all="ignore"):
            # Whole numbers may be codes, between which there is nothing.
            whole = joined.dtype.kind == "i"
            for guess in _guesses(wanted.astype(float), column.copy(), others, raw, whole):
                if np.all(np.abs(guess[: len(wanted)] - wanted)[known] <= slack) and np.all(
                    np.isfinite(guess) >= np.isfinite(column)
                ):
                    column[:] = guess.round() if whole else guess
                    break
    return np.moveaxis(mended.reshape(source.shape), 0, axes[0]).astype(joined.dtype)


def _guesses(
    wanted: np.ndarray,
    found: np.ndarray,
    others: Sequence[np.ndarray],
    raw: Sequence[Column],
    whole: bool,
) -> Iterator[np.ndarray]:
    everyone = np.zeros(len(found), int)
    yield from _by_level(wanted, found, everyone, scales=False)
    if whole:
        return
    yield from _by_level(wanted, found, everyone, scales=True)
    numbers = [np.asarray(x.values) for x in raw if x.values.dtype.kind in "biuf"]
    yield from _by_regression(
        wanted, [x for x in (*others, *numbers) if len(found) in x.shape], len(found)
    )
    for column in (x.values for x in raw if x.values.shape == found.shape):
        codes = pd.factorize(column, use_na_sentinel=False)[0]
        # A feature of two values fits a line at every level, and so shows nothing.
        if 2 * codes[: len(wanted)].max() < len(wanted) and len(np.unique(found)) > 2:
            for scales in (False, True):
                yield from _by_level(wanted, found, codes, scales)


def _by_level(
    wanted: np.ndarray, found: np.ndarray, codes: np.ndarray, scales: bool
) -> Iterator[np.ndarray]:
    """A shift, and perhaps a scale, for each level: centring within groups makes such a drift."""
    count, known = codes.max() + 1, np.flatnonzero(np.isfinite(wanted + found[: len(wanted)]))
    own, x, y = codes[known], found[known], wanted[known]
    sizes = np.bincount(own, minlength=count)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(own, values, count) / sizes

    centre, level = mean(x), mean(y)
    spread = mean((x - centre[own]) ** 2)
    slope = mean((x - centre[own]) * (y - level[own])) / spread if scales else np.ones(count)
    gaps = found - centre[codes]
    # Where the fitted rows are all alike, they speak only for new rows that are like them too.
    tiny = 8 * rounding() * np.abs(centre)
    slope[spread <= tiny**2] = np.nan
    guess = level[codes] + np.where(np.abs(gaps) <= tiny[codes], 0, slope[codes] * gaps)
    # If only the levels that have new rows drifted, a level's rows need no others'.
    alone = ~np.isin(own, codes[len(wanted) :])
    if alone.any() and np.array_equal(x[alone], y[alone]):
        guess = np.where(sizes[codes] > 0, guess, found)
    yield guess


def _by_regression(
    wanted: np.ndarray, features: Sequence[np.ndarray], length: int
) -> Iterator[np.ndarray]:
    """Powers and products of rescaled columns are linear in those of the columns as they are."""
    parts = [np.moveaxis(x, x.shape.index(length), 0).reshape(length, -1) for x in features]
    design, n = np.hstack(parts, dtype=float), len(wanted)
    design = (design - design[:n].mean(0)) / design[:n].std(0)
    design = design[:, np.isfinite(design).all(0)]
    if not design.size or not np.isfinite(wanted).all():
        return
    left, values, right = np.linalg.svd(design[:n], full_matrices=False)
    rank = np.sum(values > 30 * rounding() * values[0])
    scores = design @ right[:rank].T
    outside = np.abs(design - scores @ right[:rank]).max(1)
    # The fitted rows must outnumber the coefficients, and span the new rows.
    if rank + 2 < n and np.all(outside <= 1e3 * rounding() * (1 + np.abs(design).max(1))):
        yield wanted.mean() + scores @ (left[:, :rank].T @ (wanted - wanted.mean()) / values[:rank])
