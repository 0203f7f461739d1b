"""Many small integrals at once, by adaptive Gauss–Hermite quadrature.

A point has the shape (dimension, integral), and an integrand maps it to the log of each
integral's function. The matrices are so small that sums over their axes beat LAPACK.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_mgp.compute.trees import Array, Tree

Integrand: TypeAlias = Callable[[jax.Array], jax.Array]

MAX_STEPS = 60
_NEAR = 0.01  # a squared distance from the mode, in SDs, that one more Newton step removes
_PROPOSAL_SCALE = 0.65  # of a logistic law, which is then a little wider than a standard Normal


class Cubature(NamedTuple):
    """For integrals over a standard coordinate z."""

    nodes: Array  # by (node, dimension)
    log_weights: Array

    @classmethod
    def gauss_hermite(cls, order: int, dimension: int) -> "Cubature":
        line, weights = np.polynomial.hermite_e.hermegauss(order)
        grid = np.array(list(product(range(order), repeat=dimension)))
        return cls(line[grid], (np.log(weights) + line**2 / 2)[grid].sum(1))


class Peaks(NamedTuple):
    """Each integrand's Gaussian approximation: the law of mode + root @ z."""

    mode: Array
    root: Array  # triangular, by (dimension, dimension, integral)

    def at(self, z: Array) -> jax.Array:
        return jnp.sum(self.root * z, 1) + self.mode

    def log_integrals(self, integrand: Integrand, rule: Cubature) -> jax.Array:
        heights = jax.vmap(lambda z: integrand(self.at(z[:, None])))(rule.nodes)
        # A far node may overflow, where the function has no mass.
        heights = jnp.where(jnp.isnan(heights), -jnp.inf, heights) + rule.log_weights[:, None]
        return jax.nn.logsumexp(heights, 0) + jnp.log(jnp.diagonal(self.root)).sum(1)

    def draw(self, key: jax.Array, integrand: Integrand, num_steps: int) -> jax.Array:
        """From the Gaussian, corrected by steps of independence Metropolis–Hastings."""

        def log_weight(z: jax.Array) -> jax.Array:
            proposal = jax.scipy.stats.logistic.logpdf(z / _PROPOSAL_SCALE).sum(0)
            return jnp.nan_to_num(integrand(self.at(z)) - proposal, nan=-jnp.inf)

        def step(state: Tree, key: jax.Array) -> Tree:
            noise = jax.random.uniform(key, (len(self.mode) + 1, self.mode.shape[1]), minval=1e-7)
            z = _PROPOSAL_SCALE * jax.scipy.special.logit(noise[1:])
            weight = log_weight(z)
            return _where(jnp.log(noise[0]) < weight - state[1], (z, weight), state), None

        keys = jax.random.split(key, num_steps + 1)
        z = jax.random.normal(keys[0], self.mode.shape)
        return self.at(lax.scan(step, (z, log_weight(z)), keys[1:])[0][0] if num_steps else z)


class _Expansion(NamedTuple):
    peaks: Peaks  # around the point itself
    height: Array
    newton: Array  # the step to the mode, in z


def find_peaks(integrand: Integrand, start: jax.Array, max_steps: int | jax.Array) -> Peaks:
    """By Newton's method, whose first step is exact for a Gaussian."""

    def gradient(point: jax.Array) -> Tree:
        heights, pull = jax.vjp(integrand, point)
        return pull(jnp.ones_like(heights))[0], heights

    def expand(point: jax.Array) -> _Expansion:
        slope, curve, heights = jax.linearize(gradient, point, has_aux=True)
        # The integrals are separate, so one product gives a column of every Hessian.
        axes = jnp.eye(len(point))[..., None] * jnp.ones(point.shape[1])
        root = _inverse_root(-jax.vmap(curve)(axes))
        return _Expansion(Peaks(point, root), heights, (root * slope[:, None]).sum(0))

    def step(carry: Tree) -> Tree:
        best, length, count = carry
        new = expand(best.peaks.at(length * best.newton))
        slack = 8 * jnp.finfo(start.dtype).eps * jnp.abs(new.height)
        rose = (new.height + slack >= best.height) & jnp.isfinite(new.newton).all(0)
        length = jnp.where(rose, jnp.minimum(4 * length, 1), length / 4)
        return _where(rose, new, best), length, count + 1

    def searching(carry: Tree) -> jax.Array:
        best, _, count = carry
        is_far = (best.newton**2).sum(0) > _NEAR
        return (count == 0) | (is_far.any() & (count < max_steps))

    if isinstance(max_steps, int) and max_steps == 1:
        best = expand(start)
    else:
        ones, root = jnp.ones(start.shape[1]), jnp.zeros(start.shape[:1] + start.shape)
        blank = _Expansion(Peaks(start, root), -jnp.inf * ones, jnp.zeros_like(start))
        best = lax.while_loop(searching, step, (blank, ones, 0))[0]
    return best.peaks._replace(mode=best.peaks.at(best.newton))


def _where(condition: jax.Array, chosen: Tree, other: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def _inverse_root(precision: jax.Array) -> jax.Array:
    """By Gram–Schmidt. Curvature of the wrong sign counts by its size, so steps go uphill."""
    columns: list[jax.Array] = []
    for axis, row in zip(jnp.eye(len(precision)), precision, strict=True):
        column = axis[:, None] - sum(x * (x * row).sum(0) for x in columns)
        columns.append(column * lax.rsqrt(jnp.maximum(jnp.abs((column * row).sum(0)), 1e-20)))
    return jnp.stack(columns, 1)
