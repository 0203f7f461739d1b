"""Find the form of its arguments on which a model runs, and computes what it says."""

import re
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from numpyro_mgp.compute.precision import PrecisionError
from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.data.ambiguity import AmbiguityError, watched
from numpyro_mgp.data.call import Call, as_arrays, columns_in
from numpyro_mgp.data.forms import forms
from numpyro_mgp.data.widening import largest_integer, on_widest
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.model.sites import Message, is_latent, prior_mean, run_model

Result = TypeVar("Result")

_CUBE_WRAPS = 2**21  # in int64
_SQUARE_WRAPS = 46_341  # in int32


def on_first_form(call: Call, attempt: Callable[[Call], Result]) -> Result:
    """`first_form`, for rows whose density is not compared with NumPyro's in float64."""
    if float_dtype() != np.float64:
        arrays = jax.tree.leaves(as_arrays(call.items, lambda x: as_arrays(columns_in(x))))
        concrete = (x for x in arrays if not isinstance(x, jax.core.Tracer))
        if any(largest_integer(x) >= _SQUARE_WRAPS for x in concrete if hasattr(x, "dtype")):
            raise PrecisionError("The arguments hold integers whose products wrap in 32 bits.")
    return first_form(call, attempt)


def first_form(call: Call, attempt: Callable[[Call], Result]) -> Result:
    """Try the model on each form of its arguments, until it accepts one."""
    errors: list[Exception] = []
    for form in forms(call):
        try:
            result = on_widest(form, attempt, _CUBE_WRAPS)
            check_unambiguous(call, form)
            return result
        except PrecisionError:
            raise
        except Exception as error:
            if isinstance(error, OverflowError) and float_dtype() != np.float64:
                raise PrecisionError("The model has an integer beyond 32 bits.") from error
            errors.append(error)
    # The error for the arguments as given may only be that they are not arrays.
    raise _explained(call, errors[1:] + errors[:1])


def check_unambiguous(given: Call, form: Call) -> None:
    """Raise `AmbiguityError` if what the model computes depends on a conversion."""
    if (call := watched(given, form)) is None:
        return

    def substitute_fn(msg: Message) -> jax.Array | None:
        return prior_mean(msg) if is_latent(msg) and not msg["fn"].support.is_discrete else None

    try:
        jax.eval_shape(lambda: run_model(call, substitute_fn, 0) and None)
    except AmbiguityError:
        raise
    except Exception:  # a model that rejects the stand-ins has shown nothing
        return


def _explained(call: Call, errors: list[Exception]) -> Exception:
    for kind in (AmbiguityError, ModelError | DataError):
        if known := [error for error in errors if isinstance(error, kind)]:
            return known[0]
    # A converted frame lacks its columns as attributes, which says nothing of the real fault.
    error = next((x for x in errors if not isinstance(x, AttributeError)), errors[0])
    cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
    given = as_arrays(call.arguments, lambda frame: frame)
    shapes = {name: x.shape for name, x in given.items() if hasattr(x, "shape")}
    explained: Exception
    if re.search("shapes|broadcast|size of plate|invalid|dtype|bounds", cause):
        explained = DataError(
            f"The model cannot run on these data ({cause}). The arrays have shapes "
            f"{shapes}. Check that they hold numbers, in rows of one length."
        )
    else:
        explained = ModelError(
            f"The model cannot run on these arguments ({cause}). Pass the model's own "
            "arguments, as they work for `MCMC.run`."
        )
    explained.__cause__ = error
    return explained
