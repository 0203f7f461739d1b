"""Fit a quantile curve by running its recursion over many orderings of the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_mgp.compute.batching import chunks, concatenate
from numpyro_mgp.compute.runtime import call_compiled, jit
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.engines.quantile.curves import GRID, NUM_CELLS, RATE, innovation, normal_scores
from numpyro_mgp.engines.quantile.whitening import Whitened

MAX_NOISE = 0.15  # of the posterior SD
_BANDWIDTHS = np.arange(1, 20) / 20
_BATCH = 32
_MIN_BATCHES, _MAX_BATCHES = 4, 128
_DAMPING = 5.0  # a fitted start's effective sample size, for each unit of a row's leverage


@dataclass(frozen=True)
class Recursion:
    """A ``crude`` start takes the published steps: undamped, and sorted if it is one curve."""

    data: Whitened
    start: np.ndarray
    crude: bool

    def stratified(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Rows by (ordering, step). Each ordering is random, but at every step they hold
        evenly spaced residuals between them, which cancels most of their noise.
        """
        n = self.data.length
        shifts = ((np.arange(count) + rng.random()) * n / count).astype(int)
        return self.data.slots(rng.random())[(shifts[:, None] + rng.permutation(n)) % n]

    def independent(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return np.concatenate([self.stratified(rng, 1) for _ in range(count)])

    def run(self, rows: np.ndarray, bandwidths: Tree, scored: bool = False) -> Tree:
        """Each ordering's last curve and, if ``scored``, its log predictive density."""
        bandwidths = np.broadcast_to(bandwidths, len(rows)).astype(np.float32)
        padding = self.data.length - len(self.data.y)
        table = np.pad(np.column_stack([self.data.X, self.data.y]), ((0, padding), (0, 0)))
        shared = table.astype(np.float32), self.start.astype(np.float32)
        parts = [
            call_compiled(_passes, *shared, rows[i].T, bandwidths[i], scored, self.crude)
            for i in chunks(len(rows), _BATCH)
        ]
        return tuple(x[: len(rows)] for x in concatenate(parts))

    def tune(self, rows: np.ndarray) -> tuple[float, np.ndarray]:
        """The bandwidth c that predicts best along these orderings, and its mean curve."""
        every = np.tile(rows, (len(_BANDWIDTHS), 1)), np.repeat(_BANDWIDTHS, len(rows))
        curves, scores = (
            x.reshape(-1, len(rows), *x.shape[1:]).mean(1) for x in self.run(*every, scored=True)
        )
        return _BANDWIDTHS[scores.argmax()], curves[scores.argmax()]

    def average(
        self, rng: np.random.Generator, bandwidth: float, measure: Callable[[np.ndarray], Tree]
    ) -> tuple[np.ndarray, int, float]:
        """The mean curve, the orderings used and the largest standard error of ``measure``.

        Orderings are added until that is below `MAX_NOISE`.
        """
        curves: list[np.ndarray] = []
        values, noise = [], np.inf
        while noise > MAX_NOISE and len(curves) < _MAX_BATCHES:
            curves.append(self.run(self.stratified(rng, _BATCH), bandwidth)[0].mean(0))
            values.append(measure(curves[-1]))
            if len(curves) >= _MIN_BATCHES:
                noise = np.std(values, 0, ddof=1).max() / np.sqrt(len(values))
        return np.mean(curves, 0), len(curves) * _BATCH, noise


@partial(jit, static_argnames="crude")
def _passes(
    table: Tree, start: Tree, rows: Tree, bandwidths: Tree, scored: Tree, crude: bool
) -> Tree:
    # An outcome's level, by its cell of the curve. Midpoints keep the outer cells unbiased.
    cells = np.arange(NUM_CELLS)
    scores = jnp.asarray(normal_scores(cells / len(GRID) if crude else (cells + 0.5) / NUM_CELLS))

    def step(carry: Tree, rows: jax.Array) -> Tree:
        curves, total, count = carry
        *x, y = table[rows].T[..., None]
        predicted = reduce(jnp.add, (a * b for a, b in zip(curves, x, strict=True)))
        below = jnp.sum(predicted <= y, -1, dtype=np.int32)
        i = count + (0 if crude else _DAMPING) * sum(a[:, 0] ** 2 for a in x)
        move = innovation(scores[below], bandwidths, i)
        curves += jnp.stack(x) * (RATE / (i + 1))[:, None] * move
        total = lax.cond(scored, lambda: total + _log_density(predicted, y, below), lambda: total)
        if crude and len(curves) == 1:  # sorting is slow, and only early steps need it
            crossed = jnp.any(curves[..., 1:] < curves[..., :-1])
            curves = lax.cond(crossed, partial(jnp.sort, stable=False), lambda x: x, curves)
        return (curves, total, count + 1), None

    first = jnp.repeat(start[:, None], len(bandwidths), 1), 0 * bandwidths, np.float32(1)
    curves, total, _ = lax.scan(step, first, rows)[0]
    return curves.swapaxes(0, 1), total


def _log_density(predicted: jax.Array, y: jax.Array, below: jax.Array) -> jax.Array:
    """Minus the log slope of the sorted curve at y, from the four values around it."""

    def under(limit: jax.Array, compare: Tree) -> jax.Array:
        return jnp.where(compare(predicted, limit), predicted, -np.inf).max(-1, keepdims=True)

    def over(limit: jax.Array) -> jax.Array:
        return jnp.where(predicted > limit, predicted, np.inf).min(-1, keepdims=True)

    low, high = under(y, jnp.less_equal), over(y)
    behind, here, ahead = (
        x[:, 0] for x in (low - under(low, jnp.less), high - low, over(high) - high)
    )
    share = below.astype(np.float32) / len(GRID)
    gap = jnp.where(jnp.isfinite(behind), (1 - share) * behind + share * here, here)
    gap = jnp.select([below == 0, below == len(GRID)], [ahead, behind], gap)
    # Tied outcomes leave no gap, or no neighbour.
    return -jnp.log(jnp.where(jnp.isfinite(gap), jnp.maximum(gap, 1e-7), 1e-7) * (len(GRID) + 1))
