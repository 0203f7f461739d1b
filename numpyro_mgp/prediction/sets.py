"""Prediction sets, found from a test of whether a value belongs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from numpyro_mgp.data import tables
from numpyro_mgp.data.call import Argument, as_arrays
from numpyro_mgp.errors import DataError

# Takes values by (column, row), and says which are in their row's set.
Member = Callable[[np.ndarray], np.ndarray]
_MAX_HALVINGS = 60


@dataclass(frozen=True, eq=False)
class PredictionSets:
    """A set for each row. Empty ones have NaN for ``lower`` and ``upper``.

    Attributes:
        ends: by (row, piece, side), the closed intervals that make up each set, then NaN.
            For counts and classes, a piece is the whole numbers in its interval.
        is_discrete: whether the outcome is a count or a class.
        ess: from `FullConformal`, the least effective sample size among each set's tested values.
    """

    ends: np.ndarray
    is_discrete: bool
    _member: Member = field(repr=False)
    ess: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def lower(self) -> np.ndarray:
        """Each set's least value."""
        return self.ends[:, 0, 0]

    @property
    def upper(self) -> np.ndarray:
        """Each set's greatest value."""
        return np.fmax.reduce(self.ends[..., 1], 1)

    @property
    def size(self) -> np.ndarray:
        """The total length of the pieces, or the number of values in them."""
        return np.nansum(self.ends[..., 1] - self.ends[..., 0] + self.is_discrete, 1)

    @property
    def unbounded(self) -> np.ndarray:
        """Whether each set is infinite."""
        return np.isinf(self.size)

    @cached_property
    def pieces(self) -> list[np.ndarray]:
        """Each row's closed intervals, by (piece, side)."""
        return [row[~np.isnan(row[:, 0])] for row in self.ends]

    def contains(self, y: Argument) -> np.ndarray:
        """Whether each row's set holds its outcome, by the conformal test itself.

        Args:
            y: an outcome for each row, or one for all, on the scale of the outcome's site.
        """
        values = tables.numbers("y", as_arrays(y)).ravel()
        if len(values) not in (1, len(self)):
            raise DataError(f"`y` has {len(values)} values. Pass one for each of {len(self)} rows.")
        return self._member(np.broadcast_to(values, (1, len(self))))[0]


class Scale(NamedTuple):
    """Where each row's outcomes lie, and how closely the ends of its set are wanted."""

    centre: np.ndarray
    tolerance: np.ndarray


def landmarks(
    rough: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    grid: np.ndarray,
    scale: Scale,
    is_discrete: bool,
) -> np.ndarray:
    """The few values of which a costly test needs a look, judged by a rough one.

    They are the grid's ends, the peaks and valleys of its scores, and a value on each side of
    every rough end. ``rough`` gives the scores of some values, and whether they belong.
    """
    scores, inside = rough(grid)
    with np.errstate(invalid="ignore"):
        signs = np.sign(np.nan_to_num(np.diff(scores, axis=0)))
    # A repeated value carries on the direction before it.
    last = np.maximum.accumulate((signs != 0) * np.arange(len(signs))[:, None], 0)
    signs = np.take_along_axis(signs, last, 0)
    turns = np.where(signs[1:] * signs[:-1] < 0, grid[1:-1], np.nan)
    finer = Scale(scale.centre, scale.tolerance / 2)
    ends = find_ends(
        lambda y: inside if y is grid else rough(y)[1], grid, finer, is_discrete, False
    )
    ends = np.where(np.isfinite(ends), ends, np.nan).reshape(len(ends), -1).T
    halves = np.diff(ends, axis=0, prepend=np.nan, append=np.nan) / 2
    steps = np.fmin(halves, np.maximum(scale.tolerance, is_discrete))
    values = np.sort(np.vstack([grid[[0, -1]], turns, ends - steps[:-1], ends + steps[1:]]), 0)
    values = np.fmin(values[: np.isfinite(values).sum(0).max()], grid[-1])
    return np.floor(values) if is_discrete else values


def find_ends(
    member: Member, grid: np.ndarray, scale: Scale, is_discrete: bool, is_complete: bool
) -> np.ndarray:
    """Bisect between neighbours in the grid of which one belongs.

    A set that holds an outermost value is unbounded, unless the grid ``is_complete``.
    """
    inside = member(grid)
    changes = inside[1:] != inside[:-1]
    found = np.arange(max(changes.sum(0).max(), 1))[:, None] < changes.sum(0)
    at = np.argsort(~changes, 0, kind="stable")[: len(found)]
    left, right, opens = (np.take_along_axis(x, at, 0) for x in (grid, grid[1:], inside[1:]))
    centre, tolerance = scale
    for _ in range(_MAX_HALVINGS):
        slack = 1 if is_discrete else np.maximum(tolerance, 1e-4 * np.abs(left - centre))
        if not len(columns := np.flatnonzero((found & (right - left > slack)).any(1))):
            break
        # Halving on the arcsinh scale crosses the far tails in a few steps.
        unit, low, high = 1e3 * tolerance, left[columns], right[columns]
        middle = np.arcsinh((low - centre) / unit) + np.arcsinh((high - centre) / unit)
        middle = centre + unit * np.sinh(middle / 2)
        if is_discrete:
            middle = np.maximum(np.minimum(np.round(middle).clip(low + 1), high - 1), low)
        past = member(middle) == opens[columns]
        left[columns], right[columns] = np.where(past, low, middle), np.where(past, middle, high)
    edges = np.where(opens, right, left) if is_discrete else (left + right) / 2
    for bound in (1, 0) if not is_discrete else ():  # where supports commonly end
        edges = np.where((left <= bound) & (bound <= right), bound, edges)
    first, last = (
        grid[[0, -1]] if is_complete else np.outer([-np.inf, np.inf], np.ones(len(centre)))
    )
    bounds = np.vstack([first, edges, last, last, last])
    bounds[~np.vstack([inside[0], found, inside[-1], np.zeros((2, len(centre)), bool)])] = np.nan
    pieces = max(int(np.sum(~np.isnan(bounds), 0).max()) // 2, 1)
    order = np.argsort(np.isnan(bounds), 0, kind="stable")[: 2 * pieces]
    return np.take_along_axis(bounds, order, 0).T.reshape(len(centre), pieces, 2)
