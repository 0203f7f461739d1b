"""The model's trace for all the rows, with each statistic taken from the fitted rows' trace."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.trees import Array
from numpyro_mgp.data.columns import Column
from numpyro_mgp.errors import ModelError
from numpyro_mgp.fitting.preprocessing.drift import without_drift
from numpyro_mgp.fitting.preprocessing.rerun import (
    Filler,
    ModelTrace,
    Point,
    Rerun,
    Shape,
    map_numbers,
    numbers_in,
)


@dataclass(frozen=True)
class Splice:
    fitted: Rerun
    joined: Rerun
    raw: Sequence[Column]  # the joined call's columns
    mends: bool  # or the joined call is taken as it is
    blocks: int  # the copies of the new rows, of which the last is kept. 0 keeps all the rows
    dropped: Collection[str] = ()  # deterministic sites that could not be held
    rows: Collection[int] = ()  # the lengths of the axes of rows, if no more rows are joined

    def __call__(self, point: Point, filler: Filler | None = None) -> ModelTrace:
        (before, trace, shapes), (after, _, longer) = (
            _traced(rerun, point, filler) for rerun in (self.fitted, self.joined)
        )
        arrays = _spliced(before, after, self.raw, self.rows) if self.mends else after()
        fitted_arrays = before.shapes

        def kept(old: Shape, now: Shape) -> Shape:
            pairs = zip(old, now, strict=True)
            return tuple((b - a) // self.blocks if b > a and self.blocks else b for a, b in pairs)

        def visit(path: str, value: Any) -> Any:
            if path not in arrays:
                return value
            array = arrays[path]
            sizes = zip(kept(fitted_arrays[path].shape, array.shape), array.shape, strict=True)
            index = tuple(slice(total - size, None) for size, total in sizes)
            return array[index] if any(x.start for x in index) else array

        parts = map_numbers(_parts(trace), "", visit, lambda at, _: kept(shapes[at], longer[at]))
        return {name: trace[name] | x for name, x in parts.items() if name not in self.dropped}


def _parts(trace: ModelTrace) -> dict[str, dict[str, Any]]:
    return {
        name: {field: msg[field] for field in ("fn", "value", "scale") if field in msg}
        for name, msg in trace.items()
        if msg["type"] in ("sample", "deterministic")
    }


def _traced(
    rerun: Rerun, point: Point, filler: Filler | None
) -> tuple[Program, ModelTrace, dict[str, Shape]]:
    """A program of a trace's arrays, the trace as a template, and its batch shapes."""
    trace: ModelTrace = {}
    shapes: dict[str, Shape] = {}

    def arrays() -> dict[str, Array]:
        trace.update(rerun(point, filler))
        numbers, found = numbers_in(_parts(trace))
        shapes.update(found)
        return {path: x for path, x in numbers.items() if not isinstance(x, int)}

    return Program.trace(arrays), trace, shapes


def _spliced(
    fitted: Program, joined: Program, raw: Sequence[Column], rows: Collection[int]
) -> dict[str, Array]:
    """Run both in step. A value that has one shape in both has no rows, so it is the fitted one."""
    first, second = fitted.graph, joined.graph
    steps = [[(op.primitive, len(op.inputs)) for op in graph.ops] for graph in (first, second)]
    if steps[0] != steps[1] or fitted.out_tree != joined.out_tree:
        raise ModelError("The model does other operations for more rows.")
    old, new = first.environment(fitted.data, ()), second.environment(joined.data, ())
    ops = list(zip(first.ops, second.ops, strict=True))
    pairs = [pair for a, b in ops for pair in zip(a.inputs, b.inputs, strict=True)]
    pairs += zip(first.outputs, second.outputs, strict=True)
    shapes = {(u, v): (first.avals[u].shape, second.avals[v].shape) for u, v in pairs}
    grown = {(a, b) for both in shapes.values() for a, b in zip(*both, strict=False) if a != b}
    constants = {
        pair: (np.asarray(old[pair[0]]), np.asarray(new[pair[1]]))
        for pair, (a, b) in shapes.items()
        if _is_known(old.get(pair[0])) and _is_known(new.get(pair[1])) and (a != b or not a)
    }
    features = [x for _, x in constants.values() if x.ndim]
    lengths = set()
    for (u, v), (before, after) in constants.items():
        if after.ndim:
            new[v] = without_drift(before, after, features, raw)
        elif after.dtype.kind == "i" and any((before + k, after + k) in grown for k in (0, 1)):
            lengths.add((u, v))

    def read(u: int, v: int, is_index: bool = False) -> Array:
        # A length bounds an index as it is, but divides a sum as it was.
        a, b = shapes[u, v]
        has_rows = a != b or any(n in rows for n in a)
        return new[v] if has_rows or (is_index and (u, v) in lengths) else old[u]

    for a, b in ops:
        old.update(zip(a.outputs, a.apply([old[u] for u in a.inputs]), strict=True))
        is_index = not jax.dtypes.issubdtype(second.avals[b.outputs[0]].dtype, np.floating)
        inputs = [read(u, v, is_index) for u, v in zip(a.inputs, b.inputs, strict=True)]
        new.update(zip(b.outputs, b.apply(inputs), strict=True))
    return joined.out_tree.unflatten(map(read, first.outputs, second.outputs))


def _is_known(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | jax.Array) and isinstance(value.dtype, np.dtype)
    return is_array and not isinstance(value, jax.core.Tracer)
