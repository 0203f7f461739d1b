"""A call's arguments as named columns, whatever holds them, and a call made from such columns."""

import copy
import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from importlib import import_module
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr

from numpyro_mgp.data.call import Argument, Call, columns_in, is_frame, is_grid, native

# An argument's name, then the keys that lead into it.
Path: TypeAlias = tuple[str, ...]
# A NumPy array, a traced one, or pandas' categories, periods or times with a zone.
Values: TypeAlias = Any

INDEX = "<index>"  # the key before each level of a pandas index
_MAX_SETTINGS = 50  # a dict of more scalars is a table of codes, and holds no rows
_NUMBERS = ("integer", "floating", "mixed-integer-float", "boolean", "empty")


class Column(NamedTuple):
    values: Values
    holder: str  # "numpy", "jax", "pandas", "polars", "xarray", "list", "tuple" or "number"

    @property
    def is_text(self) -> bool:
        """Whether it holds labels, as text and categories are."""
        return self.values.dtype.kind == "O"

    def with_values(self, values: Values) -> "Column":
        return Column(values, self.holder)


Columns: TypeAlias = Mapping[Path, Column]


def columns_of(call: Call) -> dict[Path, Column]:
    """The numbers, arrays and columns in the arguments. Other objects are left out."""
    return {at: x for name, value in call.arguments.items() for at, x in _split(value, (name,))}


def with_columns(call: Call, columns: Columns) -> Call:
    """The call with copies of these columns. A data frame that gets any has only those."""
    names = {path[0] for path in columns}
    changes = {k: _built(x, (k,), columns) for k, x in call.arguments.items() if k in names}
    return with_arguments(call, changes)


def shaped_like(call: Call, known: Columns) -> Call:
    """With one column as a vector or a matrix, whichever it was before."""
    columns, changes = columns_of(call), {}
    for path, old in known.items():
        parts = [x for at, x in columns.items() if at[: len(path)] == path and INDEX not in at]
        if len(parts) != 1 or not old.values.ndim:
            continue
        values, shape = parts[0].values, old.values.shape
        is_alike = path in columns and values.ndim == len(shape)
        if values.ndim and not is_alike and {*shape[1:], *values.shape[1:]} <= {1}:
            changes[path] = parts[0].with_values(values.reshape(-1, *shape[1:]))
    return with_columns(call, changes)


def with_arguments(call: Call, changes: Mapping[str, Argument]) -> Call:
    rest = dict(changes)
    args = tuple(rest.pop(k, x) for k, x in zip(call.positions, call.args, strict=True))
    return dataclasses.replace(call, args=args, kwargs={**call.kwargs, **rest})


def is_traced(column: Column) -> bool:
    return isinstance(column.values, jax.core.Tracer)


def are_equal(first: Column, second: Column) -> bool:
    if is_traced(first) or is_traced(second) or first.values.shape != second.values.shape:
        return False
    a, b = first.values, second.values
    if isinstance(a, pd.Categorical) and list(a.categories) != list(getattr(b, "categories", [])):
        return False
    a, b = np.asarray(a), np.asarray(b)
    missing = pd.isna(a)
    return bool(np.array_equal(missing, pd.isna(b)) and np.all(a[~missing] == b[~missing]))


def joined(first: Column, second: Column, axis: int) -> Column:
    """The first's values and then the second's, with the first's holder and order of levels."""
    a, b = first.values, second.values
    if is_traced(first) or is_traced(second):
        return Column(jnp.concatenate([a, b], axis), "jax")
    if isinstance(a, pd.Categorical):
        # A saved fit has some levels, such as intervals, only as text.
        known, b = {str(level): level for level in a.categories}, pd.Categorical(b)
        b = b.rename_categories([known.get(str(level), level) for level in b.categories])
        levels = a.categories.append(b.categories[~b.categories.isin(a.categories)])
        codes = np.concatenate([a.codes, b.set_categories(levels).codes])
        return first.with_values(pd.Categorical.from_codes(codes, levels, a.ordered))
    if isinstance(a, np.ndarray):
        return first.with_values(np.concatenate([a, np.asarray(b)], axis))
    return first.with_values(pd.concat([pd.Series(a), pd.Series(b)]).array)


def _library(value: Argument) -> str:
    """Also for a subclass."""
    homes = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    return next((name for name in ("pandas", "polars", "xarray") if name in homes), "")


def _is_frame(value: Argument) -> bool:
    return bool(_library(value)) and is_frame(value)


def _labels(frame: Argument) -> list[str]:
    names = pd.Series([str(label) for label in frame.columns], dtype=object)
    repeats = names.groupby(names).cumcount()
    return [name + "'" * count for name, count in zip(names, repeats, strict=True)]


def _is_structured(value: Argument) -> bool:
    return isinstance(value, np.ndarray) and bool(value.dtype.names)


def children_of(value: Argument) -> dict[Any, Argument]:
    """What a container holds, by key."""
    if isinstance(value, xr.Dataset):
        return {name: value[name] for name in value.variables}
    if _is_structured(value):
        return {name: value[name] for name in value.dtype.names}
    if isinstance(value, dict):
        is_lookup = len(value) > _MAX_SETTINGS and all(map(np.isscalar, value.values()))
        return {} if is_lookup else value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if callable(value) or hasattr(value, "shape"):  # a network, say, or a sparse matrix
        return {}
    # Only what another object holds directly, since it may lead anywhere.
    return {k: x for k, x in getattr(value, "__dict__", {}).items() if holder_of(x) or _is_frame(x)}


def _split(value: Argument, path: Path) -> Iterator[tuple[Path, Column]]:
    if _is_frame(value):
        for label, part in zip(_labels(value), columns_in(value), strict=True):
            yield (*path, label), Column(_values(part), _library(value))
    elif holder := holder_of(value):
        yield path, Column(_values(value), holder)
    elif hasattr(value, "shape") and not callable(value) and (arrays := _stored(value)):
        # A sparse matrix has no columns to join, but a fit can tell whether it has changed.
        digest = zlib.crc32(b"".join(np.asarray(x).tobytes() for x in arrays))
        yield (*path, "<digest>"), Column(np.array(float(digest)), "number")
    else:
        for key, child in children_of(value).items():
            yield from _split(child, (*path, str(key)))
    if isinstance(value, pd.Series | pd.DataFrame):
        for level, name in enumerate(value.index.names):
            values = _values(value.index.get_level_values(level))
            yield (*path, INDEX, str(level), str(name or "")), Column(values, "pandas")


def _stored(value: Argument) -> list[Values]:
    parts = jax.tree.leaves(list(getattr(value, "__dict__", {}).values()))
    arrays = [x for x in parts if holder_of(x) in ("numpy", "jax")]
    return [] if any(isinstance(x, jax.core.Tracer) for x in arrays) else arrays


def holder_of(value: Argument) -> str:
    """Empty for what is not a column."""
    if isinstance(value, jax.Array):
        return "jax" if isinstance(value.dtype, np.dtype) else ""
    if isinstance(value, np.ndarray):
        return "" if value.dtype.kind in "Vc" else "numpy"
    if isinstance(value, Real):
        return "number"
    if type(value) in (list, tuple, range):
        is_column = is_grid(list(value)) or not len(value)
        return ("tuple" if type(value) is tuple else "list") if is_column else ""
    return (_library(value) or "numpy") if hasattr(value, "to_numpy") else ""


def _values(value: Argument) -> Values:
    if isinstance(value, jax.core.Tracer):
        return value
    if _library(value) == "polars" and str(value.dtype).startswith(("Enum", "Categorical")):
        codes = value.to_physical().cast(int).fill_null(-1).to_numpy()
        labels = dict(enumerate(value.dtype.categories)) if "Enum" in str(value.dtype) else {}
        labels |= dict(zip(codes, value.to_list(), strict=True))
        levels = [labels.get(code, f"<level {code}>") for code in range(max(labels) + 1)]
        return pd.Categorical.from_codes(codes, levels)
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype | pd.DatetimeTZDtype | pd.PeriodDtype):
        return pd.array(value)
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(value.to_numpy() if hasattr(value, "to_numpy") else value)
    if array.dtype.kind not in "OUST":
        return native(array)
    array = array.astype(object)
    is_numbers = pd.api.types.infer_dtype(array.ravel()) in _NUMBERS
    if is_numbers or pd.isna(array).all():
        return np.array(np.where(pd.isna(array), np.nan, array).tolist()).reshape(array.shape)
    return array


def _built(template: Argument, path: Path, columns: Columns) -> Argument:
    depth = len(path)
    own = {at: x for at, x in columns.items() if at[:depth] == path}
    levels = {at[-1] or None: x.values for at, x in own.items() if at[depth:][:1] == (INDEX,)}
    index = pd.DataFrame(levels).set_index(list(levels)).index if levels else None
    keys = list(dict.fromkeys(at[depth] for at in own if at[depth:] and at[depth] != INDEX))
    if path in own:
        return _held(
            own[path], index, getattr(template, "name", None), getattr(template, "dims", None)
        )
    if not own:
        return template
    if _is_frame(template):
        labels = dict(zip(_labels(template), template.columns, strict=True))
        if _library(template) == "polars":
            series = [_held(Column(own[*path, k].values, "polars"), None, k) for k in keys]
            return type(template)(series)
        frame = pd.DataFrame({key: own[*path, key].values for key in keys}, index, copy=True)
        return frame.set_axis(pd.Index([labels.get(key, key) for key in keys]), axis=1)
    children = children_of(template)
    if isinstance(template, dict):
        children = children | dict.fromkeys(set(keys) - set(map(str, children)))
    elif isinstance(template, xr.Dataset) or _is_structured(template):  # as for a data frame
        children = {key: x for key, x in children.items() if str(key) in keys}
    parts = {key: _built(x, (*path, str(key)), own) for key, x in children.items()}
    if isinstance(template, xr.Dataset):
        variables = {name: part.variable for name, part in parts.items()}
        return xr.Dataset(variables, attrs=template.attrs).set_coords(
            parts.keys() & template.coords
        )
    if _is_structured(template):
        fields = [(name, part.dtype, part.shape[template.ndim :]) for name, part in parts.items()]
        return np.rec.fromarrays(list(parts.values()), fields).view(type(template))
    if isinstance(template, list | tuple):
        return getattr(template, "_make", type(template))(parts.values())
    clone = copy.copy(template)
    assign = type(clone).__setitem__ if isinstance(clone, dict) else object.__setattr__
    for key, part in parts.items():
        assign(clone, key, part)
    return clone


def _held(column: Column, index: pd.Index | None, name: Any, dims: Any = None) -> Argument:
    values, holder = column
    if holder == "jax" or is_traced(column):
        with jax.ensure_compile_time_eval():
            return jnp.asarray(values)
    if holder == "pandas" and values.ndim == 1:
        return pd.Series(values, index, name=name, copy=True)
    if holder == "polars" and values.ndim == 1:
        polars, name = import_module("polars"), str(name or "")
        if not column.is_text:
            return polars.Series(name, values, nan_to_null=True)
        levels = getattr(values, "categories", None)
        items = [None if pd.isna(x) else x for x in values]
        return polars.Series(name, items, None if levels is None else polars.Enum(list(levels)))
    if holder == "xarray":
        return xr.DataArray(np.array(values), dims=dims, name=name)
    if holder in ("number", "list", "tuple"):
        return tuple(values.tolist()) if holder == "tuple" else values.tolist()
    return np.array(values)
