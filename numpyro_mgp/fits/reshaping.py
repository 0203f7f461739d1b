"""Move draws until their marginals are the wanted ones, without tearing them apart."""

import numpy as np
from scipy.special import ndtr, stdtrit

from numpyro_mgp.fits.ranks import arranged, normal_quantiles

_SWEEPS = 4
# Student's tails stop growing at the 99% interval, so that means and SDs stay finite.
_GRID = np.linspace(0.01, 2.576, 40)


def student_factors(df: np.ndarray, count: int) -> np.ndarray:
    """By (df, sorted draw): Student's quantiles over the Normal's."""
    hats = [np.interp(np.abs(normal_quantiles(count)), _GRID, x) for x in np.eye(len(_GRID))]
    return np.exp(np.log(stdtrit(df[:, None], ndtr(_GRID)) / _GRID) @ np.array(hats))


def reshaped(
    x: np.ndarray,
    principal: np.ndarray,
    along: np.ndarray,
    axes: np.ndarray,
    targets: np.ndarray,
    moved: np.ndarray | slice = slice(None),
) -> np.ndarray:
    """Draws whose contrasts have about, and whose parameters have just, the wanted marginals.

    Args:
        x: by (draw, coordinate).
        principal: orthonormal rows, along which the wanted covariance is diagonal.
        axes: the parameters are ``x @ axes.T``.
        along, targets: the sorted draws that each row of those two should have.
        moved: the parameters that need their marginals.
    """
    x = arranged(along, np.argsort(principal @ x.T)).T @ principal
    covariance = np.atleast_2d(np.cov(x.T))
    followers = axes @ covariance / np.sum(axes @ covariance * axes, 1, keepdims=True)
    # The others follow each parameter by their regression on it, which spares any contrast
    # that is far tighter than its terms, as a fitted mean is with a covariate in years.
    for j in np.tile(np.arange(len(axes))[moved], _SWEEPS):
        values = x @ axes[j]
        x += np.outer(arranged(targets[j], np.argsort(values)) - values, followers[j])
    # Then each goes the rest of the way alone, as far as such contrasts leave it room.
    values, inverse = axes @ x.T, np.linalg.inv(axes)
    gaps = np.zeros_like(values)
    gaps[moved] = (arranged(targets, np.argsort(values)) - values)[moved]
    room = 0.03 * np.sum(inverse * np.linalg.solve(covariance, inverse), 0) ** -0.5
    sizes = np.sqrt(np.mean(gaps**2, 1))
    return x + (inverse @ (gaps * (room / np.maximum(sizes, room))[:, None])).T
