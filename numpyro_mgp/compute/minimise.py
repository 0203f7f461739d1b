"""Minimise a weighted sum of losses, whatever the units of the loss and its parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optimistix as optx
from jax import lax
from jax.scipy.linalg import solve_triangular

_MAX_ROUNDS = 20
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
            value = weights @ used(losses(theta + spread * root @ z) - before) / spread
            return jnp.where(jnp.isnan(value), jnp.inf, value)

        z = _bfgs(objective, jnp.zeros_like(theta), 0.01 / num_rows**0.5)
        return theta + spread * root @ z, -num_rows * objective(z), regular, count + 1

    theta, gain, regular, _ = lax.while_loop(
        lambda carry: (carry[1] > _TOLERANCE) & (carry[3] < _MAX_ROUNDS),
        improve,
        (start, jnp.inf, True, 0),
    )
    return jnp.where(regular & (gain <= _TOLERANCE), theta, jnp.nan)


def _bfgs(objective: Callable[[jax.Array], jax.Array], start: jax.Array, atol: float) -> jax.Array:
    """Step the solver here: ``optx.minimise`` traces anew, and so compiles, on every run."""
    solver: Any = optx.BFGS(rtol=0, atol=atol)
    problem: dict[str, Any] = {
        "fn": lambda z, _: (objective(z), None),
        "args": None,
        "options": {},
        "tags": frozenset(),
    }
    value = jax.ShapeDtypeStruct((), start.dtype)
    first = solver.init(y=start, f_struct=value, aux_struct=None, **problem)

    def step(carry: Any) -> Any:
        return *solver.step(y=carry[0], state=carry[1], **problem)[:2], carry[2] + 1

    def searching(carry: Any) -> jax.Array:
        return ~solver.terminate(y=carry[0], state=carry[1], **problem)[0] & (carry[2] < 100)

    return lax.while_loop(searching, step, (start, first, 0))[0]
