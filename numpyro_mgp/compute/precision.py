"""Do a run again in float64 when 32 bits prove too few for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

import jax
import numpy as np

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.errors import DataError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Why this thread's run is in float64: empty if it was not moved there, and None outside a run.
_reason: ContextVar[str | None] = ContextVar("reason", default=None)


class PrecisionError(DataError):
    """The numbers have too few bits. A user sees this only if float64 has too few as well."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause} Centre and scale the data, and cast nothing to 32 bits in the model."


def precise(run: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Repeat a call in scoped float64 if it raises `PrecisionError` in float32.

    Of nested calls the outermost repeats, so that all that it traces has one precision.
    """

    @wraps(run)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if _reason.get() is not None:
            return run(*args, **kwargs)
        try:
            with _attempt(""):
                return run(*args, **kwargs)
        except PrecisionError as error:
            if float_dtype() == np.float64:
                raise
            cause = error.cause
        with jax.enable_x64(), _attempt(cause):
            return run(*args, **kwargs)

    return wrapper


@contextmanager
def _attempt(reason: str) -> Iterator[None]:
    token = _reason.set(reason)
    try:
        # The user's rules for promotion are for their own code; ours and Optimistix's broadcast.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            yield
    finally:
        _reason.reset(token)


def precision_attrs() -> dict[str, str]:
    """What a fit records of the run that is making it."""
    attrs, reason = {"precision": float_dtype().name}, _reason.get()
    return attrs | {"precision_reason": reason} if reason else attrs


def require_precision(recorded: str | None) -> None:
    """Go on with a fit or a checkpoint in the precision that it has."""
    if recorded == "float64" and float_dtype() != np.float64:
        raise PrecisionError("The earlier draws were made in float64.")
