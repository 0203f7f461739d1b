"""Whether resampling would leave some parameter with no data."""

import numpy as np

from numpyro_mgp.errors import check_memory
from numpyro_mgp.resampling.bags import Bags

_TRIALS = 500
_NEVER_MISSED = 20  # units, all of which a resample leaves out twice in 10⁹ times
# A direction that rests on so few units that a resample can miss them all gives
# those units far more leverage than this.
_HIGH_LEVERAGE = 0.01


def is_crowded(num_parameters: int, num_outcomes: int, bags: Bags) -> bool:
    """Whether the parameters number half the outcomes in a bag."""
    outcomes = max(num_outcomes, bags.units.sample_size)
    return num_parameters >= outcomes * min(bags.fraction, 1) / 2


def starved_column(
    jacobian: np.ndarray, owners: np.ndarray, bags: Bags, rows: np.ndarray | None = None
) -> int | None:
    """A parameter that the data inform but some of these bags would not.

    Args:
        jacobian: of the outcomes' terms by the parameters, or a design matrix.
        owners, rows: each term's unit and row. By default there is one term for each row.
    """
    if is_crowded(jacobian.shape[1], len(jacobian), bags):
        return 0
    jacobian = jacobian.copy()
    values, vectors = spectrum(jacobian)
    # Directions close to rounding error cannot be told from absent ones.
    keep = values > 1e-9 * values[-1]
    directions = vectors[:, keep] / np.sqrt(values[keep])
    basis = jacobian @ directions
    rows, second = np.arange(len(owners)) if rows is None else rows, bags.units.second
    ways, squares = [owners] if second is None else [owners, second[rows]], np.sum(basis**2, axis=1)
    fragile = np.any([np.bincount(x, squares)[x] > _HIGH_LEVERAGE for x in ways], 0)
    basis, owners, rows = basis[fragile], owners[fragile], rows[fragile]
    share, turn = np.linalg.eigh(basis.T @ basis)
    turn = turn[:, share > 1 - 1e-6]  # where all the information is on those units
    basis = basis @ turn
    if not turn.size or (second is None and _is_spread_out(basis, owners, bags)):
        return None
    for trial in range(_TRIALS):
        drawn = basis[bags.rows(trial)[rows] > 0]
        gram = drawn.T @ drawn
        try:
            np.linalg.cholesky(gram - 1e-7 * np.eye(len(gram)))
        except np.linalg.LinAlgError:
            lost = directions @ turn @ np.linalg.eigh(gram)[1][:, 0]
            return int(np.argmax(np.abs(lost)))
    return None


def _is_spread_out(basis: np.ndarray, owners: np.ndarray, bags: Bags) -> bool:
    """Whether every direction rests on more units than a resample could miss.

    If one rests on a set of terms, their block of the hat matrix has an eigenvalue of 1,
    and by Gershgorin's theorem one of its rows sums to at least that.
    """
    missable = _NEVER_MISSED * (bags.units.block_size or 1) / min(bags.fraction, 1)
    count = int(missable * np.bincount(owners).max())
    if count >= len(basis):
        return False
    for rows in np.array_split(basis, len(basis) // 500 + 1):
        if np.partition(np.abs(rows @ basis.T), -count)[:, -count:].sum(1).max() > 0.99:
            return False
    return True


def spectrum(jacobian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenpairs of a Jacobian's Gram matrix, with rounding error set to zero.

    The Jacobian is rescaled in place, so that units and residuals do not matter.
    """
    check_memory(16 * jacobian.size, "Checking the model", "Use fewer rows or parameters.")
    for axis in (0, 1, 0):
        norms = np.abs(jacobian).max(axis, keepdims=True)
        jacobian /= np.where(norms > 0, norms, 1)
    wide = jacobian.astype(float)
    values, vectors = np.linalg.eigh(wide.T @ wide)
    noise = (10 * np.finfo(np.float32).eps) ** 2 * values[-1]
    return np.where(values > noise, values, 0), vectors
