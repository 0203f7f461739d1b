"""Data as users hold it, turned into arguments that a JAX model accepts."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import numpy as np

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

    def forms(self) -> Iterator["Call"]:
        """The call with its data converted, in each way that the model might expect.

        Only running the model shows whether it wants a data frame as a frame, as
        a matrix or as columns, an array from NumPy or from JAX, or a list as a list.
        """
        for frame in (lambda x: x, _frame_as_matrix, _frame_as_columns):
            args = tuple(as_arrays(value, frame) for value in self.args)
            kwargs = as_arrays(dict(self.kwargs), frame)
            yield replace(self, args=args, kwargs=kwargs)
            yield replace(self, args=on_device(args), kwargs=on_device(kwargs))
        yield self

    @property
    def arguments(self) -> dict[str, Any]:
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

    def changed(self, changes: Mapping[str, Any]) -> "Call":
        """The call with some arguments replaced. A scalar fills the array it replaces."""
        current, new = self.arguments, {}
        for name, value in changes.items():
            if name not in current:
                raise DataError(
                    f"The model has no argument `{name}`. Use one of {sorted(current)}."
                )
            old = current[name]
            if isinstance(old, np.ndarray | jax.Array):
                value = as_arrays(value, _frame_as_matrix)
                value = np.full(old.shape, value) if np.isscalar(value) else value
            new[name] = as_arrays(
                value, _frame_as_columns if isinstance(old, dict) else lambda x: x
            )
        args = tuple(new.pop(n, x) for n, x in zip(self.positions, self.args, strict=True))
        return replace(self, args=args, kwargs={**self.kwargs, **new})

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.model).parameters.values())

    @property
    def positions(self) -> list[str]:
        names = [p.name for p in self._parameters if p.kind < p.VAR_POSITIONAL]
        return [names[i] if i < len(names) else f"args[{i}]" for i in range(len(self.args))]


def _frame_as_matrix(frame: Any) -> np.ndarray:
    return np.column_stack(list(_frame_as_columns(frame).values()))


def _frame_as_columns(frame: Any) -> dict[str, np.ndarray]:
    return {name: as_arrays(frame[name]) for name in frame.columns}


def as_arrays(value: Any, frame: Callable[[Any], Any] = _frame_as_matrix) -> Any:
    """Turn series and lists of numbers into NumPy arrays, also inside dicts."""
    if hasattr(value, "columns"):
        return frame(value)
    if hasattr(value, "to_numpy"):
        array = np.asarray(value.to_numpy())
        return _numbers(array) if array.dtype == object else array
    if isinstance(value, np.ma.MaskedArray):
        return value.astype(float).filled(np.nan)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return _numbers(value)
    if type(value) is dict:
        return {name: as_arrays(item, frame) for name, item in value.items()}
    if isinstance(value, list | range):
        if all(np.isscalar(item) or item is None or isinstance(item, list) for item in value):
            array = _numbers(np.array(value, dtype=object))
            if array.dtype != object:
                return array
        return [as_arrays(item, frame) for item in value]
    return value


def on_device(tree: Any) -> Any:
    """Numeric NumPy arrays as JAX arrays, which a traced value can index."""

    def convert(x: Any) -> Any:
        numeric = isinstance(x, np.ndarray) and x.dtype.kind in "biuf"
        return jax.device_put(x) if numeric else x

    return jax.tree.map(convert, tree)


def _numbers(array: np.ndarray) -> np.ndarray:
    """An object array as numbers, with NaN for None, if numbers are what it holds."""
    items = [np.nan if item is None else item for item in array.flat]
    if all(isinstance(item, int | float | np.number | np.bool_) for item in items):
        return np.array(items).reshape(array.shape)
    return array
