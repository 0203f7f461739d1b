"""Carry sets of input values through a program, one operation at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_mgp.compute.jax_internals import Aval, as_closed
from numpyro_mgp.compute.seeds import is_key
from numpyro_mgp.compute.tracing.graph import Graph, Op, from_jaxpr
from numpyro_mgp.compute.tracing.movement import MOVES, Shape, is_elementwise, places, window
from numpyro_mgp.compute.tracing.set_table import CONSTANT, MAX_MEMBERS, ZERO, SetTable, distinct

_KEEP_ZERO = {"abs", "add", "add_any", "convert_element_type", "neg", "reduce_sum", "sqrt", "sub"}
# Enough to compute indices and masks, which nested programs do not have ready.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "and": np.bitwise_and, "or": np.bitwise_or},
    **{"not": np.invert, "convert_element_type": np.asarray},
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}


class Tracked(NamedTuple):
    """An array: the set that each of its entries depends on, or the entries themselves."""

    numbers: np.ndarray | None  # of the sets; None if the entries are known
    known: Any = None

    @property
    def sets(self) -> np.ndarray:
        if self.numbers is not None:
            return self.numbers
        nonzero = _compact(self.known) != 0
        sets = np.array(CONSTANT) if nonzero.all() else nonzero.view(np.int8)
        return np.broadcast_to(sets, self.known.shape)

    @property
    def varies(self) -> bool:
        return self.numbers is not None and _compact(self.numbers).max(initial=0) > CONSTANT

    def map(self, fn: Callable[[np.ndarray], Any]) -> "Tracked":
        return Tracked(None, fn(self.known)) if self.numbers is None else Tracked(fn(self.numbers))


def _constant(array: Any) -> Tracked:
    return Tracked(np.array(CONSTANT)) if is_key(array) else Tracked(None, np.asarray(array))


def _compact(array: np.ndarray) -> np.ndarray:
    """Without the repeats of a broadcast."""
    return np.asarray(array[tuple(slice(None if step else 1) for step in array.strides)])


@dataclass(frozen=True)
class Propagation:
    table: SetTable
    sees_zeros: bool = True  # in elementwise products and in `where`

    def run(self, graph: Graph, data: Sequence[Any], inputs: Sequence[Tracked]) -> list[Tracked]:
        def shaped(variable: int, value: Tracked) -> Tracked:
            return value.map(lambda x: np.broadcast_to(x, graph.avals[variable].shape))

        constants = {**graph.literals, **dict(zip(graph.data, data, strict=True))}
        env = {v: shaped(v, _constant(x)) for v, x in constants.items()}
        env |= {v: shaped(v, x) for v, x in zip(graph.inputs, inputs, strict=True)}
        for op in graph.ops:
            results = self._apply(graph, op, [env[v] for v in op.inputs])
            env |= {v: shaped(v, x) for v, x in zip(op.outputs, results, strict=True)}
        return [env[v] for v in graph.outputs]

    def _apply(self, graph: Graph, op: Op, values: list[Tracked]) -> list[Tracked]:
        avals = [graph.avals[v] for v in op.outputs]
        name, params, shape = op.primitive.name, op.params, avals[0].shape
        if not any(aval.size for aval in avals):
            return [Tracked(np.array(ZERO))] * len(avals)
        is_known = all(x.numbers is None for x in values)
        if name == "iota":
            return [Tracked(None, np.indices(shape, sparse=True)[params["dimension"]])]
        if is_known and name in _ARITHMETIC:
            with np.errstate(all="ignore"):
                result = _ARITHMETIC[name](*(_compact(x.known) for x in values))
                return [Tracked(None, np.asarray(result).astype(avals[0].dtype))]
        if name in MOVES:
            moved = MOVES[name](*(x.known if is_known else x.sets for x in values), **params)
            moved = moved if op.primitive.multiple_results else [moved]
            return [Tracked(None, x) if is_known else Tracked(x) for x in moved]
        if name in ("gather", "dynamic_slice"):
            return [(self._gather if name == "gather" else self._slice)(op, values, shape)]
        if name in ("scan", "while", "cond"):
            return getattr(self, f"_{name}")(op, values, avals)
        if inner := params.get("call_jaxpr", params.get("jaxpr")):
            body, data = _graph_of(inner)
            if len(body.inputs) == len(values) and len(body.outputs) == len(avals):
                return self.run(body, data, values)
        sets = self._combine(graph, op, values, shape)
        return [Tracked(sets if sets.ndim <= x.ndim else sets[..., 0]) for x in avals]

    def _combine(self, graph: Graph, op: Op, values: list[Tracked], shape: Shape) -> np.ndarray:
        name, params = op.primitive.name, op.params
        if self.sees_zeros and name == "select_n" and values[0].numbers is None:
            return _ARITHMETIC[name](
                _compact(values[0].known), *(_compact(x.sets) for x in values[1:])
            )
        if self.sees_zeros and name in ("mul", "div"):
            zero = _compact(values[0].sets) == ZERO
            zero = zero | (_compact(values[1].sets) == ZERO) if name == "mul" else zero
            sets = self._union(values)
            return np.where(zero, ZERO, _compact(sets)) if zero.any() else sets
        if name == "dot_general":
            return self._dot(values[0].sets, values[1].sets, params["dimension_numbers"]).reshape(
                shape
            )
        if name.startswith("scatter") and values[1].numbers is None:
            return self._scatter(op, values[0].sets, values[1].known, values[2].sets)
        if name == "dynamic_update_slice" and all(x.numbers is None for x in values[2:]):
            sets, update = values[0].sets.astype(int), values[1].sets
            sets[window(shape, [x.known for x in values[2:]], update.shape)] = update
            return sets
        if name in ("add", "add_any", "sub") and all(x.numbers is not None for x in values):
            return self._merge([x.sets for x in values])
        if is_elementwise(graph, op):
            return (
                values[0].sets if len(values) == 1 and name in _KEEP_ZERO else self._union(values)
            )
        if name.startswith(("reduce_", "argm")) and "axes" in params:
            sets = self._reduce(values[0].sets, params["axes"]).squeeze(tuple(params["axes"]))
            return sets if name in _KEEP_ZERO else _nonzero(sets)
        return self._union([Tracked(self._mixed(op, i, x.sets)) for i, x in enumerate(values)])

    def _mixed(self, op: Op, operand: int, sets: np.ndarray) -> np.ndarray:
        """The union over the axes that an operation mixes: all of them, unless it is known."""
        name, params = op.primitive.name, op.params
        if name.startswith("cum") or name == "sort":
            return self._reduce(sets, [params["dimension" if name == "sort" else "axis"]])
        if name == "triangular_solve" and operand == 1:
            return self._reduce(sets, [sets.ndim - 1 - params["left_side"]])
        if name in ("triangular_solve", "cholesky", "eigh"):
            return self._reduce(sets, [sets.ndim - 2, sets.ndim - 1])
        return self._reduce(sets, range(sets.ndim)).reshape(())

    def _merge(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        return self.table.merge(np.stack(np.broadcast_arrays(*map(_compact, operands)), -1))

    def _union(self, values: Sequence[Tracked]) -> np.ndarray:
        varying = [x.sets for x in values if x.varies] or [np.array(CONSTANT)]
        return _nonzero(varying[0] if len(varying) == 1 else self._merge(varying))

    def _reduce(self, sets: np.ndarray, axes: Iterable[int]) -> np.ndarray:
        """The unions over some axes, which stay with a length of 1."""
        sets, axes = _compact(sets), tuple(axes)
        shape = [1 if axis in axes else size for axis, size in enumerate(sets.shape)]
        if not sets.size:
            return np.full(shape, ZERO)
        return self.table.merge(np.moveaxis(sets, axes, range(-len(axes), 0)).reshape(*shape, -1))

    def _dot(self, left: np.ndarray, right: np.ndarray, numbers: Any) -> np.ndarray:
        def arranged(sets: np.ndarray, contracted: Shape, batch: Shape) -> np.ndarray:
            free = [axis for axis in range(sets.ndim) if axis not in (*contracted, *batch)]
            parts: Any = batch, free, contracted
            sizes = [int(np.prod([sets.shape[axis] for axis in part])) for part in parts]
            return sets.transpose(*batch, *free, *contracted).reshape(sizes)

        left, right = map(arranged, (left, right), *numbers)
        sides = self._product(left, right), self._product(right, left).swapaxes(1, 2)
        return np.broadcast_to(self._merge(sides), (*left.shape[:2], right.shape[1]))

    def _product(self, other: np.ndarray, sets: np.ndarray) -> np.ndarray:
        """What ``sets`` (batch, n, k) give to their product with ``other`` (batch, m, k)."""
        if not Tracked(sets).varies:
            return np.full((1, 1, 1), ZERO if Tracked(other).varies else CONSTANT)
        if _compact(other).min(initial=CONSTANT) == ZERO:
            used = (other != ZERO).reshape(-1, other.shape[2])
            batch = np.arange(len(used)) // other.shape[1]
            first, inverse = distinct(np.column_stack([np.packbits(used, 1), batch]))
            if len(first) * sets[0].size < 4 * MAX_MEMBERS:
                merged = self.table.merge(np.where(used[first, None], sets[batch[first]], ZERO))
                return merged[inverse].reshape(*other.shape[:2], -1)
        return self._reduce(sets, [2]).swapaxes(1, 2)

    def _gather(self, op: Op, values: list[Tracked], shape: Shape) -> Tracked:
        (operand, indices), numbers = values, op.params["dimension_numbers"]
        sets = operand.sets
        if indices.numbers is None:
            at = places(op, sets.shape, indices.known, shape)
            if at.min() >= 0:
                return operand.map(lambda x: x.ravel()[at])
            return Tracked(np.append(sets.astype(int), CONSTANT)[at])
        anywhere = np.broadcast_to(self._reduce(sets, numbers.start_index_map), sets.shape)
        taken = anywhere.ravel()[places(op, sets.shape, 0 * indices.numbers, shape)]
        chooser = self._reduce(indices.numbers, [indices.numbers.ndim - 1])[..., 0]
        return Tracked(self._merge([taken, np.expand_dims(chooser, numbers.offset_dims)]))

    def _slice(self, op: Op, values: list[Tracked], shape: Shape) -> Tracked:
        operand, *starts = values
        whole = operand.sets.shape
        at = window(whole, [x.known if x.numbers is None else 0 for x in starts], shape)
        if free := [axis for axis, x in enumerate(starts) if x.numbers is not None]:
            anywhere = np.broadcast_to(self._reduce(operand.sets, free), whole)
            return Tracked(self._union([Tracked(anywhere[at]), *starts]))
        return operand.map(lambda x: x[at])

    def _scatter(
        self, op: Op, sets: np.ndarray, indices: np.ndarray, new: np.ndarray
    ) -> np.ndarray:
        at, old = places(op, sets.shape, indices, new.shape), sets.astype(int).ravel()
        if op.primitive.name == "scatter":
            old[at[at >= 0]] = ZERO
        owners = np.append(np.arange(old.size), at[at >= 0])
        return self.table.unite(owners, np.append(old, new[at >= 0]), old.size).reshape(sets.shape)

    def _cond(self, op: Op, values: list[Tracked], avals: list[Aval]) -> list[Tracked]:
        which, *operands = values
        results = [self.run(*_graph_of(branch), operands) for branch in op.params["branches"]]
        if which.numbers is None:
            return results[int(which.known)]
        return [Tracked(self._union([which, *cases])) for cases in zip(*results, strict=True)]

    def _while(self, op: Op, values: list[Tracked], avals: list[Aval]) -> list[Tracked]:
        first, last = op.params["cond_nconsts"], len(values) - len(avals)
        test, body = _graph_of(op.params["cond_jaxpr"]), _graph_of(op.params["body_jaxpr"])

        def step(carry: list[Tracked]) -> list[Tracked]:
            (going,) = self.run(*test, values[:first] + carry)  # batched on its leading axes
            return [
                Tracked(self._union([x, going.map(_widened_to(x.sets.ndim))]))
                for x in self.run(*body, values[first:last] + carry)
            ]

        return self._closure(step, values[last:])

    def _scan(self, op: Op, values: list[Tracked], avals: list[Aval]) -> list[Tracked]:
        """All steps at once, each from a carry that depends on all that any step's does."""
        (graph, data), length = _graph_of(op.params["jaxpr"]), op.params["length"]
        own = [graph.avals[v] for v in graph.inputs]
        count = sum(
            graph.avals[v].ndim == x.ndim for v, x in zip(graph.outputs, avals, strict=True)
        )
        last = sum(a.ndim == x.sets.ndim for a, x in zip(own, values, strict=True))
        first = last - count
        shapes = [
            jax.ShapeDtypeStruct((length,) * (i >= first) + x.shape, x.dtype, weak_type=x.weak_type)
            for i, x in enumerate(own)
        ]
        axes = [None if i < first else 0 for i in range(len(own))]
        body = from_jaxpr(
            jax.make_jaxpr(jax.vmap(lambda *x: graph.evaluate(data, x), axes))(*shapes)
        )
        steps = np.arange(length)[:: -1 if op.params["reverse"] else 1]
        # NumPyro's `scan` finds each step's latents by a counter in the carry.
        counters = {
            i: Tracked(None, x.known + steps)
            for i, x in enumerate(values[first:last])
            if x.numbers is None and not x.known.ndim and x.known.dtype.kind == "i"
        }

        def every_step(carry: list[Tracked]) -> list[Tracked]:
            given = [counters.get(i, x) for i, x in enumerate(carry)]
            return self.run(*body, values[:first] + given + values[last:])

        start = [Tracked(x.sets) for x in values[first:last]]
        while counters:
            after = every_step(start)
            true = {
                i: x for i, x in counters.items() if np.array_equal(after[i].known, x.known + 1)
            }
            if len(true) == len(counters):
                break
            counters = true

        def step(carry: list[Tracked]) -> list[Tracked]:
            return [Tracked(self._reduce(x.sets, [0])[0]) for x in every_step(carry)[:count]]

        carry = self._closure(step, start)
        return carry + every_step(carry)[count:]

    def _closure(
        self, step: Callable[[list[Tracked]], list[Tracked]], start: list[Tracked]
    ) -> list[Tracked]:
        """What a loop's carry may depend on after any number of steps."""
        carry = [x.sets for x in start]
        while True:
            grown = [
                np.broadcast_to(self._merge([x, y.sets]), x.shape) if x.size else x
                for x, y in zip(carry, step(list(map(Tracked, carry))), strict=True)
            ]
            if all(map(np.array_equal, carry, grown)):
                return list(map(Tracked, carry))
            carry = grown


def _nonzero(sets: np.ndarray) -> np.ndarray:
    return np.maximum(_compact(sets), CONSTANT)


def _widened_to(ndim: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: x.reshape(x.shape + (1,) * (ndim - x.ndim))


def _graph_of(jaxpr: Any) -> tuple[Graph, list[Any]]:
    return from_jaxpr(as_closed(jaxpr) or jaxpr)
