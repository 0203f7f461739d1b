"""A model with its arguments, and data as users hold it turned into arrays."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import numpy as np
import pandas as pd

from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.errors import DataError

Model: TypeAlias = Callable[..., Any]
# Whatever the user's model takes: arrays, lists, data frames, numbers, text or anything else.
Argument: TypeAlias = Any
Args: TypeAlias = tuple[Argument, ...]
Kwargs: TypeAlias = Mapping[str, Argument]


@dataclass(frozen=True)
class Call:
    """A model and the arguments to call it with."""

    model: Model
    args: Args
    kwargs: Kwargs
    # The values of the model's `param` sites. With None, each takes its initial value.
    params: Mapping[str, Tree] | None = None

    def map(self, fn: Callable[[Argument], Argument]) -> "Call":
        """The call with ``fn`` applied to each of its items. See `map_items`."""
        args, kwargs = map_items(fn, (self.args, dict(self.kwargs)))
        return replace(self, args=args, kwargs=kwargs)

    @property
    def items(self) -> list[Argument]:
        found: list[Argument] = []
        self.map(found.append)
        return found

    @property
    def arguments(self) -> dict[str, Argument]:
        """The arguments by name, defaults included."""
        defaults = {p.name: p.default for p in self._parameters if p.default is not p.empty}
        return {**defaults, **dict(zip(self.positions, self.args, strict=True)), **self.kwargs}

    def completed(self) -> "Call":
        """The call with None for each required argument that it lacks, such as the outcome."""
        given, named = (
            self.arguments,
            (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY),
        )
        missing = [p.name for p in self._parameters if p.kind in named and p.name not in given]
        return replace(self, kwargs={**self.kwargs, **dict.fromkeys(missing)})

    def changed(self, changes: Kwargs) -> "Call":
        """The call with some arguments replaced. A scalar fills the array it replaces."""
        current, new = self.arguments, {}
        for name, value in changes.items():
            if name not in current:
                raise DataError(
                    f"The model has no argument `{name}`. Use one of {sorted(current)}."
                )
            new[name] = like(current[name], value)
        args = tuple(new.pop(n, x) for n, x in zip(self.positions, self.args, strict=True))
        return replace(self, args=args, kwargs={**self.kwargs, **new})

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.model).parameters.values())

    @property
    def positions(self) -> list[str]:
        names = [p.name for p in self._parameters if p.kind < p.VAR_POSITIONAL]
        return [names[i] if i < len(names) else f"args[{i}]" for i in range(len(self.args))]


class FrameColumns(dict[Any, Any]):
    """A data frame as arrays by name. Its length and attributes are still a frame's."""

    @classmethod
    def of(cls, frame: Argument) -> "FrameColumns":
        return cls({name: as_arrays(frame[name]) for name in frame.columns})

    def __len__(self) -> int:
        return len(next(iter(self.values()), ()))

    def __getattr__(self, name: str) -> Argument:
        if name in self:
            return self[name]
        if name == "shape":
            return len(self), len(self.keys())
        raise AttributeError(name)

    def __getitem__(self, key: Any) -> Argument:
        if isinstance(key, list):
            return np.column_stack([self[name] for name in key])
        return super().__getitem__(key)


jax.tree_util.register_pytree_node(
    FrameColumns,
    lambda columns: ([*columns.values()], (*columns.keys(),)),
    lambda names, arrays: FrameColumns(zip(names, arrays, strict=True)),
)


def is_frame(value: Argument) -> bool:
    if is_polars(value) and hasattr(value, "collect"):
        raise DataError("A `LazyFrame` holds no rows yet. Pass `frame.collect()`.")
    return hasattr(value, "columns") and not isinstance(value, dict)


def is_series(value: Argument) -> bool:
    return hasattr(value, "to_numpy") and not isinstance(value, dict) and not is_frame(value)


def is_grid(value: Argument) -> bool:
    """Whether it is a list of scalars, or of such lists."""
    if not isinstance(value, list):
        return isinstance(value, range)
    kinds = set(map(type, value))
    if kinds == {list}:
        return len(set(map(len, value))) == 1 and all(map(is_grid, value))
    return all(issubclass(kind, int | float | str | np.generic | None) for kind in kinds)


def columns_in(frame: Argument) -> list[Argument]:
    """A data frame's series by position, since their names may repeat."""
    if isinstance(frame, pd.DataFrame):
        return [series for _, series in frame.items()]
    return [frame[name] for name in frame.columns]


def map_items(fn: Callable[[Argument], Argument], value: Argument) -> Argument:
    """Apply ``fn`` to all that dicts, tuples and lists hold. A list of scalars is one item.

    Unlike `jax.tree.map`, this keeps the order of a dict, on which a model may depend.
    """
    if isinstance(value, dict) and not isinstance(value, FrameColumns):
        mapped = copy.copy(value)
        for key, item in value.items():
            if (new := map_items(fn, item)) is not item:
                mapped[key] = new
        return mapped
    if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_make")):
        return getattr(value, "_make", tuple)(map_items(fn, item) for item in value)
    if type(value) is list and not is_grid(value):
        return [map_items(fn, item) for item in value]
    return fn(value)


def _frame_as_matrix(frame: Argument) -> np.ndarray:
    return np.column_stack([as_arrays(series) for series in columns_in(frame)])


def as_arrays(value: Argument, frame: Callable[[Argument], Argument] = _frame_as_matrix) -> Any:
    """Turn series and lists of numbers into NumPy arrays, also inside dicts."""

    def convert(item: Argument) -> Argument:
        if is_frame(item):
            return frame(item)
        if isinstance(item, np.ma.MaskedArray):
            return np.ma.filled(item.astype(float), np.nan)
        if is_grid(item):
            array = _numbers(np.array(item, dtype=object))
            return item if array.dtype == object else array
        item = np.asarray(item.to_numpy()) if is_series(item) else item
        if not isinstance(item, np.ndarray):
            return item
        return _numbers(item) if item.dtype == object else native(item)

    return map_items(convert, value)


def native(array: np.ndarray) -> np.ndarray:
    """In the machine's byte order, which JAX needs and FITS or netCDF 3 files lack."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def on_device(tree: Tree) -> Tree:
    """Numeric series, lists and NumPy arrays as JAX arrays, which a traced value can index."""
    return map_items(lambda item: device_item(as_arrays(item, lambda frame: frame)), tree)


def device_item(item: Argument) -> Argument:
    """An item with its numeric NumPy arrays, if it has any, as JAX arrays."""

    def is_numeric(x: Argument) -> bool:
        return isinstance(x, np.ndarray) and x.dtype.kind in "biuf"

    if is_grid(item) or not any(map(is_numeric, jax.tree.leaves(item))):
        return item
    return jax.tree.map(lambda x: jax.device_put(native(x)) if is_numeric(x) else x, item)


def like(old: Argument, value: Argument) -> Argument:
    """A value in the form of the argument that it replaces. A scalar fills an array."""
    if isinstance(old, FrameColumns):
        return as_arrays(value, FrameColumns.of)
    is_array = isinstance(old, np.ndarray | jax.Array)
    if not (is_array or is_series(old) or is_grid(old)) or isinstance(value, jax.Array):
        return value if type(value) is type(old) else as_arrays(value, lambda frame: frame)
    if type(value) is type(old) and not is_array:
        return value
    array = np.full(np.shape(old), value) if np.isscalar(value) else as_arrays(value)
    if is_array:
        return array
    if is_grid(old):
        return np.asarray(array).tolist()
    if isinstance(old, pd.Series):
        dtype = old.dtype if isinstance(old.dtype, pd.CategoricalDtype) else None
        return pd.Series(array, old.index if len(array) == len(old) else None, dtype, old.name)
    return type(old)(old.name, array) if is_polars(old) else array


def is_polars(value: Argument) -> bool:
    return type(value).__module__.startswith("polars.")


def _numbers(array: np.ndarray) -> np.ndarray:
    """An object array as numbers, with NaN for None, if numbers are what it holds."""
    items = [np.nan if item is None or item is pd.NA else item for item in array.flat]
    if all(isinstance(item, int | float | np.number | np.bool_) for item in items):
        return np.array(items).reshape(array.shape)
    return array
