"""Quantile curves on a grid of levels, and the copula steps that move them.

A curve has a row for each coefficient and a column for each level. It is in whitened
units, so float32 is enough, and twice as fast.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.special import ndtri

from numpyro_mgp.compute.trees import Tree

NUM_CELLS = 200
GRID = (np.arange(1, NUM_CELLS) / NUM_CELLS).astype(np.float32)
# The learning rate a, for a residual SD of 1: the inverse density of such a uniform law.
RATE = 12**0.5


def normal_scores(levels: np.ndarray) -> np.ndarray:
    """Φ⁻¹(level)/√2, as ``erf`` takes it."""
    return (ndtri(np.clip(levels.astype(float), 1e-6, 1 - 1e-6)) / 2**0.5).astype(np.float32)


_SCORES = normal_scores(GRID)
_NODES = normal_scores((np.arange(2 * NUM_CELLS) + 0.5) / (2 * NUM_CELLS))


def innovation(score: Tree, bandwidth: Tree, step: Tree) -> jax.Array:
    """u − H_ρ(u, v) at every level u, with ρ² = 1 − c/√step and score = Φ⁻¹(v)/√2."""
    gap = jnp.asarray(bandwidth * lax.rsqrt(step), np.float32)[..., None]
    centre = jnp.sqrt(1 - gap) * jnp.asarray(score, np.float32)[..., None]
    return -0.5 * lax.erf((_SCORES - centre) * lax.rsqrt(gap)) + (GRID - 0.5)


def remainder(
    rng_key: jax.Array, size: int, bandwidth: Tree, seen: Tree, num_steps: float, frozen: bool
) -> jax.Array:
    """``size`` Gaussian curves with the covariance of the next ``num_steps`` steps.

    That is a² Σ Cov(innovation_i)/(i + 1)². The sum is an integral over t = 1/(i + 1),
    smooth in t^¼, and the covariance an integral over v.
    """
    first, last = (seen + 1.5) ** -0.25, (seen + num_steps + 1.5) ** -0.25
    nodes, weights = np.polynomial.legendre.leggauss(3)
    roots = last + (first - last) * (nodes + 1) / 2
    variances = 2 * (first - last) * weights * roots**3
    steps = jnp.full(3, seen + 1) if frozen else roots**-4 - 1
    basis = innovation(_NODES, bandwidth, steps[:, None])
    basis *= jnp.sqrt(RATE**2 * variances / len(_NODES)).astype(np.float32)[:, None, None]
    basis = basis.reshape(-1, len(GRID))
    covariance = (basis.T @ basis).astype(float)
    # Smooth curves leave the covariance singular, to within the rounding of float32.
    root = jnp.linalg.cholesky(covariance + 3e-7 * covariance.trace() * np.eye(len(GRID)))
    return jax.random.normal(rng_key, (size, len(GRID)), np.float32) @ root.T.astype(np.float32)


def at_levels(curves: Tree, levels: Tree) -> Tree:
    """Interpolate along the last axis. Beyond the grid, a curve is flat."""
    place = (levels * NUM_CELLS - 1).clip(0, len(GRID) - 1)
    below = place.astype(np.int32).clip(0, len(GRID) - 2)
    return curves[..., below] + (place - below) * (curves[..., below + 1] - curves[..., below])
