"""A call's arguments and columns by name: read, replaced, and compared row by row."""

import jax
import numpy as np
import pandas as pd

from numpyro_mgp.data.call import Argument, Call, Kwargs, as_arrays
from numpyro_mgp.data.columns import INDEX, Column, Path, columns_of, is_traced, with_columns
from numpyro_mgp.errors import DataError


def intervene(call: Call, given: Call, changes: Kwargs) -> tuple[Call, Call]:
    """Replace arguments or columns, in a call and in the one that it was converted from."""
    for name, value in changes.items():
        path = (name,) if name in given.arguments else _path_of(given, name)
        _check_labels(name, columns_of(given).get(path), value)
        if len(path) == 1:
            call, given = call.changed({name: value}), given.changed({name: value})
            continue
        given = _with_column(given, path, value)
        if path in columns_of(call):
            call = _with_column(call, path, value)
        else:  # the model takes the frame as a matrix
            call = call.changed({path[0]: given.arguments[path[0]]})
    return call, given


def row_values(call: Call, option: str, values: Argument, num_rows: int) -> pd.Series:
    """A value for each row, given as such or as the name of an argument or a column."""
    if isinstance(values, str):
        values = columns_of(call)[_path_of(call, values)].values
    is_category = isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)
    values = pd.Categorical(values) if is_category else np.asarray(as_arrays(values))
    if values.shape != (num_rows,):
        raise DataError(
            f"`{option}` has shape {values.shape}, but the data have {num_rows} rows. Pass one "
            "value for each row."
        )
    if (missing := pd.isna(values)).any():
        raise DataError(
            f"`{option}` has {missing.sum()} missing values, the first at row {missing.argmax()}. "
            "Fill them in, or remove those rows."
        )
    return pd.Series(values)


def unchanged_rows(before: Call, after: Call, num_rows: int) -> np.ndarray:
    """The rows that an intervention leaves as they were, and so are in its arm."""
    same, old = np.ones(num_rows, bool), columns_of(before)
    for path, column in columns_of(after).items():
        if INDEX in path:
            continue
        equal = np.array(False)
        if path in old and not is_traced(column) and column.values.shape == old[path].values.shape:
            equal = _equal(np.asarray(old[path].values), np.asarray(column.values))
        if equal.shape[:1] == (num_rows,):
            same &= equal.reshape(num_rows, -1).all(1)
        elif not equal.all():
            raise DataError(
                f"`{'.'.join(path)}` has no fixed value for each of the {num_rows} rows, so it "
                "does not show which arm a row was in. Give the model each row's own arm."
            )
    return same


def _equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f" and b.dtype.kind == "f":  # one may have been rounded to float32
        return np.isclose(a, b, rtol=1e-6, atol=0, equal_nan=True)
    a, b = (np.where(pd.isna(x), np.array(None), x) for x in (a, b))
    return np.asarray(a == b)


def _path_of(call: Call, name: str) -> Path:
    paths = [path for path in columns_of(call) if INDEX not in path]
    found = [(name,)] if (name,) in paths else [path for path in paths if path[-1] == name]
    if not found:
        known = sorted({*call.arguments, *(path[-1] for path in paths)})
        raise DataError(
            f"The model has no argument `{name}`, nor such a column. Use one of {known}."
        )
    if len(found) > 1:
        raise DataError(
            f"`{name}` could be any of {['.'.join(path) for path in found]}. Pass the whole "
            "argument, or rename a column."
        )
    return found[0]


def _check_labels(name: str, column: Column | None, value: Argument) -> None:
    """A misspelt arm would equal no other, and be taken for the reference arm."""
    if column is None or is_traced(column) or not (column.is_text or isinstance(value, str)):
        return
    known = pd.Series(np.ravel(column.values)).dropna().unique().tolist()
    new = pd.Series(np.ravel(np.asarray(value, object))).dropna()
    if len(unseen := new[~new.isin(known)]):
        raise DataError(
            f"`{name}` has the labels {unseen.unique()[:5].tolist()}, which no fitted row has. "
            f"Use one of {known[:20]}."
        )


def _with_column(call: Call, path: Path, value: Argument) -> Call:
    columns = {at: x for at, x in columns_of(call).items() if at[0] == path[0]}
    old = columns[path].values
    if isinstance(value, jax.core.Tracer):
        return with_columns(call, columns | {path: Column(value, "jax")})
    new = np.asarray(as_arrays(value))
    if new.shape not in ((), old.shape):
        raise DataError(
            f"`{path[-1]}` has shape {old.shape}. Pass that, or one value for all rows."
        )
    new = np.broadcast_to(new, old.shape)
    if isinstance(old, pd.Categorical):
        values = pd.Categorical(new, dtype=old.dtype)
    else:
        values = cast if np.array_equal(cast := new.astype(old.dtype), new) else new
    return with_columns(call, columns | {path: columns[path].with_values(values)})
