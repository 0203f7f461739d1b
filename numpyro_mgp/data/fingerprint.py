"""What a fit remembers of its arguments, so that a prediction can tell old rows from new."""

import json
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import jax
import numpy as np

from numpyro_mgp.compute.trees import Array
from numpyro_mgp.data.call import Argument, Call, as_arrays, is_frame
from numpyro_mgp.data.columns import with_arguments
from numpyro_mgp.errors import DataError

# For each argument: digests of its numeric arrays, and its column names if it has any.
Fingerprint = Mapping[str, Mapping[str, Any]]

_SAMPLED_VALUES, _MAX_ARRAYS = 10_000, 200


def fingerprint(call: Call) -> Fingerprint:
    return {
        name: {"digests": [digest(x) for x in _arrays(value)], "columns": _columns(value)}
        for name, value in call.arguments.items()
    }


def to_attr(call: Call) -> str:
    return json.dumps(fingerprint(call))


def digest(array: Array) -> str:
    """The same for any container or precision of the same numbers."""
    values = np.ravel(array)
    sample = values[:: len(values) // _SAMPLED_VALUES + 1].astype(np.float32)
    return blake2b(sample.tobytes() + str(len(values)).encode(), digest_size=6).hexdigest()


def is_part_of(call: Call, known: Fingerprint) -> bool:
    """Whether every argument is as it was, but for arrays that are left out."""
    for name, argument in fingerprint(call).items():
        before = iter(known.get(name, {}).get("digests", ()))
        if not all(x in before for x in argument["digests"]):
            return False
    return True


def align(call: Call, known: Fingerprint) -> Call:
    """Put data frames' columns in the order that they had before, and refuse other ones."""
    changes = {}
    for name, value in call.arguments.items():
        given, before = _columns(value), known.get(name, {}).get("columns")
        if not given or not before or given == before:
            continue
        if sorted(given) == sorted(before):
            changes[name] = value[[value.columns[given.index(column)] for column in before]]
        elif len(given) == len(before):
            raise DataError(f"`{name}` has columns {given}, but had {before}. Pass those.")
    return with_arguments(call, changes)


def is_numeric(value: Argument) -> bool:
    is_array = isinstance(value, np.ndarray | jax.Array) and isinstance(value.dtype, np.dtype)
    return is_array and value.ndim > 0 and value.dtype.kind in "biuf"


def _arrays(value: Argument) -> list[np.ndarray]:
    """A matrix gives its columns, as a data frame of the same numbers does."""
    leaves = jax.tree.leaves(as_arrays(value, lambda x: [as_arrays(x[c]) for c in x.columns]))
    arrays = [np.asarray(x) for x in leaves if is_numeric(x)]
    return [x for a in arrays for x in (a.T[:_MAX_ARRAYS] if a.ndim == 2 else [a])][:_MAX_ARRAYS]


def _columns(value: Argument) -> list[str] | None:
    return [str(name) for name in value.columns] if is_frame(value) else None
