"""The fitted arguments and ``param`` values, as a fit's ``constant_data`` group holds them.

Each column is one numeric variable. Its attribute ``argument`` says in JSON where it belongs,
and lists the labels that its codes stand for, so netCDF needs no pickle and meets no odd text.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import xarray as xr

from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Call
from numpyro_mgp.data.columns import Column, Columns, Path, columns_of

GROUP = "constant_data"
_PARAM = "<param>"

# As xarray takes a variable: its dimensions, values and attributes.
Variable = tuple[list[str], np.ndarray, dict[str, str]]


class Record(NamedTuple):
    columns: Columns
    params: Mapping[str, Mapping[int, np.ndarray]]  # each one's arrays, by place among its leaves


def record(call: Call, params: Mapping[str, Tree] | None = None) -> dict[str, Variable]:
    """The group's variables. They are copies, since the user may go on to change the data."""
    columns = columns_of(call)
    for site, tree in (params or {}).items():
        for place, leaf in enumerate(jax.tree.leaves(tree)):
            if isinstance(leaf, float) or isinstance(getattr(leaf, "dtype", None), np.dtype):
                columns[_PARAM, site, str(place)] = Column(np.asarray(leaf), "numpy")
    variables: dict[str, Variable] = {}
    for path, column in columns.items():
        name = re.sub(r"\W+", "_", " ".join(path), flags=re.ASCII).strip("_")[:100] or "column"
        name = f"{name}_{len(variables)}_" if name in variables or "_dim_" in name else name
        values, notes = _encoded(column)
        attrs = {"argument": json.dumps({"path": path, **notes}, default=str)}
        variables[name] = (
            [f"size{n}_dim_{axis}" for axis, n in enumerate(values.shape)],
            values,
            attrs,
        )
    return variables


def read_record(group: xr.Dataset) -> Record | None:
    """None for a group that another library made."""
    columns: dict[Path, Column] = {}
    params: dict[str, dict[int, np.ndarray]] = {}
    for variable in group.data_vars.values():
        if "argument" in variable.attrs:
            notes = json.loads(variable.attrs["argument"])
            path, column = tuple(notes["path"]), _decoded(variable.values, notes)
            if path[0] == _PARAM:
                params.setdefault(path[1], {})[int(path[2])] = column.values
            else:
                columns[path] = column
    return Record(columns, params) if columns or params else None


def _encoded(column: Column) -> tuple[np.ndarray, dict[str, Any]]:
    values = column.values
    notes: dict[str, Any] = {"holder": column.holder, "dtype": str(values.dtype)}
    if isinstance(values, pd.Categorical):
        levels = {"levels": values.categories.tolist(), "ordered": bool(values.ordered)}
        return values.codes.copy(), notes | levels
    if column.is_text or not isinstance(values, np.ndarray):
        try:
            codes, labels = pd.factorize(values.ravel())
        except TypeError:  # cells that are lists, or the like
            codes, labels = pd.factorize(np.array([str(x) for x in values.flat], object))
        return codes.reshape(values.shape), notes | {"levels": labels.tolist()}
    if values.dtype.kind in "mM":
        return values.astype(np.int64), notes
    return values.astype(np.float32 if values.dtype == np.float16 else values.dtype), notes


def _decoded(values: np.ndarray, notes: Mapping[str, Any]) -> Column:
    dtype, levels = notes["dtype"], notes.get("levels")
    if levels is None:
        found = values.astype(dtype, copy=False)
    elif dtype == "category":
        labels = [tuple(x) if isinstance(x, list) else x for x in levels]
        found = pd.Categorical.from_codes(values, labels, notes["ordered"])
    else:
        found = np.fromiter([*levels, None], object)[values]
        found = found if dtype == "object" else pd.array(found, dtype)
    return Column(found, notes["holder"])
