"""A flat list of JAX operations that compares equal to any other trace of the same code."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_mgp.compute import jax_internals
from numpyro_mgp.compute.jax_internals import Aval, Jaxpr, Literal, Primitive
from numpyro_mgp.compute.seeds import is_key


class Op(NamedTuple):
    """One JAX equation, reading and writing numbered variables."""

    primitive: Primitive
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def apply(self, values: Sequence[Any], **changes: Any) -> Sequence[Any]:
        params = self.primitive.get_bind_params(self.params | changes)
        result = self.primitive.bind(*values, **params)
        return result if self.primitive.multiple_results else [result]

    def walk(self) -> Iterator["Op"]:
        """This operation, and all those within its loop, branches or function."""
        yield self
        for body in jax_internals.bodies(self.params):
            for op in from_jaxpr(body)[0].ops:
                yield from op.walk()

    @property
    def derivative(self) -> Jaxpr | None:
        """The code of its custom derivative, unless that is one of JAX's own or has no code."""
        if not jax_internals.has_foreign_rule(self.primitive, self.params):
            return None
        return _trace_rule(_Same(self))


# Gives an operation's results from the values of its inputs.
Apply = Callable[[Op, Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Graph:
    """Operations in order. ``inputs`` and ``data`` are the variables a caller fills."""

    ops: tuple[Op, ...]
    inputs: tuple[int, ...]
    data: tuple[int, ...]
    outputs: tuple[int, ...]
    literals: Mapping[int, Any]
    avals: Mapping[int, Aval]

    @cached_property
    def _key(self) -> Hashable:
        return _intern(_structure(self, with_rules=True))

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and (self._key is other._key or self._key == other._key)

    @cached_property
    def size(self) -> int:
        return max((self.avals[v].size for op in self.ops for v in op.outputs), default=1)

    def environment(self, data: Sequence[Any], inputs: Sequence[Any]) -> dict[int, Any]:
        given = zip(self.data + self.inputs, (*data, *inputs), strict=True)
        return {**self.literals, **dict(given)}

    def types(self, variables: Iterable[int]) -> list[jax.ShapeDtypeStruct]:
        avals = (self.avals[v] for v in variables)
        return [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]

    def evaluate(
        self, data: Sequence[Any], inputs: Sequence[Any], apply: Apply = Op.apply
    ) -> list[Any]:
        env = self.environment(data, inputs)
        for op in self.ops:
            results = apply(op, [env[v] for v in op.inputs])
            env.update(zip(op.outputs, results, strict=True))
        return [env[v] for v in self.outputs]

    def ancestors(self, variables: Iterable[int]) -> set[int]:
        """The given variables and all that they are computed from."""
        found = set(variables)
        for op in reversed(self.ops):
            if found.intersection(op.outputs):
                found.update(op.inputs)
        return found

    def descendants(self, variables: Iterable[int]) -> set[int]:
        """The given variables and all that are computed from them."""
        found = set(variables)
        for op in self.ops:
            if found.intersection(op.inputs):
                found.update(op.outputs)
        return found


@lru_cache(maxsize=512)
def _intern(key: Hashable) -> Hashable:
    """One object for equal keys, since ``jit`` compares graphs on every call."""
    return key


def from_jaxpr(closed: Jaxpr) -> tuple[Graph, list[Any]]:
    """Inline nested ``jit`` calls and lift out the data, which is returned apart."""
    ops: list[Op] = []
    data: dict[int, Any] = {}
    literals: dict[int, Any] = {}
    avals: dict[int, Aval] = {}
    numbers = count()

    def declare(aval: Aval) -> int:
        avals[number := next(numbers)] = aval
        return number

    def constant(value: Any, aval: Aval) -> int:
        number = declare(aval)
        if not isinstance(value, jax.Array):
            value = np.asarray(value, aval.dtype)
        (literals if _is_plain(value) else data)[number] = value
        return number

    def inline(closed: Jaxpr, inputs: Sequence[int]) -> tuple[int, ...]:
        jaxpr = closed.jaxpr
        env = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            env[var] = constant(value, var.aval)

        def read(atoms: Sequence[Any]) -> tuple[int, ...]:
            return tuple(
                constant(a.val, a.aval) if isinstance(a, Literal) else env[a] for a in atoms
            )

        for eqn in jaxpr.eqns:
            if jax_internals.is_jit(eqn.primitive):
                outputs = inline(eqn.params["jaxpr"], read(eqn.invars))
            else:
                outputs = tuple(declare(var.aval) for var in eqn.outvars)
                ops.append(Op(eqn.primitive, eqn.params, read(eqn.invars), outputs))
            env.update(zip(eqn.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    inputs = tuple(declare(var.aval) for var in closed.jaxpr.invars)
    outputs = inline(closed, inputs)
    graph = Graph(tuple(ops), inputs, tuple(data), outputs, literals, avals)
    return graph, list(data.values())


def _is_plain(value: Any) -> bool:
    """Whether a constant is like 2 or 0.5, which XLA simplifies, or may be data."""
    if not isinstance(value, np.ndarray) or value.ndim:
        return False
    if value.dtype.kind != "f" or not np.isfinite(value):
        return True
    return bool(abs(value) <= 2 and (2 * value) % 1 == 0)


@dataclass(frozen=True)
class _Same:
    """Equal for the operations that one equation gave, whose parameters may have no hash."""

    op: Op

    def __hash__(self) -> int:
        return id(self.op.params)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.op.params is other.op.params


@lru_cache(maxsize=64)
def _trace_rule(same: _Same) -> Jaxpr | None:
    op = same.op
    inner, _ = from_jaxpr(op.params["call_jaxpr"])
    types = inner.types(inner.inputs)
    first = op.params["num_consts"]
    free = [i for i, x in enumerate(types) if i >= first and jnp.issubdtype(x.dtype, jnp.inexact)]

    def differentiate(*values: jax.Array) -> Any:
        def fn(moved: dict[int, jax.Array]) -> Sequence[jax.Array]:
            return op.apply([moved.get(i, x) for i, x in enumerate(values)])

        point = {i: values[i] for i in free}
        if op.primitive.name == "custom_jvp_call":
            return jax.jvp(fn, (point,), (point,))
        results, pull = jax.vjp(fn, point)
        return pull(results)

    try:
        return jax.make_jaxpr(differentiate)(*types)
    except jax.errors.UnexpectedTracerError:
        raise
    except Exception:  # a rule may refuse inputs by which the model never differentiates
        return None


def _structure(graph: Graph, with_rules: bool) -> Hashable:
    # Variables are renumbered by first use, so unrelated code leaves no mark.
    order: dict[int, int] = {}

    def name(variables: Iterable[int]) -> Hashable:
        return tuple(
            repr(graph.literals[v]) if v in graph.literals else order.setdefault(v, len(order))
            for v in variables
        )

    def rule(op: Op) -> Hashable:
        """A rule may close over values that its function lacks, and it may call itself."""
        if not with_rules or not jax_internals.has_foreign_rule(op.primitive, op.params):
            return None
        code = op.derivative
        return _Same(op) if code is None else _describe(code, with_rules=False)

    ends = name(graph.inputs), name(graph.data)
    ops = tuple(
        (
            op.primitive,
            _describe(op.params, with_rules),
            rule(op),
            name(op.inputs),
            name(op.outputs),
        )
        for op in graph.ops
    )
    types = tuple((graph.avals[v].shape, graph.avals[v].dtype) for v in order)
    return ends, ops, name(graph.outputs), types


def _describe(value: Any, with_rules: bool) -> Hashable:
    """A hashable stand-in for an operation's parameters, equal across traces."""
    if (closed := jax_internals.as_closed(value)) is not None:
        graph, data = from_jaxpr(closed)
        return _structure(graph, with_rules), _describe(data, with_rules)
    if isinstance(value, dict):
        # `out_trees` is a new function in each trace, and tells no more than the rule's code.
        return tuple((k, _describe(x, with_rules)) for k, x in value.items() if k != "out_trees")
    if isinstance(value, list | tuple):
        return tuple(_describe(item, with_rules) for item in value)
    if isinstance(value, np.ndarray | jax.Array):
        value = jax.random.key_data(value) if is_key(value) else value
        return value.shape, np.asarray(value).tobytes()
    if source := jax_internals.rule_source(value):  # which each trace wraps anew
        return source
    return value if isinstance(value, Hashable) else object()
