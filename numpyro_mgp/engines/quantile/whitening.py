"""A bag's data in whitened units, and the curve that its fit starts from."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.engines.quantile.curves import GRID

STARTS = ("quantiles", "quartiles", "range")
_NUM_REFINEMENTS = 10
# A level follows its own quantile regression halfway when it has this many rows beyond
# it for each coefficient.
_TAIL_ROWS = 10


class Scaling(NamedTuple):
    """An outcome's quantiles are whiten(x) @ (line + scale × curve)."""

    centre: Tree
    turn: Tree  # its columns combine the intercept and the centred covariates
    line: Tree
    scale: Tree

    def whiten(self, X: Tree) -> Tree:
        return self.turn[0] + (X - self.centre) @ self.turn[1:]

    @property
    def to_columns(self) -> Tree:
        """Turns whitened coefficients into those of the intercept and the user's columns."""
        return self.turn - np.eye(len(self.turn), 1) * (self.centre @ self.turn[1:])


class Whitened(NamedTuple):
    """The rows of positive weight, in order of their residuals."""

    X: np.ndarray  # with an intercept, and the identity as its Gram matrix
    y: np.ndarray  # least-squares residuals, of unit SD
    weights: np.ndarray
    length: int  # of an ordering

    def slots(self, offset: float = 0.5) -> np.ndarray:
        """The rows in order, each as often as its weight says."""
        edges = np.cumsum(self.weights)
        places = (np.arange(self.length) + offset) * edges[-1] / self.length
        return np.searchsorted(edges[:-1], places, side="right")


def whiten(X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[Scaling, Whitened]:
    length = len(y)
    X, y, weights = (array[weights > 0] for array in (X, y, weights))
    shares = weights / weights.sum()
    centre = shares @ X
    design = np.insert(X - centre, 0, 1, 1)
    gram = design.T * shares @ design
    lower = np.linalg.cholesky(gram)
    if np.any(np.diag(lower) ** 2 < 1e-13 * np.diag(gram)) or not np.ptp(X, 0).all():
        raise np.linalg.LinAlgError("The design is singular to within rounding.")
    turn = solve_triangular(lower, np.eye(len(lower)), lower=True).T
    Z = design @ turn
    line = shares * y @ Z
    residuals = y - Z @ line
    # A resample of a rare event may hold one value only.
    scale = max(np.sqrt(shares @ residuals**2), 1e-12 * np.abs(y).max(), 1e-100)
    order = np.argsort(residuals)
    data = Whitened(Z[order], residuals[order] / scale, weights[order], length)
    return Scaling(centre, turn, line, np.float64(scale)), data


def starting_curve(start: str, units: Scaling, data: Whitened) -> np.ndarray:
    slots, size = data.slots(), data.X.shape[1]
    if start == "quantiles":
        return _regression_quantiles(data) if size > 1 else np.quantile(data.y[slots], GRID)[None]
    # The published starts: no slope, and a straight line through two quantiles of y.
    ends = (0.25, 0.75) if start == "quartiles" else (0, 1)
    line = units.line / units.scale
    low, high = np.quantile((data.y + data.X @ line)[slots], ends)
    intercept = low + (high - low) * (GRID - ends[0]) / (ends[1] - ends[0])
    return np.eye(size, 1) * intercept - line[:, None]


def _regression_quantiles(data: Whitened) -> np.ndarray:
    """A location-scale fit, moved towards each level's own as far as the rows allow.

    In the tails the recursion forgets its start more slowly than the data accumulate,
    so a start with the wrong slope would leave a bias of several standard errors.
    """
    X, y, shares = data.X, data.y, data.weights / data.weights.sum()
    trend = shares * np.abs(y) @ X
    spread = np.maximum(X @ trend, 0.1 * trend[0] + 1e-12)
    half = np.minimum(GRID, 1 - GRID) / 2
    below, at, above = np.quantile((y / spread)[data.slots()], [GRID - half, GRID, GRID + half])
    simple, sparsity = np.outer(trend, at), (above - below) / (2 * half)
    newton = np.linalg.solve(X.T * (shares / spread) @ X, X.T * shares)
    X, y, newton, own = (x.astype(np.float32) for x in (X, y[:, None], newton, simple))
    for k in range(_NUM_REFINEMENTS):
        own += newton @ (GRID - (y <= X @ own)) * sparsity * 2 / (k + 2)
    rows = data.weights.sum() * GRID * (1 - GRID)
    return simple + (own - simple) * rows / (rows + _TAIL_ROWS * X.shape[1])
