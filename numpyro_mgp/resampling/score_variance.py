"""The variance of a total score under a design, with no resampling."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.ndimage import uniform_filter1d

from numpyro_mgp.resampling.units import Units


def score_variance(
    units: Units, owners: Sequence[np.ndarray], halves: Sequence[np.ndarray]
) -> np.ndarray:
    """Noise in the scores is independent between two ``halves``, so it cancels in their product.

    Args:
        owners: for each way of two-way clusters, each cell's cluster.
        halves: one or two estimates of the scores, by (unit or cell, parameter).
    """
    if units.second is None:
        return _product([_independent(units, x) for x in halves])
    # Cameron, Gelbach and Miller's estimate: both ways count a cell's own variance. What the
    # clusters add to that is a variance too, so its negative eigenvalues are noise.
    halves = [x - x.mean(0) for x in halves]
    own = _product(halves)
    both = _product([centred_scores(units, by_cluster(units, owners, x))[0] for x in halves])
    values, vectors = np.linalg.eigh(both - 2 * own)
    return own + vectors * values.clip(0) @ vectors.T


def centred_scores(units: Units, by_unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Vectors whose Gram matrix is unbiased for the variance of the total, and strata's means."""
    counts, sizes = units.frequencies, units.stratum_sizes
    means = _sums(units.strata, by_unit, len(sizes)) / np.maximum(sizes, 1)[:, None]
    scales = np.sqrt((sizes / np.maximum(sizes - 1, 1))[units.strata] / np.maximum(counts, 1))
    centred = means.astype(by_unit.dtype)[units.strata]
    centred *= -counts[:, None]
    centred += by_unit
    centred *= scales[:, None]
    return centred, means


def by_cluster(units: Units, owners: Sequence[np.ndarray], by_cell: np.ndarray) -> np.ndarray:
    return _sums(owners[0], by_cell, units.count) + _sums(owners[1], by_cell, units.count)


def _sums(owners: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    places = owners, np.arange(len(owners))
    return (
        sparse.csr_array((np.ones(len(owners), values.dtype), places), (count, len(owners)))
        @ values
    )


def _independent(units: Units, by_unit: np.ndarray) -> np.ndarray:
    centred, length = centred_scores(units, by_unit)[0], units.block_size or 1
    if length == 1:
        return centred
    # Centring takes one block's variance away, and not just one row's.
    scale = np.sqrt(length * (units.count - 1) / (units.count - length))
    return scale * uniform_filter1d(centred, length, axis=0, mode="wrap")


def _product(halves: Sequence[np.ndarray]) -> np.ndarray:
    product = (halves[0].T @ halves[-1]).astype(float)
    return (product + product.T) / 2
