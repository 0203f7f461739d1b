"""Where a parametric path starts: the posterior mode, and the precision there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_mgp.compute.batching import chunk_size, map_batch, padded, stack
from numpyro_mgp.compute.minimise import descend, rounding
from numpyro_mgp.compute.runtime import call_compiled, float_dtype, jit
from numpyro_mgp.compute.seeds import Seed, as_key, key_data
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.engines.parametric.likelihood import BATCH, SiteLikelihood
from numpyro_mgp.engines.parametric.score_steps import ScoreState
from numpyro_mgp.resampling.units import Units
from numpyro_mgp.structure.density import Densities, Density

_MAX_ROUNDS = 30
_TOLERANCE = 0.002  # a squared distance from the mode, in posterior SDs
_KINK = 4  # the same for each parameter at a kink, where a bag may hold a row several times
_FAR = 1e6  # such a distance, for a point that is known to be no mode
_LEAST_RISE = 0.01  # of the loss, two SDs from a peak, where a Gaussian's is 2


class Mode(NamedTuple):
    state: ScoreState
    log_density: Tree
    decrement: Tree  # the squared distance, in posterior SDs, of a further Newton step
    least_eigenvalue: Tree  # of the precision, scaled to a unit diagonal
    is_peak: Tree  # a density that flattens out for ever has a small decrement too


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LogPosterior:
    """A bag's log density, plus the linear term that `Profiles.tilt` asks for."""

    density: Density
    prior: Program
    tilt: Tree
    origin: Tree

    def __call__(self, position: jax.Array) -> jax.Array:
        return self.density(position) + self.tilt @ (position - self.origin)

    def log_prior(self, position: jax.Array) -> jax.Array:
        return sum((x.sum() for x in self.prior(position).values()), jnp.zeros(()))

    def weighted(self, weights: Tree) -> "LogPosterior":
        return replace(self, density=replace(self.density, weights=weights))


@dataclass(frozen=True)
class ModeFinder:
    densities: Densities
    units: Units
    prior: Program
    outcomes: dict[str, SiteLikelihood]  # with none, the information is the observed one
    tilt: np.ndarray
    is_rough: bool = True  # until it is centred, a point within rounding of a mode will do

    @property
    def batch_size(self) -> int:
        widest = max(len(self.units.of_row), self.densities.probe.model.size**2)
        return min(chunk_size(4 * widest), 50)

    def centred_at(self, position: np.ndarray, tilt: np.ndarray | None = None) -> "ModeFinder":
        densities, tilt = self.densities.centred_at(position), self.tilt if tilt is None else tilt
        return replace(self, densities=densities, tilt=tilt, is_rough=False)

    def log_posterior(self, counts: np.ndarray) -> LogPosterior:
        density = self.densities(counts)
        assert isinstance(density, Density)
        tilt, origin = (x.astype(float_dtype()) for x in (self.tilt, self.densities.reference))
        return LogPosterior(density, self.prior, tilt, origin)

    def find(
        self,
        seeds: Sequence[Seed],
        counts: Sequence[np.ndarray],
        starts: Sequence[ScoreState],
        simulations: int,
    ) -> list[tuple[Mode, bool]]:
        """For up to ``batch_size`` bags, the last point reached and whether it is a mode.

        ``simulations`` is the number of outcomes for an information with no quadrature.
        """
        count, dtype = len(counts), float_dtype()
        keys = [key_data(seed.generator()) for seed in seeds]
        items = list(zip(counts, keys, starts, strict=True))
        table, keys, states = stack(padded(items, self.batch_size))
        posterior = self.log_posterior(table)
        shared = posterior.weighted({}), self.outcomes
        rounds = np.int32(-(-simulations // (BATCH * len(self.units.of_row))))
        weights = posterior.density.weights, self.units.to_rows(table).astype(dtype)
        states = jax.tree.map(lambda x: x.astype(dtype), states)
        active, results, before = np.arange(self.batch_size) < count, {}, -np.inf
        for _ in range(_MAX_ROUNDS):
            modes = call_compiled(_improve_all, shared, rounds, (active, weights, states, keys))
            finite = np.isfinite(modes.state.root).all((1, 2)) & np.isfinite(modes.decrement)
            # At a kink, as in a Laplace likelihood, the gradient never vanishes.
            stalled, before = modes.log_density <= before + _TOLERANCE, modes.log_density
            limit = np.where(stalled, _KINK * states.position.shape[1], _TOLERANCE)
            settled = modes.decrement < limit + self.is_rough * 2 * rounding(modes.log_density)
            settled &= finite & (modes.least_eigenvalue > 0.01)
            for i in np.flatnonzero(active).tolist():
                mode = jax.tree.map(itemgetter(i), modes)
                if not finite[i]:
                    mode = mode._replace(state=jax.tree.map(itemgetter(i), states))
                results[i] = mode, bool(settled[i] and mode.is_peak)
            active, states = active & finite & ~settled, modes.state
            if not active.any():
                break
        return [results[i] for i in range(count)]


@jit
def _improve_all(shared: Tree, rounds: jax.Array, batch: Tree) -> Mode:
    posterior, outcomes = shared

    def one(item: Tree) -> Mode:
        active, (site_weights, weights), state, key = item
        args = posterior.weighted(site_weights), outcomes, weights, state, key, rounds
        skipped = Mode(state, 0.0, 0.0, 0.0, False)
        return lax.cond(active, lambda: _improve(*args), lambda: skipped)

    return map_batch(one, batch)


def _improve(
    posterior: LogPosterior,
    outcomes: dict[str, SiteLikelihood],
    weights: jax.Array,
    state: ScoreState,
    key: jax.Array,
    rounds: jax.Array,
) -> Mode:
    """Optimise in the coordinates that ``state`` whitens, then whiten again.

    Working in those coordinates is what lets float32 cope with raw units.
    """

    def loss(z: jax.Array) -> jax.Array:
        return -posterior(state.position + state.root @ z)

    zero = jnp.zeros_like(state.position)
    z, after, gradient = descend(loss, zero, _TOLERANCE / 10)
    position = state.position + state.root @ z

    observed = posterior.log_prior if outcomes else posterior
    precision = -jax.hessian(lambda z: observed(position + state.root @ z))(zero)
    for site in outcomes.values():
        precision += _information(site, as_key(key), position, state.root, weights, rounds)

    # Far from the mode the precision may be singular or indefinite, yet still shows
    # the scale of each direction.
    scale = jnp.abs(jnp.diag(precision))
    scale = lax.rsqrt(jnp.where(scale > 0, scale, 1))
    values, vectors = jnp.linalg.eigh(precision * jnp.outer(scale, scale))
    # Rounding can rotate the eigenvectors at will, and leaves this symmetric root alone.
    turn = scale[:, None] * vectors * lax.rsqrt(jnp.maximum(jnp.abs(values), 1e-5)) @ vectors.T
    newton = -gradient @ turn + 1e-12
    decrement = jnp.sum(newton**2)
    # BFGS can stall at a kink or on a shoulder. The next round then starts from a better point.
    beyond = z + jnp.outer(jnp.array([1, 2]), turn @ newton) / jnp.sqrt(decrement)
    rises = jnp.nan_to_num(lax.map(loss, beyond) - after, nan=jnp.inf)
    is_stuck = rises.min() < -_LEAST_RISE
    position = jnp.where(is_stuck, state.position + state.root @ beyond[rises.argmin()], position)
    whitened, decrement = ScoreState(position, state.root @ turn), decrement + is_stuck * _FAR
    return Mode(whitened, -after, decrement, values[0], rises[-1] > _LEAST_RISE)


def _information(
    site: SiteLikelihood,
    rng_key: jax.Array,
    position: jax.Array,
    root: jax.Array,
    weights: jax.Array,
    rounds: jax.Array,
) -> jax.Array:
    """The weighted sum of a site's expected information, in whitened coordinates."""
    length, size = site.rows.length, site.block_length
    weights = weights[site.rows.offset :][:length]

    def block(start: Tree) -> jax.Array:
        if size == length:
            (values, mask, jacobian), own = site.linearise(position, root), weights
        else:
            rows = start + jnp.arange(size)
            own, rows = jnp.where(rows < length, weights[rows], 0), site.rows.offset + rows
            by_row = jax.vmap(partial(site.linearise, position, root), out_axes=(0, 0, 2))
            values, mask, jacobian = by_row(rows)
        keys = jax.random.split(jax.random.fold_in(rng_key, start), mask.shape)
        each = jax.vmap(jax.vmap(lambda key, values: site.information(key, values, rounds)[1]))
        information, own = jnp.moveaxis(each(keys, values), (2, 3), (0, 1)), own[:, None] * mask
        information = jnp.where(own > 0, own * information, 0)
        # Rows lie along the last axes, where XLA vectorises.
        if len(information) < 4:
            weighted = sum(f * jacobian[:, k, None] for k, f in enumerate(information))
        else:
            weighted = jnp.einsum("abrc,pbrc->parc", information, jacobian)
        return jnp.tensordot(jacobian, weighted, ((1, 2, 3), (1, 2, 3)))

    if size == length:
        return block(0)
    count = -(-length // size)
    return lax.fori_loop(0, count, lambda i, total: total + block(i * size), jnp.zeros_like(root))
