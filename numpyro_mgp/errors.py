"""What the library raises, and the checks of options that every method shares."""

import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real

MEMORY_LIMIT = 4 * 2**30
_PACKAGE = os.path.dirname(__file__) + os.sep

_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


class ModelError(ValueError):
    """The method cannot give a right answer for this model.

    The message names the cause and a remedy.

    Example:
        >>> import jax, numpyro_mgp as mgp
        >>> try:
        ...     mgp.Bayes(lambda: None).run(jax.random.key(0))
        ... except mgp.ModelError as error:
        ...     print(error)
        The model has no latent sample site, ...
    """


class DataError(ValueError):
    """The data or an option cannot be used as given.

    The message names the cause and a remedy.

    Example:
        >>> import numpyro_mgp as mgp
        >>> try:
        ...     mgp.bag(mgp.MGP(mgp.engines.GaussianMean()), num_bags=0)
        ... except mgp.DataError as error:
        ...     print(error)
        `num_bags` is 0. Pass a whole number of at least 1.
    """


class ReliabilityWarning(UserWarning):
    """The run finished, but one of its checks says not to trust it as it stands.

    Example:
        To make every such doubt an error:

        >>> import warnings, jax, numpy as np, numpyro_mgp as mgp
        >>> with warnings.catch_warnings(action="error", category=mgp.ReliabilityWarning):
        ...     fit = mgp.MGP(mgp.engines.GaussianMean()).run(jax.random.key(0), np.arange(9.0))
    """


def warn(message: str, category: type[Warning] = ReliabilityWarning) -> None:
    """Warn at the line that called the library."""
    if category is ReliabilityWarning and (messages := _collected.get()) is not None:
        messages.append(message)
    else:
        warnings.warn(message, category, stacklevel=_caller_level())


def _caller_level() -> int:
    """Just beyond our outermost frame, since JAX's and Python's own come between ours."""
    frame, depth, level = inspect.currentframe(), 0, 0
    while frame is not None:
        depth += 1
        level = depth if frame.f_code.co_filename.startswith(_PACKAGE) else level
        frame = frame.f_back
    return level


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


def check_positive(name: str, value: object, below: float = float("inf")) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < below:
        raise DataError(f"`{name}` is {value!r}. Pass a number between 0 and {below}.")


def check_memory(num_bytes: float, what: str, remedy: str) -> None:
    """Refuse, before any work, a request that would not fit in memory."""
    if num_bytes > MEMORY_LIMIT:
        raise DataError(
            f"{what} would take {num_bytes / 2**30:,.1f} GiB of memory, and the limit "
            f"is {MEMORY_LIMIT // 2**30} GiB. {remedy}"
        )
