"""Derivatives of programs that may have only one mode of differentiation.

A ``custom_vjp`` function, such as ``odeint``, has no forward mode, and a ``while_loop``
has no reverse mode. NumPyro fits both, so each mode here falls back on the other.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from numpyro_mgp.compute.tracing.graph import Graph
from numpyro_mgp.compute.tracing.program import Program

Function = Callable[[jax.Array], jax.Array]

# Up to this many outputs, a reverse pass for each costs less than compiling a second derivative.
_FEW_OUTPUTS = 2000


def has_forward_mode(program: Program) -> bool:
    return "custom_vjp_call" not in _moving_primitives(program.graph)


def has_reverse_mode(program: Program) -> bool:
    return "while" not in _moving_primitives(program.graph) or _transposes(program.graph)


@lru_cache(maxsize=64)
def _moving_primitives(graph: Graph) -> frozenset[str]:
    varying = graph.descendants(graph.inputs)
    moving = (op for op in graph.ops if varying.intersection(op.inputs))
    return frozenset(inner.primitive.name for op in moving for inner in op.walk())


@lru_cache(maxsize=64)
def _transposes(graph: Graph) -> bool:
    """A loop does no harm under a custom rule, or where no derivative passes through it."""

    def total(inputs: list[jax.Array], data: list[jax.Array]) -> jax.Array:
        return ravel_pytree(graph.evaluate(data, inputs))[0].sum()

    try:
        jax.eval_shape(
            jax.grad(total, allow_int=True), *map(graph.types, (graph.inputs, graph.data))
        )
    except ValueError:
        return False
    return True


def forward_value_and_grad(fn: Function) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]]:
    return lambda x: jax.jacfwd(lambda x: (fn(x),) * 2, has_aux=True)(x)[::-1]


def push_forward(program: Program, fn: Function, x: jax.Array, tangents: jax.Array) -> jax.Array:
    """The slopes of ``fn``, a vector function that calls ``program``, along each tangent."""
    if has_forward_mode(program):
        return jax.vmap(lambda tangent: jax.jvp(fn, (x,), (tangent,))[1])(tangents)
    values, pull = jax.vjp(fn, x)
    if len(values) > _FEW_OUTPUTS:
        # The reverse pass is linear, and its own reverse pass is the forward one.
        with suppress(ValueError, NotImplementedError):
            push = jax.vjp(lambda weights: pull(weights)[0], jnp.zeros_like(values))[1]
            return jax.lax.map(lambda tangent: push(tangent)[0], tangents)

    def row(index: jax.Array) -> jax.Array:
        return tangents @ pull(jnp.zeros_like(values).at[index].set(1))[0]

    return jax.lax.map(row, jnp.arange(len(values))).T


def pull_back(
    program: Program, fn: Function, x: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The values of such a function, and the gradient of their weighted sum."""
    if has_reverse_mode(program):
        values, pull = jax.vjp(fn, x)
        return values, pull(weights)[0]
    values, push = jax.linearize(fn, x)
    return values, jax.lax.map(
        lambda i: weights @ push(jnp.zeros_like(x).at[i].set(1)), jnp.arange(len(x))
    )
