"""Outcomes and design matrices as checked arrays, for what takes them with no model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from numpyro_mgp.errors import DataError


def outcome(y: Any) -> np.ndarray:
    values = numbers("y", y)
    if values.ndim == 2 and values.shape[1] == 1:
        return values[:, 0]
    if values.ndim != 1:
        raise DataError(f"`y` has shape {values.shape}. Pass one outcome for each row.")
    return values


def regression(X: Any, y: Any) -> dict[str, np.ndarray]:
    return {"X": design(X), "y": outcome(y)}


def design(X: Any) -> np.ndarray:
    values = numbers("X", np.column_stack(list(X.values())) if isinstance(X, Mapping) else X)
    if values.ndim not in (1, 2) or 0 in values.shape[1:]:
        raise DataError(f"`X` has shape {values.shape}. Pass a row for each observation.")
    return values[:, None] if values.ndim == 1 else values


def column_names(X: Any) -> list[str] | None:
    """The names in a data frame, a dict or a named series."""
    names = X if isinstance(X, Mapping) else getattr(X, "columns", [getattr(X, "name", None)])
    return None if any(name in (None, "") for name in names) else [str(name) for name in names]


def numbers(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"`{name}` is not an array of numbers ({error}). Encode text as indicator columns."
        ) from error
    if (bad := ~np.isfinite(np.atleast_1d(array))).any():
        raise DataError(
            f"`{name}` has {bad.sum()} missing, NaN or infinite values, the first in row "
            f"{np.argwhere(bad)[0, 0]}. Remove those rows."
        )
    return array
