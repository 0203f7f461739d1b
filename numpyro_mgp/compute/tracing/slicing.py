"""Evaluate one row of a program's outputs without computing the others.

The slice is pushed from each output towards the inputs through every operation
that treats rows separately. At any other operation the whole array is computed and
then sliced, so the result is right for every program and fast for the usual ones.
"""

from collections import defaultdict
from typing import Any

import jax
from jax import lax

from numpyro_mgp.compute.tracing.graph import Graph, Op, from_jaxpr
from numpyro_mgp.compute.tracing.movement import is_elementwise
from numpyro_mgp.compute.tracing.program import Program
from numpyro_mgp.compute.trees import Tree

# The axis along which a variable is cut to one row; None is the whole variable.
Axis = int | None


def take_row(program: Program, row: jax.Array, *args: Tree) -> Tree:
    """Index ``row`` along the first axis of every output of ``program(*args)``."""
    graph = program.graph
    wanted = [(v, 0) for v in graph.outputs]
    inputs = graph.environment(program.data, jax.tree.leaves(args))
    rows = _evaluate(graph, {(v, None): x for v, x in inputs.items()}, wanted, row)
    return program.out_tree.unflatten(value[0] for value in rows)


def splits_by_row(program: Program) -> bool:
    """Whether `take_row` computes no array that is as long as the outputs."""
    graph = program.graph
    plan = _plan(graph, [(v, 0) for v in graph.outputs])
    whole = (v for op, axis, *_ in plan if axis is None for v in op.outputs)
    return all(graph.avals[v].size < graph.avals[graph.outputs[0]].shape[0] for v in whole)


def _plan(graph: Graph, wanted: list[tuple[int, int]]) -> list[Any]:
    """The operations in order, each with the axes at which to cut its output and inputs."""
    demand: dict[int, set[Axis]] = defaultdict(set)
    for variable, cut in wanted:
        demand[variable].add(cut)
    plan = []
    for op in reversed(graph.ops):
        axes = {axis for v in op.outputs for axis in demand[v]}
        pushed = {a: _push(graph, op, a) for a in sorted(axes - {None}, key=str)}
        steps = {axis: step for axis, step in pushed.items() if step is not None}
        if len(steps) < len(axes):
            steps = {None: ([None] * len(op.inputs), {})}
        for axis, (input_axes, changes) in steps.items():
            plan.append((op, axis, input_axes, changes))
            for variable, input_axis in zip(op.inputs, input_axes, strict=True):
                demand[variable].add(input_axis)
    return plan[::-1]


def _evaluate(
    graph: Graph, env: dict[tuple[int, Axis], Any], wanted: list[tuple[int, int]], row: jax.Array
) -> list[Any]:
    def read(variable: int, axis: Axis) -> Any:
        if axis is None or (variable, axis) in env:
            return env[variable, axis]
        return lax.dynamic_slice_in_dim(env[variable, None], row, 1, axis)

    for op, axis, input_axes, changes in _plan(graph, wanted):
        values = list(map(read, op.inputs, input_axes))
        if axis is not None and "call_jaxpr" in op.params:
            results = _apply_primal(op, values)
        else:
            results = op.apply(values, **changes)
        env.update(zip(((v, axis) for v in op.outputs), results, strict=True))
    return [read(*item) for item in wanted]


def _apply_primal(op: Op, values: list[Any]) -> Any:
    """Apply a custom-derivative function, which JAX fixes to its traced shapes."""
    inner, _ = from_jaxpr(op.params["call_jaxpr"])
    shapes = [inner.avals[v].shape for v in inner.inputs]
    # Slicing the result of a broadcast row is one that XLA simplifies to the row.
    wide = [jax.numpy.broadcast_to(x, s) for x, s in zip(values, shapes, strict=True)]
    narrow = lax.broadcast_shapes(*(jax.numpy.shape(x) for x in values))
    return [lax.slice(y, (0,) * y.ndim, narrow) for y in op.apply(wide)]


def _is_elementwise(graph: Graph, op: Op) -> bool:
    if op.primitive.name != "custom_jvp_call":
        return is_elementwise(graph, op)
    inner, data = from_jaxpr(op.params["call_jaxpr"])
    return all(x.ndim == 0 for x in data) and all(
        _is_elementwise(inner, step)
        or (step.primitive.name == "broadcast_in_dim" and not step.params["broadcast_dimensions"])
        for step in inner.ops
    )


def _push(graph: Graph, op: Op, axis: Any) -> tuple[list[Axis], dict[str, Any]] | None:
    """How to cut an operation's inputs and parameters for one row of its output."""
    name, params = op.primitive.name, op.params
    shapes = [graph.avals[v].shape for v in op.inputs]
    shape = graph.avals[op.outputs[0]].shape
    if len(op.outputs) > 1 or shape[axis] == 1:
        return None

    def with_one(values: Any, one: int = 1) -> tuple[int, ...]:
        return (*values[:axis], one, *values[axis + 1 :])

    def kept(ndim: int, dropped: Any) -> list[int]:
        return [d for d in range(ndim) if d not in dropped]

    if _is_elementwise(graph, op):
        return [axis if s and s[axis] > 1 else None for s in shapes], {}
    if name == "broadcast_in_dim":
        dims = params["broadcast_dimensions"]
        source = dims.index(axis) if axis in dims else None
        if source is not None and shapes[0][source] == 1:
            source = None
        return [source], {"shape": with_one(shape)}
    if name == "transpose":
        return [params["permutation"][axis]], {}
    if name == "squeeze" or name in ("reduce_sum", "reduce_max", "reduce_min"):
        dropped = params["dimensions" if name == "squeeze" else "axes"]
        return [kept(len(shapes[0]), dropped)[axis]], {}
    if name == "concatenate" and params["dimension"] != axis:
        return [axis] * len(shapes), {}
    if name == "stack" and params["axis"] != axis:
        return [axis - (axis > params["axis"])] * len(shapes), {}
    if name.startswith("cum") and params["axis"] != axis:
        return [axis], {}
    if name == "slice" and shapes[0][axis] == shape[axis]:
        return [axis], {"limit_indices": with_one(params["limit_indices"])}
    if name == "reshape" and axis == 0 and shapes[0][:1] == shape[:1]:
        return None if params["dimensions"] else ([0], {"new_sizes": with_one(shape)})
    if name == "dot_general":
        contracted, batch = params["dimension_numbers"]
        left, right = (
            kept(len(s), (*c, *b)) for s, c, b in zip(shapes, contracted, batch, strict=True)
        )
        origins: list[list[Axis]] = [list(pair) for pair in zip(*batch, strict=True)]
        origins += [[d, None] for d in left] + [[None, d] for d in right]
        return origins[axis], {}
    if name == "gather":
        numbers = params["dimension_numbers"]
        if axis not in numbers.offset_dims and not numbers.operand_batching_dims:
            return [None, kept(len(shape), numbers.offset_dims).index(axis)], {}
    return None
