"""A traced function whose code is static and whose data are arrays.

Every run traces the user's Python again, so data in closures, NumPy or pandas is
never stale. A ``Program`` is a pytree keyed by its code, so ``jax.jit`` compiles
again only when the code has changed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from numpyro_mgp.compute.batching import chunk_size, chunks, concatenate, map_batch
from numpyro_mgp.compute.jax_internals import Jaxpr, forget_conversions, without_refs
from numpyro_mgp.compute.runtime import (
    call_compiled,
    float_dtype,
    full_precision,
    jit,
    parallel_map,
)
from numpyro_mgp.compute.tracing.graph import Graph, from_jaxpr
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.errors import ModelError

_EXPANDING = ("broadcast_in_dim", "iota")
# Below this many values, optimising a program costs more than it saves.
_SMALL = 5000


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    data: tuple[Tree, ...]
    graph: Graph = field(metadata={"static": True})
    out_tree: PyTreeDef = field(metadata={"static": True})

    @classmethod
    def trace(cls, fn: Callable[..., Tree], *args: Tree) -> "Program":
        def traced(fn: Callable[..., Tree]) -> Program:
            closed, shapes = _jaxpr(fn, args)
            if any(isinstance(x, jax.Ref) for x in closed.consts):
                raise ModelError(
                    "The model uses a `jax.Ref` that was made outside it, so one evaluation "
                    "could change the next. Call `jax.new_ref` inside the model."
                )
            graph, data = from_jaxpr(without_refs(closed))
            return cls(tuple(data), graph, jax.tree.structure(shapes)).select(lambda x: x)

        program = traced(fn)
        # JAX traces a rule later, when the arrays that it closes over must have values.
        return traced(jax.ensure_compile_time_eval()(fn)) if _leaks(program.graph) else program

    def __call__(self, *args: Tree) -> Tree:
        outputs = self.graph.evaluate(self.data, jax.tree.leaves(args))
        return self.out_tree.unflatten(outputs)

    @property
    def shapes(self) -> Tree:
        """The outputs' shapes and dtypes."""
        avals = (self.graph.avals[v] for v in self.graph.outputs)
        return self.out_tree.unflatten(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals)

    @property
    def size(self) -> int:
        """The number of values in the largest array that the program handles."""
        return self.graph.size

    @property
    def constants(self) -> Tree:
        """The outputs of a folded program, with None for those that use its inputs."""
        known = {**self.graph.literals, **dict(zip(self.graph.data, self.data, strict=True))}
        return self.out_tree.unflatten(
            np.asarray(known[v]) if v in known else None for v in self.graph.outputs
        )

    def select(self, pick: Callable[[Tree], Tree]) -> "Program":
        """The program for a rearranged part of the outputs, without the unused code."""
        outputs, tree = jax.tree.flatten(pick(self.out_tree.unflatten(self.graph.outputs)))
        values = dict(zip(self.graph.data, self.data, strict=True))
        return _pruned(replace(self.graph, outputs=tuple(outputs)), values, tree)

    def fold(self) -> "Program":
        """Compute once all that does not depend on the inputs, such as preprocessing."""
        graph = self.graph
        varying = graph.descendants(graph.inputs)
        # A broadcast is free inside a fused loop and costly to store, so it stays.
        ops = tuple(
            op
            for op in graph.ops
            if varying.intersection(op.outputs) or op.primitive.name in _EXPANDING
        )
        # Constant outputs get numbers of their own, apart from those broadcasts.
        alias = {v: -1 - v for v in graph.outputs if v not in varying}
        made = {v for op in ops for v in op.outputs}
        outputs = tuple(alias.get(v, v) for v in graph.outputs)
        rest = replace(graph, ops=ops, outputs=outputs)
        used = rest.ancestors(outputs) - made - varying - set(graph.literals)
        sources = {v: max(v, -1 - v) for v in sorted(used)}

        values = {**graph.literals, **dict(zip(graph.data, self.data, strict=True))}
        missing = tuple(sorted(set(sources.values()) - set(values)))
        if missing:
            head = replace(graph, inputs=(), outputs=missing)
            computed = run(_pruned(head, values, jax.tree.structure(missing)))
            values.update(zip(missing, computed, strict=True))
        avals = {**graph.avals, **{new: graph.avals[old] for old, new in alias.items()}}
        data = jax.device_put({v: values[source] for v, source in sources.items()})
        return _pruned(replace(rest, data=tuple(sources), avals=avals), data, self.out_tree)


def _jaxpr(fn: Callable[..., Tree], args: tuple[Tree, ...]) -> tuple[Jaxpr, Tree]:
    bits = 32 if float_dtype() == np.float64 else 64
    for _ in range(2):
        # A new function each time, since JAX caches traces by identity.
        with full_precision():
            closed, shapes = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*args)
        # Copies in the other precision may be left from a trace that was not ours.
        if forget_conversions(closed).isdisjoint(np.dtype(f"{k}{bits}") for k in ("float", "int")):
            break
    return closed, shapes


def _leaks(graph: Graph) -> bool:
    """Whether a derivative rule closes over an array that existed only during the trace."""
    try:
        rules = [inner.derivative for op in graph.ops for inner in op.walk()]
    except jax.errors.UnexpectedTracerError:
        return True
    return any(isinstance(x, jax.core.Tracer) for rule in rules if rule for x in rule.consts)


def _pruned(graph: Graph, values: dict[int, Tree], out_tree: PyTreeDef) -> Program:
    used = graph.ancestors(graph.outputs)
    ops = tuple(op for op in graph.ops if used.intersection(op.outputs))
    available = set(graph.data)
    reads = (*(v for op in ops for v in op.inputs), *graph.outputs)
    data = tuple(dict.fromkeys(v for v in reads if v in available))
    pruned = replace(graph, ops=ops, data=data)
    return Program(tuple(values[v] for v in data), pruned, out_tree)


def _call(program: Program, *args: Tree, how: Callable[..., Tree] | None) -> Tree:
    return program(*args) if how is None else how(program, *args)


_unoptimised, _optimised = (jit(_call, level, static_argnames="how") for level in (0, 1))


def run(
    program: Program, *args: Tree, how: Callable[..., Tree] | None = None, hot: bool = False
) -> Tree:
    """Call ``program(*args)``, or ``how(program, *args)``. ``hot`` code is run very often."""
    compiled = _optimised if hot or program.size > _SMALL else _unoptimised
    return call_compiled(compiled, program, *args, how=how)


def _mapped(program: Program, *batches: Tree) -> Tree:
    return map_batch(lambda args: program(*args), batches)


def batch_size(program: Program) -> int:
    sizes = (program.graph.avals[v].size for v in program.graph.inputs)
    return chunk_size(max(program.size, *sizes))


def map_in_batches(
    program: Program,
    total: int,
    inputs: Callable[[np.ndarray], Tree],
    label: str = "",
    progress_bar: bool | None = False,
) -> Tree:
    """Run a program ``total`` times. ``inputs(indices)`` stacks the arguments of some."""

    def batch(indices: np.ndarray) -> Tree:
        return run(program, *inputs(indices), how=_mapped, hot=program.size > 500)

    parts = parallel_map(batch, chunks(total, batch_size(program)), label, progress_bar)
    return jax.tree.map(lambda x: x[:total], concatenate(parts))
