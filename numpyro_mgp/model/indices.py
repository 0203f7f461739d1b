"""Catch indices that JAX clamps, wraps round or drops without a word."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode as Mode

from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.tracing.disturbance import (
    CONTROL_FLOW,
    bumped,
    changes_outputs,
    from_data,
    inspect,
    is_integer,
    within_control_flow,
)
from numpyro_mgp.compute.tracing.graph import Graph, Op
from numpyro_mgp.compute.trees import Array, Tree
from numpyro_mgp.errors import DataError

_REMEDY = (
    "Number the groups or levels from 0, as `pandas.factorize` does, and give the array an "
    "entry for each. Remove rows whose code is missing, or hide them with `numpyro.handlers.mask`."
)
_RESHAPES = ("broadcast_in_dim", "concatenate", "convert_element_type", "reshape", "copy")


class _Suspect(NamedTuple):
    op: Op
    doubtful: np.ndarray  # over the lookups that the operation makes
    finding: str
    gives_nan: bool = False  # so that a model which tests for NaN means it


def check_indices(
    program: Program, *args: Tree, rows: Collection[int] = (), remedy: str = _REMEDY
) -> None:
    """Refuse a bad index that changes an output of an unfolded program at these arguments.

    An index is bad if it is out of range, or a negative code among others, such as pandas'
    -1 for a missing value. ``rows`` has the numbers of rows, which tell codes from ``x[[0, -1]]``.
    """
    for suspect in _suspects(program, args, rows):
        if _matters(program, args, suspect):
            raise DataError(f"The model {suspect.finding}. {remedy}")
    loops = (op for op in program.graph.ops if op.primitive.name in CONTROL_FLOW)
    nested = (inner for op in loops for inner in op.walk())
    if any(map(_is_strict, nested)) and changes_outputs(program, args, _enter):
        raise DataError(
            "Inside a loop or a branch, the model indexes past the end of an array, which JAX "
            f"would clamp. {remedy}"
        )


def _is_strict(op: Op) -> bool:
    """Whether it is plain indexing, in which nobody has said what an index past the end means."""
    if op.primitive.name == "dynamic_slice":
        return 1 in op.params["slice_sizes"]
    if op.primitive.name != "gather":
        return False
    # `vmap` turns the indexing of one element into a clipped slice.
    is_mapped = not op.params["dimension_numbers"].collapsed_slice_dims
    is_mapped &= op.params["mode"] == Mode.CLIP and 1 in op.params["slice_sizes"]
    return is_mapped or op.params["mode"] == Mode.PROMISE_IN_BOUNDS


def _gives_nan(op: Op) -> bool:
    """As `jnp.take` does by default."""
    if op.primitive.name != "gather" or op.params["mode"] != Mode.FILL_OR_DROP:
        return False
    return op.params["fill_value"] is None or bool(np.isnan(op.params["fill_value"]))


def _is_sum_by_group(graph: Graph, op: Op) -> bool:
    is_add = op.primitive.name == "scatter-add" and op.params["mode"] == Mode.FILL_OR_DROP
    return is_add and graph.avals[op.outputs[0]].dtype.kind == "f"


def _index_variables(op: Op) -> tuple[int, ...]:
    return op.inputs[1:] if op.primitive.name == "dynamic_slice" else op.inputs[1:2]


def _columns(op: Op, shape: tuple[int, ...], indices: Sequence[Array]) -> list[tuple[Array, int]]:
    """Each array of indices that picks single entries, with the length of its axis."""
    if op.primitive.name == "dynamic_slice":
        triples = zip(indices, shape, op.params["slice_sizes"], strict=True)
        return [(index, length) for index, length, size in triples if size == 1]
    numbers, sizes = op.params["dimension_numbers"], op.params.get("slice_sizes")
    axes = numbers.start_index_map if sizes else numbers.scatter_dims_to_operand_dims
    picked = (pair for pair in enumerate(axes) if not sizes or sizes[pair[1]] == 1)
    return [(indices[0][..., column], shape[axis]) for column, axis in picked]


def _suspects(program: Program, args: Sequence[Tree], rows: Collection[int]) -> list[_Suspect]:
    graph = program.graph
    makers = {v: op for op in graph.ops for v in op.outputs}
    known = {*graph.data, *graph.literals, *(v for op in from_data(graph) for v in op.outputs)}
    known |= {v for v in graph.inputs if is_integer(graph, v)}
    ops = [
        op
        for op in graph.ops
        if _is_strict(op) or _gives_nan(op) or _is_sum_by_group(graph, op)
        if known.issuperset(_index_variables(op))
    ]
    if not ops:
        return []
    variables = [v for op in ops for v in _index_variables(op)]
    wraps = {op.outputs for v in variables for op in _wrap_arounds(graph, makers, v)}

    def as_written(op: Op, values: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return [values[1]] if op.outputs in wraps else op.apply(values)

    values = dict(zip(variables, inspect(program, args, variables, as_written), strict=True))
    suspects = []
    for op in ops:
        indices = [values[v] for v in _index_variables(op)]
        for column, length in _columns(op, graph.avals[op.inputs[0]].shape, indices):
            index = np.asarray(column, np.int64)
            beyond, negative = (index >= length) | (index < -length), index < 0
            if _is_sum_by_group(graph, op):
                # Dropping may be meant, but not while the first group gets nothing.
                beyond &= not (index <= 0).any()
                negative &= False
            if beyond.any():
                finding = f"indexes an array of length {length} with {_span(index, beyond)}"
                suspects.append(_Suspect(op, beyond, finding, _gives_nan(op)))
            is_codes = negative.any() and _are_codes(index, length, rows)
            if is_codes and not _ends_in_constant(makers, known, op.inputs[0]):
                finding = (
                    f"uses negative codes, which JAX counts from the end: {_span(index, negative)}"
                )
                suspects.append(_Suspect(op, negative & ~beyond, finding))
    return suspects


def _wrap_arounds(graph: Graph, makers: dict[int, Op], variable: int) -> list[Op]:
    """The steps by which JAX adds an axis's length to the negative entries of an index array."""
    if (op := makers.get(variable)) is None:
        return []
    if op.primitive.name in _RESHAPES:
        return [found for v in op.inputs for found in _wrap_arounds(graph, makers, v)]
    if op.primitive.name != "select_n" or len(op.inputs) != 3 or not graph.avals[variable].shape:
        return []
    raw, shifted = makers.get(op.inputs[1]), makers.get(op.inputs[2])
    adds = shifted and shifted.primitive.name == "add" and shifted.inputs[0] == op.inputs[1]
    return [op] if adds and not (raw and raw.primitive.name == "rem") else []  # `%` ends so too


def _are_codes(index: np.ndarray, length: int, rows: Collection[int]) -> bool:
    """Or else positions from the end, as in a rotation, a reversal or ``x[[0, -1]]``."""
    steps = np.unique(np.diff(index.ravel()))
    if index.size == length > 1 and steps.tolist() in ([1], [-1]):
        return False
    return index.size in rows or len(np.unique(index)) < index.size


def _ends_in_constant(makers: dict[int, Op], known: set[int], variable: int) -> bool:
    """As in ``jnp.append(effects, 0)[codes]``, which gives -1 a meaning."""
    op = makers.get(variable)
    if op and op.primitive.name == "pad":
        return op.params["padding_config"][0][1] > 0
    is_joined = op is not None and op.primitive.name == "concatenate"
    return bool(op and is_joined and variable not in known and op.inputs[-1] in known)


def _span(index: np.ndarray, bad: np.ndarray) -> str:
    low, high, first = index[bad].min(), index[bad].max(), np.argmax(bad)
    values = f"{low}" if low == high else f"{low} to {high}"
    return values + f" ({bad.sum()} of {bad.size}, the first at position {first})" * (bad.size > 1)


def _matters(program: Program, args: Sequence[Tree], suspect: _Suspect) -> bool:
    def apply(op: Op, values: Sequence[jax.Array]) -> Sequence[jax.Array]:
        if op.outputs != suspect.op.outputs:
            return op.apply(values)
        if op.primitive.name == "scatter-add":
            return op.apply(values, mode=Mode.CLIP)
        return _disturbed(op, values, suspect.doubtful)

    return changes_outputs(program, args, apply, np.isnan if suspect.gives_nan else None)


def _disturbed(op: Op, values: Sequence[jax.Array], doubtful: Array) -> Sequence[jax.Array]:
    (result,) = op.apply(values)
    if op.primitive.name == "gather":
        doubtful = jnp.expand_dims(doubtful, op.params["dimension_numbers"].offset_dims)
    return [bumped(result, doubtful)]


def _enter(op: Op, values: Sequence[jax.Array]) -> Sequence[jax.Array]:
    return within_control_flow(op, values, _disturb_beyond)


def _disturb_beyond(op: Op, values: Sequence[jax.Array]) -> Sequence[jax.Array]:
    columns = _columns(op, np.shape(values[0]), values[1:]) if _is_strict(op) else []
    if not columns:
        return _enter(op, values)
    beyond = jnp.stack([(index < 0) | (index >= length) for index, length in columns])
    return _disturbed(op, values, beyond.any(0))
