"""Stand-ins that notice where a list or a pandas object would compute unlike an array."""

from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd

from numpyro_mgp.data.call import Argument, Call, FrameColumns, is_frame, map_items
from numpyro_mgp.data.forms import has_labels
from numpyro_mgp.errors import DataError


class AmbiguityError(DataError):
    """The model means one thing for the argument as given, and another for an array."""


class _List(list[Any]):
    """``arm == 1`` is simply False for a list, which no model means."""

    def __eq__(self, other: object) -> bool:
        if self and np.isscalar(other) and isinstance(other, str) == isinstance(self[0], str):
            raise AmbiguityError(
                f"The model compares a whole list with {other!r}, and also needs it to be a "
                "list. Pass an array, and use it as one."
            )
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class _Converted(np.ndarray):
    """An array that remembers the labels of the series, or the data frame, that it was."""

    labels: pd.Index | None = None
    was_frame = False

    @classmethod
    def of(cls, array: Any, labels: pd.Index | None, was_frame: bool) -> Any:
        if not isinstance(array, np.ndarray) or not array.ndim:
            return array
        view = array.view(cls)
        view.labels = labels if labels is not None and array.shape == labels.shape else None
        view.was_frame = was_frame and array.ndim == 2 and array.shape[1] > 1
        return view

    def __getitem__(self, key: Any) -> Any:
        if self.labels is not None and self.labels.dtype.kind in "iu":
            is_keys = isinstance(key, int | np.integer | np.ndarray | list | pd.Series)
            if is_keys and (keys := np.ravel(key)).dtype.kind in "iu":
                found = self.labels.get_indexer_for(keys)
                if (found >= 0).all() and not np.array_equal(found, keys):
                    raise AmbiguityError(
                        "The model indexes a series whose labels are not its positions, and "
                        "also needs it to be an array. Write `series.loc[keys].to_numpy()` "
                        "for labels, or pass `series.to_numpy()` for positions."
                    )
        return np.asarray(self)[key]

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        is_statistic = method == "reduce" and ufunc not in (np.logical_and, np.logical_or)
        if is_statistic and self.was_frame and options.get("axis", 0) is None:
            raise AmbiguityError(
                "The model takes a statistic of a data frame, which pandas does by column "
                "and NumPy over all values, and also needs it to be a matrix. Pass `axis=`."
            )
        indexes = [x.labels for x in inputs if getattr(x, "labels", None) is not None]
        first = indexes[0] if indexes else None
        if any(not x.equals(first) and x.isin(first).all() for x in indexes[1:]):
            raise AmbiguityError(
                "The model combines series whose labels are in different orders, and also "
                "needs them to be arrays. Put them in one order, or pass `series.to_numpy()`."
            )

        def plain(x: Any) -> Any:
            return np.asarray(x) if isinstance(x, _Converted) else x

        result = getattr(ufunc, method)(*map(plain, inputs), **map_items(plain, options))
        return _Converted.of(result, first, self.was_frame)


def watched(given: Call, form: Call) -> Call | None:
    """A form with stand-ins, which raise `AmbiguityError`, or None if it needs none."""
    is_labelled, olds = any(map(has_labels, given.items)), iter(given.items)

    def watch(old: Argument, new: Argument) -> Argument:
        if isinstance(new, FrameColumns):
            return jax.tree.map(partial(watch, old), new)
        if isinstance(new, list):
            return _List(new)
        labels = old.index if is_labelled and isinstance(old, pd.Series | pd.DataFrame) else None
        if not isinstance(new, np.ndarray | jax.Array):
            return new
        was_frame = is_frame(old) and new.ndim == 2
        is_plain = labels is None and not was_frame
        return new if is_plain else _Converted.of(np.asarray(new), labels, was_frame)

    result = form.map(lambda new: watch(next(olds), new))
    items = (x for item in result.items for x in jax.tree.leaves(item))
    return result if any(isinstance(x, _List | _Converted) for x in items) else None
