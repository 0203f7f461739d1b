"""Catch integer arithmetic that wraps, of which JAX says nothing."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_mgp.compute.precision import PrecisionError
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.tracing.disturbance import changes_outputs, from_data, inspect, is_integer
from numpyro_mgp.compute.tracing.graph import Op
from numpyro_mgp.compute.trees import Tree

_GROWING = ("mul", "integer_pow", "square", "dot_general", "reduce_sum", "reduce_prod", "cumsum")


def check_overflow(program: Program, *args: Tree) -> None:
    """Raise `PrecisionError` if a wrapped integer reaches an output of an unfolded program."""
    graph = program.graph
    ops = [
        op
        for op in from_data(graph)
        if op.primitive.name in _GROWING and is_integer(graph, op.outputs[0])
    ]
    if not ops:
        return
    # Each gets a second result, which says whether it wrapped.
    flagged = {op.outputs: op._replace(outputs=(*op.outputs, -1 - op.outputs[0])) for op in ops}

    def flag(op: Op, values: Sequence[jax.Array]) -> Sequence[jax.Array]:
        results = op.apply(values)
        return results if len(op.outputs) == len(results) else [*results, _wraps(op, values).any()]

    def disturb(op: Op, values: Sequence[jax.Array]) -> Sequence[jax.Array]:
        results = op.apply(values)
        return [jnp.where(_wraps(op, values), 1, results[0])] if op.outputs in flagged else results

    probed = replace(graph, ops=tuple(flagged.get(op.outputs, op) for op in graph.ops))
    flags = [op.outputs[1] for op in flagged.values()]
    wraps = inspect(replace(program, graph=probed), args, flags, flag)
    if any(wraps) and changes_outputs(program, args, disturb):
        op = ops[int(np.argmax(wraps))]
        raise PrecisionError(
            f"The model's integer arithmetic (`{op.primitive.name}`) overflows "
            f"{graph.avals[op.outputs[0]].dtype}, where floats would not."
        )


def _wraps(op: Op, values: Sequence[jax.Array]) -> jax.Array:
    """Where the same operation on floats passes the largest integer."""
    changes = {key: None for key in ("preferred_element_type", "out_dtype") if key in op.params}
    (exact,) = op.apply([jnp.asarray(x, jnp.float32) for x in values], **changes)
    return jnp.abs(exact) > float(jnp.iinfo(op.apply(values)[0].dtype).max)
