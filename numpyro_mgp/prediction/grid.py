"""Candidate outcomes for each row, placed by simulation so that units do not matter."""

from collections.abc import Callable

import numpy as np

from numpyro_mgp.prediction.predictive import Predictive

_NUM_SIMULATED = 500
_NUM_QUANTILES, _NUM_GAPS = 24, 6
# Beyond the simulated outcomes, in multiples of their range. The last stands for infinity.
_BEYOND = np.array([0.1, 0.25, 0.45, 0.7, 1, 2, 10, 1e3, 1e7])[:, None]
_ROWS_AT_ONCE = 4096


def candidates(predictive: Predictive) -> np.ndarray:
    """Sorted values by (column, row)."""
    outcome = predictive.outcome
    if outcome.num_classes:
        return np.tile(np.arange(outcome.num_classes, dtype=float)[:, None], predictive.count)
    simulated = predictive.simulate(_NUM_SIMULATED)
    parts = np.array_split(simulated, -(-predictive.count // _ROWS_AT_ONCE), 1)
    grid = np.concatenate(
        [_around(np.sort(x.T).T.astype(float), outcome.is_discrete) for x in parts], 1
    )
    return np.floor(grid) if outcome.is_discrete else grid


def _around(ordered: np.ndarray, is_discrete: bool) -> np.ndarray:
    """Quantiles, both sides of the widest gaps, the midpoints of those, and the far tails.

    A small, distant mode lies between wide gaps, and a valley at the middle of one.
    """
    quantiles = ordered[np.linspace(0, len(ordered) - 1, _NUM_QUANTILES).astype(int)]
    gaps = np.argpartition(np.diff(ordered, axis=0), -_NUM_GAPS, axis=0)[-_NUM_GAPS:]
    sides = np.take_along_axis(ordered, np.concatenate([gaps, gaps + 1]), 0)
    inner = np.sort(np.concatenate([quantiles, sides]), 0)
    low, high = inner[[0, -1]]
    width = np.maximum(high - low, 10 if is_discrete else 1e-6 * np.abs(high) + 1e-30)
    parts = inner, (inner[1:] + inner[:-1]) / 2, low - _BEYOND * width, high + _BEYOND * width
    return np.sort(np.concatenate(parts), 0)


def log_mean_weight(
    predictive: Predictive, weigh: Callable[[np.ndarray, np.ndarray], np.ndarray], num_draws: int
) -> np.ndarray:
    """log E w(y) under each row's predictive, by the trapezoid rule on its grid."""
    grid = candidates(predictive)
    if not predictive.outcome.num_classes:
        grid = grid[3:-3]  # a heavy tail may have no such mean, and a score need not either
    density = np.exp(predictive.log_density(grid, num_draws))
    steps = np.diff(grid, axis=0, prepend=grid[:1] - 1, append=grid[-1:] + 1)
    if predictive.outcome.is_discrete:  # a step out of the support is one count wide
        steps[1:-1] = np.where((density[1:] > 0) & (density[:-1] > 0), steps[1:-1], steps[1:-1] > 0)
    else:
        steps[[0, -1]] = 0
    masses = density * (steps[1:] + steps[:-1])
    return np.log(np.sum(masses * weigh(grid, masses > 0), 0) / masses.sum(0))
