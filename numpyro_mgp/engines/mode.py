"""Where a parametric path starts: the posterior mode, and the precision there."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optimistix as optx
from jax import lax

from numpyro_mgp.engines.score_steps import State
from numpyro_mgp.model.density import Density
from numpyro_mgp.model.likelihood import Outcome
from numpyro_mgp.runtime import as_key
from numpyro_mgp.tracing import Program


class Mode(NamedTuple):
    state: State
    log_density: Any
    gain: Any  # in log density, from this round of optimisation
    decrement: Any  # the squared distance, in posterior SDs, of a further Newton step
    eigenvalues: Any  # of the precision, as the previous root whitened it
    is_peak: Any  # a density that flattens out for ever has a small decrement too


@jax.jit
def improve(
    density: Density,
    prior: Program,
    outcomes: dict[str, Outcome],
    weights: jax.Array,
    state: State,
    key: jax.Array,
    rounds: jax.Array,
) -> Mode:
    """Optimise in the coordinates that ``state`` whitens, then whiten again.

    Working in those coordinates is what lets float32 cope with raw units.
    """

    def loss(z: jax.Array, _: Any) -> jax.Array:
        value = -density(state.position + state.root @ z)
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    zero = jnp.zeros_like(state.position)
    solver = optx.BFGS(rtol=0, atol=5e-3)
    z = optx.minimise(loss, solver, zero, max_steps=200, throw=False).value
    after, gradient = jax.value_and_grad(loss)(z, None)
    position = state.position + state.root @ z

    def log_prior(z: jax.Array) -> jax.Array:
        return sum(
            (x.sum() for x in prior(position + state.root @ z).values()), jnp.zeros(())
        )

    precision = -jax.hessian(log_prior)(zero)
    for site in outcomes.values():
        precision += _information(
            site, as_key(key), position, state.root, weights, rounds
        )

    # Far from the mode the precision may be singular or indefinite, yet still shows
    # the scale of each direction.
    scale = jnp.abs(jnp.diag(precision))
    scale = lax.rsqrt(jnp.where(scale > 0, scale, 1))
    values, vectors = jnp.linalg.eigh(precision * jnp.outer(scale, scale))
    turn = scale[:, None] * vectors * lax.rsqrt(jnp.maximum(jnp.abs(values), 1e-5))
    newton = -gradient @ turn + 1e-12
    decrement = jnp.sum(newton**2)
    beyond = z + 2 * turn @ newton / jnp.sqrt(decrement)
    before, further = lax.map(lambda z: loss(z, None), jnp.stack([zero, beyond]))
    whitened = State(position, state.root @ turn)
    return Mode(
        whitened, -after, before - after, decrement, values, further > after + 0.01
    )


def _information(
    site: Outcome,
    rng_key: jax.Array,
    position: jax.Array,
    root: jax.Array,
    weights: jax.Array,
    rounds: jax.Array,
) -> jax.Array:
    """The weighted sum of a site's expected information, in whitened coordinates."""
    values, mask, jacobian = site.linearise(position, root)
    keys = jax.random.split(rng_key, mask.shape)
    each = jax.vmap(
        jax.vmap(lambda key, values: site.information(key, values, rounds)[1])
    )
    weights = weights[site.rows.offset :][: site.rows.length, None] * mask
    information = jnp.where(weights[..., None, None] > 0, each(keys, values), 0)
    weighted = jnp.sum(
        (weights[..., None, None] * information)[..., None] * jacobian[..., None, :, :],
        -2,
    )
    return jacobian.reshape(-1, len(position)).T @ weighted.reshape(-1, len(position))
