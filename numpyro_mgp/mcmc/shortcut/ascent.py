"""BFGS for many starts at once, stepped on the host so that it compiles nothing of its own."""

from dataclasses import replace

import numpy as np

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.mcmc.shortcut.frames import Frames

_MAX_STEPS = 500
_TOLERANCE = 1e-3
_ARMIJO = 1e-4
_MAX_GROWTH = 10.0
_GAIN = 0.1  # in the log density, since a search last stalled


def at_mode(frames: Frames) -> Frames:
    """The frames at the modes that their centres lead to, with the search's own scales."""
    z, inverses = ascend(frames, np.zeros_like(frames.centre), _TOLERANCE)
    variances, axes = np.linalg.eigh(np.nan_to_num(inverses, posinf=0, neginf=0))
    turn = axes * np.sqrt(np.abs(variances))[:, None] @ axes.mT
    return replace(frames.moved(z), root=frames.root @ turn)


def ascend(
    frames: Frames, starts: np.ndarray, tolerance: float, homing: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Where each search ends, and its estimate of the covariance there, both in its frame.

    It stops once its step promises a squared distance under ``tolerance``, and callers judge
    where it has got to.

    Args:
        homing: the frames are at a mode, and the question is whether the starts lead there. A
            search then stops within one SD of it. No step covers over half of the way, so as
            not to leap another mode, and one that stalls tries again along the line to it.
    """
    count, size = starts.shape

    def evaluate(which: np.ndarray, z: np.ndarray) -> list[np.ndarray]:
        return [x[:, 0] for x in frames[which].slopes(z[:, None])]

    z, lengths, stalled_at = starts.copy(), np.ones(count), np.full(count, -np.inf)
    values, slopes = evaluate(np.arange(count), z)
    inverses = np.tile(np.eye(size), (count, 1, 1))
    for _ in range(_MAX_STEPS):
        reach = np.linalg.norm(z, axis=1) / 2 if homing else np.full(count, np.inf)
        steps = np.einsum("ijk,ik->ij", inverses, slopes)
        lengths = np.minimum(lengths, reach / np.linalg.norm(steps, axis=1))
        promised = lengths * np.sum(steps * slopes, 1)
        is_rising = promised > tolerance + 4 * np.finfo(float_dtype()).eps * np.abs(values)
        if homing and (again := ~is_rising & (values > stalled_at + _GAIN)).any():
            far = z[again] / np.sqrt(np.abs(np.sum(z * slopes, 1, keepdims=True)))[again]
            inverses[again] = np.eye(size) + far[:, :, None] * far[:, None, :]
            stalled_at[again], lengths[again] = values[again], 1
            continue
        if not len(active := np.flatnonzero(is_rising & (reach > 0.5))):
            break
        moves = lengths[active, None] * steps[active]
        new_values, new_slopes = evaluate(active, z[active] + moves)
        gains = (new_values - values[active]) / promised[active]
        # The top of the parabola through both values, if the step is to be tried again.
        lengths[active] *= np.clip(0.5 / (1 - gains), 0.1, 0.5)
        taken = active[good := gains > _ARMIJO]
        inverses[taken] = _updated(inverses[taken], moves[good], slopes[taken] - new_slopes[good])
        z[taken] += moves[good]
        values[taken], slopes[taken], lengths[taken] = new_values[good], new_slopes[good], 1
    return z + np.nan_to_num((~is_rising * lengths)[:, None] * steps), inverses


def _updated(inverses: np.ndarray, moves: np.ndarray, falls: np.ndarray) -> np.ndarray:
    """An estimate that is too small is first scaled up, as backtracking only shortens steps."""
    turned = np.einsum("ijk,ik->ij", inverses, falls)
    bend, spread = np.sum(moves * falls, 1), np.sum(turned * falls, 1)
    is_concave = (bend > 0) & (spread > 0)
    growth = np.where(is_concave, np.clip(bend / spread, 1, _MAX_GROWTH), 3)
    rho = np.where(is_concave, 1 / bend, 0)[:, None]
    half = rho * (moves * (1 + rho * (growth * spread)[:, None]) / 2 - growth[:, None] * turned)
    change = moves[:, :, None] * half[:, None, :]
    return growth[:, None, None] * inverses + change + change.swapaxes(1, 2)
