"""NumPyro's NUTS or HMC transition in a loop whose every length is a run-time value.

Warm-up, sampling, bags and audits therefore share one compiled program.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.infer import HMC, init_to_uniform
from numpyro.infer.hmc import HMCState, hmc

from numpyro_mgp.compute.runtime import jit
from numpyro_mgp.compute.seeds import as_key
from numpyro_mgp.compute.tracing.derivatives import (
    forward_value_and_grad,
    has_forward_mode,
    has_reverse_mode,
)
from numpyro_mgp.compute.trees import Array, Tree
from numpyro_mgp.mcmc.metric import Metric
from numpyro_mgp.model.numpyro_internals import dual_averaging, kernel_option
from numpyro_mgp.model.site_tables import Latent
from numpyro_mgp.model.sites import LatentFn
from numpyro_mgp.structure.density import Density, LayeredDensity

AnyDensity = Density | LayeredDensity

BUFFER = 32  # draws that one call can return
_EARLY_DEPTH = 6  # long trajectories are wasted until the metric is roughly right
_MAX_HMC_STEPS = 1023


@dataclass(frozen=True)
class Settings:
    """A kernel's settings. Those that take part in comparisons shape the program."""

    algo: str
    max_tree_depth: tuple[int, int]
    num_steps: int | None
    trajectory_length: float | None
    kinetic_fn: Callable[..., jax.Array]
    forward_mode: bool
    target_accept_prob: float = field(compare=False)
    step_size: float = field(compare=False)
    adapt_step_size: bool = field(compare=False)
    adapt_mass_matrix: bool = field(compare=False)
    inverse_mass_matrix: Array | dict[tuple[str, ...], Array] | None = field(compare=False)
    init_strategy: LatentFn | None = field(compare=False)

    @classmethod
    def from_kernel(cls, kernel: HMC) -> "Settings":
        option = partial(kernel_option, kernel)
        depth, strategy = option("max_tree_depth"), option("init_strategy")
        return cls(
            option("algo"),
            depth if isinstance(depth, tuple) else (min(depth, _EARLY_DEPTH), depth),
            option("num_steps"),
            option("trajectory_length"),
            option("kinetic_fn"),
            option("forward_mode_differentiation"),
            option("target_accept_prob"),
            float(option("step_size")),
            option("adapt_step_size"),
            option("adapt_mass_matrix"),
            option("inverse_mass_matrix"),
            None if strategy is init_to_uniform else strategy,
        )


class Segment(NamedTuple):
    """What one call does. The step size adapts during its first transitions."""

    num_adapt: int
    num_skip: int
    num_draws: int
    thinning: int
    early: bool  # far from the posterior: adapt boldly, on short trajectories
    target_accept_prob: float
    step_size: float


# The statistics of a draw, under ArviZ's names. Those of the transitions that
# thinning passes over are added to the next draw's.
STATS = ("lp", "energy", "acceptance_rate", "diverging", "n_steps")


def _transitions(
    settings: Settings,
    density: AnyDensity,
    metric: Metric,
    z: jax.Array,
    key: jax.Array,
    plan: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Rows of (z, gradient, statistics), and the step size to go on with."""
    num_adapt, num_skip, num_draws, thinning, early = plan[:5].astype(int)
    target, step_size = plan[5:]
    terms = density.terms
    forward = has_forward_mode(terms) if settings.forward_mode else not has_reverse_mode(terms)
    differentiate = forward_value_and_grad if forward else jax.value_and_grad

    @jax.custom_jvp
    def log_density(position: jax.Array) -> jax.Array:
        return density.value_and_grad(position, differentiate)[0]

    @log_density.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        value, gradient = density.value_and_grad(primals[0], differentiate)
        return value, jnp.sum(gradient * tangents[0])

    def padding(z: jax.Array) -> jax.Array:
        # Coordinates that are held fixed need some density, or trajectories never turn.
        return jnp.where(metric.scale > 0, 0, z**2).sum() / 2

    init, step = hmc(
        lambda z: padding(z) - log_density(metric.position(z)),
        kinetic_fn=settings.kinetic_fn,
        algo=settings.algo,
    )
    # NumPyro's own warm-up is off; its counter only chooses the tree depth.
    start = init(
        z,
        num_warmup=1,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        num_steps=settings.num_steps,
        trajectory_length=settings.trajectory_length,
        max_tree_depth=settings.max_tree_depth,
        rng_key=as_key(key),
    )
    tune_init, tune = dual_averaging(gamma=jnp.where(early, 0.05, 0.2))

    def advance(i: jax.Array, carry: Any) -> Any:
        state, tuning, step_size, rows = carry
        adapt_state = start.adapt_state._replace(step_size=step_size)
        state = state._replace(i=1 - early, adapt_state=adapt_state)
        if settings.algo == "HMC":
            state = _jittered(settings, state)
        state = step(state)._replace(adapt_state=start.adapt_state)

        tuning = tune(target - state.accept_prob, tuning)
        tuned = jnp.exp(jnp.clip(jnp.where(i + 1 < num_adapt, tuning[0], tuning[1]), -40, 10))
        step_size = jnp.where(i < num_adapt, tuned, step_size)

        slot = jnp.where(i < num_skip, BUFFER, (i - num_skip) // thinning)
        extra = padding(state.z)
        latest = jnp.array([extra - state.potential_energy, state.energy - extra])
        added = jnp.array([state.accept_prob / thinning, state.diverging, state.num_steps])
        row = jnp.concatenate([state.z, -state.z_grad, latest, rows[slot, -3:] + added])
        return (state, tuning, step_size, lax.dynamic_update_index_in_dim(rows, row, slot, 0))

    rows = jnp.zeros((BUFFER + 1, 2 * len(z) + len(STATS)))
    carry = start, tune_init(jnp.log(step_size)), step_size, rows
    *_, step_size, rows = lax.fori_loop(0, num_skip + num_draws * thinning, advance, carry)
    return rows, step_size


transitions = jit(_transitions, static_argnames="settings")


@partial(jit, static_argnames="settings")
def batched_transitions(settings: Settings, density: AnyDensity, own: Tree, *batches: Tree) -> Tree:
    """The same for several chains, whose densities differ in the fields that ``own`` stacks."""
    return jax.vmap(lambda x, *rest: _transitions(settings, replace(density, **x), *rest))(
        own, *batches
    )


def _jittered(settings: Settings, state: HMCState) -> HMCState:
    """Vary HMC's trajectory. One of fixed length can be periodic after whitening."""
    rng_key, jitter_key = jax.random.split(state.rng_key)
    factor = jax.random.uniform(jitter_key, minval=0.5, maxval=1.5)
    step_size = state.adapt_state.step_size
    if settings.trajectory_length is None:
        adapt_state = state.adapt_state._replace(step_size=step_size * factor)
        return state._replace(rng_key=rng_key, adapt_state=adapt_state)
    length = jnp.minimum(settings.trajectory_length * factor, _MAX_HMC_STEPS * step_size)
    return state._replace(rng_key=rng_key, trajectory_length=length)


def given_metric(
    settings: Settings, latents: Mapping[str, Latent], centre: np.ndarray
) -> Metric | None:
    """The kernel's ``inverse_mass_matrix``, in any of the forms that NumPyro takes."""
    blocks = settings.inverse_mass_matrix
    if blocks is None:
        return None
    if not isinstance(blocks, dict):
        blocks = {tuple(sorted(latents)): blocks}
    covariance = np.eye(len(centre))
    for names, block in blocks.items():
        index = np.concatenate([np.arange(len(centre))[latents[name].index] for name in names])
        covariance[np.ix_(index, index)] = np.diag(block) if np.ndim(block) == 1 else block
    return Metric.from_covariance(centre, covariance)
