"""Compile a program and run it, once or over many draws."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from numpyro_mgp.batching import chunk_size, chunks, concatenate, map_batch
from numpyro_mgp.runtime import call_compiled, jit, parallel_map

if TYPE_CHECKING:
    from numpyro_mgp.tracing.program import Program

# Below this many values, optimising a program costs more than it saves.
_SMALL = 5000


def _call(program: "Program", *args: Any, how: Callable[..., Any] | None) -> Any:
    return program(*args) if how is None else how(program, *args)


_unoptimised, _optimised = (jit(_call, level, static_argnames="how") for level in (0, 1))


def run(
    program: "Program", *args: Any, how: Callable[..., Any] | None = None, hot: bool = False
) -> Any:
    """Call ``program(*args)``, or ``how(program, *args)``. ``hot`` code is run very often."""
    compiled = _optimised if hot or program.size > _SMALL else _unoptimised
    return call_compiled(compiled, program, *args, how=how)


def _mapped(program: "Program", *batches: Any) -> Any:
    return map_batch(lambda args: program(*args), batches)


def batch_size(program: "Program") -> int:
    sizes = (program.graph.avals[v].size for v in program.graph.inputs)
    return chunk_size(max(program.size, *sizes))


def map_in_batches(
    program: "Program",
    total: int,
    inputs: Callable[[Any], Any],
    label: str = "",
    progress_bar: bool | None = False,
) -> Any:
    """Run a program ``total`` times. ``inputs(indices)`` stacks the arguments of some."""

    def batch(indices: Any) -> Any:
        return run(program, *inputs(indices), how=_mapped, hot=program.size > 500)

    parts = parallel_map(batch, chunks(total, batch_size(program)), label, progress_bar)
    return jax.tree.map(lambda x: x[:total], concatenate(parts))
