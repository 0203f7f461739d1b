"""BFGS in whitened coordinates, which copes with any units. The only user of Optimistix."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optimistix as optx
from jax import lax
from jax.scipy.linalg import solve_triangular

from numpyro_mgp.compute.trees import Tree

_MAX_ROUNDS, _MAX_STEPS = 20, 200
_TOLERANCE = 0.002  # a squared distance from the minimum, in standard errors


def minimise(
    losses: Callable[[jax.Array], jax.Array], weights: jax.Array, start: jax.Array, num_rows: int
) -> jax.Array:
    """The minimiser of ``weights @ losses(theta)``, or NaN if the search does not settle.

    Each round whitens by the outer product of the members' gradients, which exists at
    kinks too, and runs BFGS.
    """

    def used(values: jax.Array) -> jax.Array:
        return jnp.where(weights > 0, values, 0)

    def whiten(theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        gradients = used(jax.jacfwd(losses)(theta).T)
        # A QR factor keeps the digits that a Gram matrix of raw units would lose.
        factor = jnp.linalg.qr((gradients * jnp.sqrt(weights)).T, mode="r")
        lengths = jnp.linalg.norm(factor, axis=0)
        lost = jnp.abs(jnp.diag(factor)) <= 100 * jnp.finfo(factor.dtype).eps * lengths
        factor += jnp.diag(lost * jnp.where(lengths > 0, lengths, 1))
        return solve_triangular(factor, jnp.eye(len(factor))), ~lost.any()

    def improve(carry: Any) -> Any:
        theta, _, _, count = carry
        (root, regular), before = whiten(theta), losses(theta)
        # For squared, absolute and log losses alike, the Hessian is near Gram / SD(loss).
        spread = weights @ used(jnp.abs(before - weights @ used(before)))
        spread = jnp.where(spread > 0, spread, 1)

        def objective(z: jax.Array) -> jax.Array:
            return weights @ used(losses(theta + spread * root @ z) - before) / spread

        z, value, _ = descend(objective, jnp.zeros_like(theta), _TOLERANCE / 100 / num_rows)
        return theta + spread * root @ z, -num_rows * value, regular, count + 1

    theta, gain, regular, _ = lax.while_loop(
        lambda carry: (carry[1] > _TOLERANCE) & (carry[3] < _MAX_ROUNDS),
        improve,
        (start, jnp.inf, True, 0),
    )
    return jnp.where(regular & (gain <= _TOLERANCE), theta, jnp.nan)


def descend(
    objective: Callable[[jax.Array], jax.Array], start: jax.Array, tolerance: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The point that BFGS reaches, and the value and the gradient there.

    The objective should have a Hessian near the identity, and counts as infinite where it
    is NaN. The search stops once its next step promises a fall of less than ``tolerance``,
    or than rounding would hide.
    """

    def fn(z: jax.Array, _: None) -> tuple[jax.Array, None]:
        value = objective(z)
        return jnp.where(jnp.isnan(value), jnp.inf, value), None

    # The solver is stepped here, since `optx.minimise` traces anew, and so compiles, on every run.
    solver: Any = optx.BFGS(rtol=0, atol=0)
    problem: dict[str, Any] = {"fn": fn, "args": None, "options": {}, "tags": frozenset()}
    value = jax.ShapeDtypeStruct((), start.dtype)
    first = solver.init(y=start, f_struct=value, aux_struct=None, **problem)

    def step(carry: Any) -> Any:
        return *solver.step(y=carry[0], state=carry[1], **problem)[:2], carry[2] + 1

    def searching(carry: Any) -> jax.Array:
        _, state, count = carry
        promised = state.search_state.step_size * state.f_info.grad @ state.descent_state.newton
        worthwhile = promised > tolerance + rounding(state.f_info.f)
        return state.first_step | (worthwhile & (count < _MAX_STEPS))

    z, last, _ = lax.while_loop(searching, step, (start, first, 0))
    return z, last.f_info.f, last.f_info.grad


def rounding(value: Tree) -> Tree:
    return abs(value) * float(jnp.finfo(value.dtype).eps)
