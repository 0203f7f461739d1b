"""Where JAX's operations take each value from, worked out in NumPy with no compilation."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.lax import GatherScatterMode

from numpyro_mgp.compute.tracing.graph import Graph, Op

Shape = tuple[int, ...]


def _broadcast(x: np.ndarray, *, shape: Shape, broadcast_dimensions: Shape, **_: Any) -> np.ndarray:
    new = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _slice(x: np.ndarray, *, start_indices: Shape, limit_indices: Shape, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(x: np.ndarray, fill: np.ndarray, *, padding_config: Any) -> np.ndarray:
    for axis, (low, high, gap) in enumerate(padding_config):
        x, size = np.moveaxis(x, axis, 0), x.shape[axis]
        shape = low + size + max(size - 1, 0) * gap + high, *x.shape[1:]
        padded = np.full(shape, fill, np.result_type(x, fill))
        places = low + np.arange(size) * (gap + 1)
        kept = (places >= 0) & (places < len(padded))
        padded[places[kept]] = x[kept]
        x = np.moveaxis(padded, 0, axis)
    return x


# Each takes an operation's inputs and, by name, its parameters.
MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *x, dimension: np.concatenate(x, dimension),
    "copy": lambda x: x,
    "device_put": lambda *x, **_: x,
    "pad": _pad,
    "reshape": lambda x, *, new_sizes, dimensions, **_: np.reshape(
        x.transpose(dimensions) if dimensions else x, new_sizes
    ),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "stack": lambda *x, axis: np.stack(x, axis),
    "stop_gradient": lambda x: x,
    "tile": lambda x, *, reps: np.tile(x, reps),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
}


def is_elementwise(graph: Graph, op: Op) -> bool:
    """Whether the operation names no axis and, with the same parameters, takes scalars to one."""
    ranks = {graph.avals[v].ndim for v in op.inputs} - {0, graph.avals[op.outputs[0]].ndim}
    if ranks or any(re.search("ax[ie]s|dim|length", name) for name in op.params):
        return False
    dtypes = tuple(graph.avals[v].dtype for v in op.inputs)
    try:
        return _takes_scalars(op.primitive, tuple(op.params.items()), dtypes)
    except (TypeError, ValueError, IndexError, AssertionError):
        return False


@lru_cache(maxsize=512)
def _takes_scalars(primitive: Any, params: tuple[Any, ...], dtypes: tuple[Any, ...]) -> bool:
    op, scalars = Op(primitive, dict(params), (), ()), [jax.ShapeDtypeStruct((), x) for x in dtypes]
    return [x.shape for x in jax.eval_shape(op.apply, scalars)] == [()]


def window(shape: Shape, starts: Sequence[Any], sizes: Shape) -> tuple[slice, ...]:
    """Where a dynamic slice lies, once JAX has clamped it into the array."""
    firsts = np.clip(np.array(starts, int), 0, np.subtract(shape, sizes))
    return tuple(map(slice, firsts, firsts + sizes))


def places(op: Op, shape: Shape, indices: np.ndarray, moved: Shape) -> np.ndarray:
    """For each value that a gather or a scatter moves, its flat index in an array of ``shape``.

    It is -1 where the operation fills the value in, or drops it.
    """
    offsets, collapsed, indexed, batched, index_batched = map(tuple, op.params["dimension_numbers"])
    grid, starts = np.indices(moved, sparse=True), np.expand_dims(indices, offsets)
    sliced = (axis for axis in range(len(shape)) if axis not in (*collapsed, *batched))
    along = dict(zip(sliced, offsets, strict=True))
    batch = [axis for axis in range(len(moved)) if axis not in offsets]
    flat, inside = np.zeros((), int), np.ones((), bool)
    for axis, size in enumerate(shape):
        at, room = (
            (grid[along[axis]], size - moved[along[axis]]) if axis in along else (0, size - 1)
        )
        if axis in indexed:
            start = starts[..., indexed.index(axis)].astype(int)
            at, inside = at + start.clip(0, room), inside & (start >= 0) & (start <= room)
        elif axis in batched:
            at = grid[batch[index_batched[batched.index(axis)]]]
        flat = flat * size + at
    clamps = op.params["mode"] != GatherScatterMode.FILL_OR_DROP
    return np.broadcast_to(np.where(inside | clamps, flat, -1), moved)
