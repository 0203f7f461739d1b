"""Whether some doubtful values inside a program reach its outputs.

A mask, a ``where`` or a zero may hide them. The program is therefore run twice, the second
time with other values in their place.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_mgp.compute.jax_internals import Jaxpr, as_closed
from numpyro_mgp.compute.seeds import is_key
from numpyro_mgp.compute.tracing.graph import Apply, Graph, Op, from_jaxpr
from numpyro_mgp.compute.tracing.program import Program, run
from numpyro_mgp.compute.trees import Tree

CONTROL_FLOW = ("scan", "while", "cond")


def is_integer(graph: Graph, variable: int) -> bool:
    """Unsigned integers, which wrap by design in hashes and random keys, do not count."""
    return jnp.issubdtype(graph.avals[variable].dtype, jnp.signedinteger)


def from_data(graph: Graph) -> list[Op]:
    """The operations that use no parameter and no random key."""
    moving = graph.descendants(v for v in graph.inputs if not is_integer(graph, v))
    return [op for op in graph.ops if not moving.intersection(op.inputs)]


def inspect(
    program: Program, args: Sequence[Tree], variables: Iterable[int], apply: Apply = Op.apply
) -> list[np.ndarray]:
    """The values of some of a program's variables."""
    graph = replace(program.graph, outputs=tuple(variables))
    part = Program(program.data, graph, jax.tree.structure(list(graph.outputs))).select(lambda x: x)

    def values(*inputs: Tree) -> list[jax.Array]:
        return part.graph.evaluate(part.data, jax.tree.leaves(inputs), apply)

    return run(Program.trace(values, *args), *args)


def bumped(values: jax.Array, doubtful: jax.Array | np.ndarray) -> jax.Array:
    """Other values where they are doubtful, and finite ones in place of NaN."""
    if is_key(values):
        return values
    if jnp.issubdtype(values.dtype, jnp.inexact):
        other = jnp.where(jnp.isfinite(values), values + 1 + jnp.abs(values) / 2, 1)
    else:
        other = ~values if values.dtype == bool else values ^ 1
    return jnp.where(doubtful, other, values)


def within_control_flow(op: Op, values: Sequence[jax.Array], apply: Apply) -> Sequence[jax.Array]:
    """An operation's results, with ``apply`` doing the steps of its loop or branches."""
    if op.primitive.name not in CONTROL_FLOW:
        return op.apply(values)

    def rebuilt(value: Jaxpr) -> Jaxpr:
        if type(value) is tuple:
            return tuple(map(rebuilt, value))
        if (closed := as_closed(value)) is None:
            return value
        graph, data = from_jaxpr(closed)
        return jax.make_jaxpr(lambda *x: graph.evaluate(data, x, apply))(*graph.types(graph.inputs))

    return op.apply(values, **{name: rebuilt(value) for name, value in op.params.items()})


def changes_outputs(
    program: Program,
    args: Sequence[Tree],
    apply: Apply,
    counts: Callable[[np.ndarray], np.ndarray] | None = None,
) -> bool:
    """Whether doing the operations by ``apply`` changes any output, or any that ``counts``."""

    def both(*inputs: Tree) -> Tree:
        leaves = jax.tree.leaves(inputs)
        return [program.graph.evaluate(program.data, leaves, how) for how in (Op.apply, apply)]

    pairs = zip(*run(Program.trace(both, *args), *args), strict=True)
    return any(
        np.any(~np.isclose(old, new, 1e-5, 0, equal_nan=True) & (counts(old) if counts else True))
        for old, new in pairs
        if not is_key(old)
    )
