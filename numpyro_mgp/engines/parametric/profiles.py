"""How far the posterior is from the Gaussian that score steps take it for.

Each parameter has a line through the mode, along which the others follow it by their
regression on it. If the posterior is Gaussian, its density on that line is the parameter's
marginal, so a few evaluations show where the 95% interval really ends. Distances are in
the engine's own SDs.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtri

from numpyro_mgp.compute.batching import chunk_size, chunks, concatenate, map_batch
from numpyro_mgp.compute.runtime import call_compiled, float_dtype, jit, parallel_map
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.engines.parametric.mode_finder import LogPosterior
from numpyro_mgp.engines.parametric.score_steps import ScoreState

# The most that an end of a 95% interval may be off, in SDs; the interval then still holds
# 88% of the posterior. The log rate of k events is off by about 1.3/√k, so four events
# pass and three do not; nor does the scale of fewer than about eight Normal rows.
TOLERANCE = 0.75
LEVELS = np.array([0.025, 0.5, 0.975])
GAUSSIAN = ndtri(LEVELS)

# A Gaussian has √(2 × fall in log density) = distance. A line that is within this share of
# that is off by under half the tolerance, and is not followed further.
_STRAIGHT = 0.1
_RADII = np.array([1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 32])
# Between the expected and the observed curvature, a wrong model can put any ratio. That
# excuses a line's width only if the data set it: over one SD the log prior must change by
# under half of the 0.5 that the posterior does. Nor is a ratio beyond the radii's reach.
_WEAK_PRIOR, _LEAST_WIDTH = 0.25, 1 / 8
# Pairs of gradients: to see that no tilt is needed, for a bag, and for the data's own tilt.
_FEW_PAIRS, _BAG_PAIRS, _MANY_PAIRS = 2, 16, 32


@dataclass(frozen=True)
class Profiles:
    """The posterior of the data, or of one bag, around its mode."""

    density: LogPosterior
    state: ScoreState
    num_rows: int

    def quantiles(self, parameters: np.ndarray) -> np.ndarray:
        """By (parameter, level), to be set beside `GAUSSIAN`."""
        root = self.state.root.astype(float)
        lines = root[parameters] @ root.T / standard_deviations(self.state)[parameters, None]
        top, top_prior, _ = self._evaluate(np.zeros((1, len(root))))

        def follow(which: np.ndarray, radii: Tree) -> tuple[np.ndarray, np.ndarray]:
            """√(2 × fall) and the change in the log prior, by (line, side, radius)."""
            steps = np.multiply.outer([-1, 1], radii)[..., None] * lines[which, None, None]
            total, prior, _ = self._evaluate(steps.reshape(-1, len(root)))
            fall = np.nan_to_num(top - total, nan=np.inf, posinf=np.inf).clip(0, 1e6)
            shape = steps.shape[:3]
            return np.sqrt(2 * fall).reshape(shape), np.abs(prior - top_prior).reshape(shape)

        result, bent = np.tile(GAUSSIAN, (len(lines), 1)), np.arange(len(lines))
        near, prior = follow(bent, [2])
        bent = bent[np.abs(near / 2 - 1).max((1, 2)) > _STRAIGHT]
        if len(bent):  # a line may be Gaussian at another width
            slopes = np.concatenate([near[bent] / 2, follow(bent, [4])[0] / 4], 2)
            middle = slopes.mean((1, 2))
            is_straight = np.ptp(slopes, (1, 2)) < _STRAIGHT * middle
            is_weak = prior[bent].max((1, 2)) < 2 * _WEAK_PRIOR
            bent = bent[~(is_straight & is_weak & (middle < 1 / _LEAST_WIDTH))]
        for line in bent:
            (roots,), (prior,) = follow(line[None], _RADII)
            result[line] = _quantiles(roots, prior[:, _RADII == 1].max() < _WEAK_PRIOR)
        return result

    def tilt(self) -> np.ndarray:
        """The slope that moves the mode to the posterior's mean, or zeros if they are close.

        A scale that p parameters share has a joint mode about p/√(2n) SDs below its
        marginal posterior, which no line through that mode shows. The mean gradient over
        the Gaussian does, and for a Normal regression gives the divisor n − p.
        """
        root, rng = self.state.root.astype(float), np.random.default_rng(0)
        for count, limit in ((_FEW_PAIRS, TOLERANCE / 3), (_MANY_PAIRS, TOLERANCE)):
            slope = self._mean_gradient(rng, count)
            shifts = np.abs(root @ (slope @ root)) / standard_deviations(self.state)
            if not shifts.max() > limit or not np.isfinite(slope).all():
                return np.zeros(len(root))
        return slope

    def mean(self, rng: np.random.Generator) -> np.ndarray:
        """From the mode of a tilted bag, a Newton step for the slope that it needs itself."""
        slope = self._mean_gradient(rng, _BAG_PAIRS) - self.density.tilt
        position, root = self.state
        return position + (root @ (slope @ root)).astype(position.dtype)

    def _mean_gradient(self, rng: np.random.Generator, num_pairs: int) -> np.ndarray:
        """Opposite pairs cancel its linear part, and signs make its squares exact."""
        steps = rng.choice([-1.0, 1.0], (num_pairs, len(self.state.root))) @ self.state.root.T
        return self._evaluate(np.concatenate([steps, -steps]))[2].mean(0, float)

    def _evaluate(self, steps: np.ndarray) -> Tree:
        """The log density, the log prior and the gradient, at these steps from the mode."""
        points = (self.state.position + steps).astype(float_dtype())
        size = min(chunk_size(64 * max(self.num_rows, points.shape[1])), 32)

        def batch(places: np.ndarray) -> Tree:
            return call_compiled(_evaluate_all, self.density, points[places])

        results = concatenate(parallel_map(batch, chunks(len(points), size)))
        return tuple(x[: len(points)] for x in results)


@jit
def _evaluate_all(density: LogPosterior, points: jax.Array) -> Tree:
    def one(point: jax.Array) -> Tree:
        value, gradient = jax.value_and_grad(density)(point)
        return value, density.log_prior(point), gradient

    return map_batch(one, jnp.asarray(points))


def _quantiles(roots: np.ndarray, is_excused: bool) -> np.ndarray:
    """Of one line's density, from √(2 × fall) by (side, radius)."""
    # Never rising again leaves out a second mode, unless the valley before it is shallow.
    radii, roots = np.append(0, _RADII), np.maximum.accumulate(np.insert(roots, 0, 0, 1), 1)
    grid = np.interp(np.linspace(0, len(_RADII), 20 * len(_RADII)), range(len(radii)), radii)
    left, right = (np.exp(-(np.interp(grid, radii, side) ** 2) / 2) for side in roots)
    places, density = np.append(-grid[:0:-1], grid), np.append(left[:0:-1], right)
    mass = np.append(0, np.cumsum(np.diff(places) * (density[1:] + density[:-1])))
    quantiles = np.interp(LEVELS * mass[-1], mass, places)
    if not is_excused:
        return quantiles
    # The widest reading of the observed SD, since a kink narrows the peak, and a curved
    # ridge, which must not be excused, narrows the tails.
    falls = np.array([0.5, 1, 1.5, 2])
    width = np.max(np.mean([np.interp(falls, side, radii) for side in roots], 0) / falls)
    return min(quantiles, quantiles / max(width, _LEAST_WIDTH), key=errors)


def standard_deviations(state: ScoreState) -> np.ndarray:
    return np.linalg.norm(state.root.astype(float), axis=-1)


def errors(quantiles: np.ndarray) -> np.ndarray:
    """How far the worse end of each interval is off."""
    return np.abs(quantiles - GAUSSIAN)[..., ::2].max(-1)


def pooled_errors(
    draws: np.ndarray, modes: np.ndarray, sds: np.ndarray, quantiles: np.ndarray
) -> np.ndarray:
    """The same for the intervals of a bagged fit, from arrays by bag.

    A few irregular bags leave the pooled interval alone. They can still spoil a mean or an SD,
    so the error is infinite if one gave a draw that its own posterior and the pooled interval
    both miss by that interval's whole width.
    """
    scores, result = ndtri((np.arange(200) + 0.5) / 200), np.zeros(modes.shape[1])
    irregular = errors(quantiles) > TOLERANCE
    for j in np.flatnonzero(irregular.any(0)):
        mode, sd = modes[:, j, None], sds[:, j, None]
        low, median, high = mode + sd * quantiles[:, j].T[..., None]
        bent = median + scores * np.where(scores < 0, median - low, high - median) / GAUSSIAN[-1]
        ours, true = np.quantile([mode + sd * scores, bent], LEVELS[::2], (1, 2)).T
        width, own = ours[1] - ours[0], draws[..., j]
        beyond = np.maximum(np.minimum(low, true[0]) - own, own - np.maximum(high, true[1]))
        is_wild = beyond[irregular[:, j]].max() > width
        result[j] = np.inf if is_wild else np.abs(ours - true).max() * np.ptp(GAUSSIAN) / width
    return result
