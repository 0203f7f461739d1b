"""Do once the work that the fits of one run have in common, such as reading their model."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from numpyro_mgp.compute.runtime import current_device, float_dtype

Result = TypeVar("Result")

# This thread's results so far, each with its sources, whose ids must not be used again.
_results: ContextVar[dict[Hashable, Any] | None] = ContextVar("results", default=None)


@contextmanager
def sharing() -> Iterator[None]:
    """Keep `shared` results within this block only, since a user may change the data after it."""
    token = _results.set({})
    try:
        yield
    finally:
        _results.reset(token)


def shared(name: Hashable, compute: Callable[[], Result], *sources: object) -> Result:
    """``compute()``, unless `sharing` holds its result for an equal name and the same objects."""
    if (results := _results.get()) is None:
        return compute()
    key = name, float_dtype(), current_device(), *map(id, sources)
    if key not in results:
        results[key] = compute(), sources
    return results[key][0]
