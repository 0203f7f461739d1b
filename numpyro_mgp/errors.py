"""What the library raises, and the checks of options that every method shares."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any

MEMORY_LIMIT = 4 * 2**30

_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


class ModelError(ValueError):
    """The method cannot give a right answer for this model."""


class DataError(ValueError):
    """The data or an option cannot be used as given."""


class ReliabilityWarning(UserWarning):
    """The run finished, but one of its checks says not to trust it as it stands."""


def warn(message: str) -> None:
    if (messages := _collected.get()) is not None:
        messages.append(message)
    else:
        warnings.warn(message, ReliabilityWarning, stacklevel=2)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Hold this thread's warnings back, to be given by another process or a later run."""
    token = _collected.set(messages := list[str]())
    try:
        yield messages
    finally:
        _collected.reset(token)


def check_count(name: str, value: object, minimum: int = 1) -> None:
    """Refuse an option that is not a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise DataError(f"`{name}` is {value!r}. Pass a whole number of at least {minimum}.")


def check_positive(name: str, value: Any, below: float = float("inf")) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < below:
        raise DataError(f"`{name}` is {value!r}. Pass a number between 0 and {below}.")


def check_memory(num_bytes: float, what: str, remedy: str) -> None:
    """Refuse, before any work, a request that would not fit in memory."""
    if num_bytes > MEMORY_LIMIT:
        raise DataError(
            f"{what} would take {num_bytes / 2**30:,.1f} GiB of memory, and the limit "
            f"is {MEMORY_LIMIT // 2**30} GiB. {remedy}"
        )
