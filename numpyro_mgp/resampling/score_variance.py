"""The variance of a total score under a design, with no resampling."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.ndimage import uniform_filter1d

from numpyro_mgp.resampling.units import Units


def score_variance(
    units: Units, owners: Sequence[np.ndarray], halves: Sequence[np.ndarray]
) -> np.ndarray:
    """Noise in the scores is independent between two ``halves``, so it cancels in their product.

    Args:
        owners: for each way of the units, each term's unit in it.
        halves: two estimates of the scores, by (term, parameter).
    """
    used = np.max(owners, 0) >= 0
    owners, halves = [x[used] for x in owners], [x[used] for x in halves]
    if units.second is None:
        return _product(*(_independent(units, _sums(owners[0], x, units.count)) for x in halves))
    # Cameron, Gelbach and Miller's estimate: both ways count a cell's own variance. What the
    # clusters add to that is a variance too, so its negative eigenvalues are noise.
    halves = [x - x.mean(0) for x in halves]
    cells = pd.factorize(np.min(owners, 0) * units.count + np.max(owners, 0))[0]
    own = _product(*(_sums(cells, x, cells.max() + 1) for x in halves))
    both = _product(
        *(_sums(owners[0], x, units.count) + _sums(owners[1], x, units.count) for x in halves)
    )
    values, vectors = np.linalg.eigh(both - 2 * own)
    return own + vectors * values.clip(0) @ vectors.T


def _independent(units: Units, by_unit: np.ndarray) -> np.ndarray:
    """Vectors whose Gram matrix is the variance of the total."""
    counts, length = units.frequencies[:, None], units.block_size or 1
    means = _sums(units.strata, by_unit, len(units.stratum_sizes)) / units.stratum_sizes[:, None]
    centred = (by_unit - counts * means[units.strata]) / np.sqrt(np.maximum(counts, 1))
    return np.sqrt(length) * uniform_filter1d(centred, length, axis=0, mode="wrap")


def _sums(owners: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    places = owners, np.arange(len(owners))
    return sparse.csr_array((np.ones(len(owners)), places), (count, len(owners))) @ values


def _product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first.T @ second + second.T @ first) / 2
