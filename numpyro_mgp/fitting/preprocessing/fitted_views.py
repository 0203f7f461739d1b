"""NumPy and pandas containers of all the rows, whose statistics are those of the fitted rows."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Call

_STATISTICS = "mean", "std", "var", "min", "max", "sum", "median", "quantile"


def with_fitted_statistics(call: Call, fitted: Mapping[int, int]) -> Call:
    """``fitted`` maps the length of each axis of rows to the number of fitted rows that lead it."""

    class ArrayView(np.ndarray):
        def __array_ufunc__(self, ufunc: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
            return held(getattr(ufunc, method), *args, **kwargs)

        def __array_function__(self, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
            return held(fn, *args, **kwargs)

    class PandasView:
        __array_function__ = ArrayView.__array_function__
        _constructor_sliced = property(lambda self: SeriesView)
        _constructor_expanddim = property(lambda self: FrameView)
        _constructor = property(type)
        values = property(lambda self: viewed(plain(self).values))

        def to_numpy(self, *args: Any, **kwargs: Any) -> np.ndarray:
            return viewed(plain(self).to_numpy(*args, **kwargs))

    class SeriesView(PandasView, pd.Series): ...  # type: ignore[misc]

    class FrameView(PandasView, pd.DataFrame): ...  # type: ignore[misc]

    views = {np.ndarray: ArrayView, pd.Series: SeriesView, pd.DataFrame: FrameView}

    def has_rows(x: Any) -> bool:
        return isinstance(x, np.ndarray | pd.Series | pd.DataFrame) and any(
            n in fitted for n in x.shape
        )

    def viewed(tree: Tree) -> Tree:
        return _converted(tree, lambda x: views.get(type(x)) if has_rows(x) else None)

    def plain(tree: Tree) -> Tree:
        return _converted(tree, lambda x: next((k for k, v in views.items() if type(x) is v), None))

    def cut(x: Any) -> Any:
        if not has_rows(x):
            return x
        return getattr(x, "iloc", x)[tuple(slice(fitted.get(n)) for n in x.shape)]

    def held(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A result without rows is computed from the fitted ones, if that gives it its shape."""
        args, kwargs = plain((args, kwargs))
        result = fn(*args, **kwargs)
        leaves = jax.tree.leaves(result)
        if not leaves or any(map(has_rows, leaves)):
            return viewed(result)
        args, kwargs = jax.tree.map(cut, (args, kwargs))
        try:
            own = fn(*args, **kwargs)
        except (ValueError, IndexError):
            return result
        return own if jax.tree.map(np.shape, own) == jax.tree.map(np.shape, result) else result

    def method(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: held(fn, *args, **kwargs)

    for kind, view in views.items():
        for name in filter(lambda name: hasattr(kind, name), _STATISTICS):
            setattr(view, name, method(getattr(kind, name)))
    return replace(call, args=viewed(call.args), kwargs=viewed(dict(call.kwargs)))


def _converted(tree: Tree, kind_of: Callable[[Any], type | None]) -> Tree:
    def convert(x: Any) -> Any:
        kind = kind_of(x)
        return x if kind is None else x.view(kind) if isinstance(x, np.ndarray) else kind(x)

    return jax.tree.map(convert, tree)
