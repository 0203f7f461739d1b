"""The ways in which a model might expect its arguments.

Only running the model shows whether it wants a list as a list, a series with its labels,
a data frame as a frame, a matrix or columns, or an array from NumPy or from JAX.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, combinations, islice, product

import numpy as np
import pandas as pd

from numpyro_mgp.data.call import (
    Argument,
    Call,
    FrameColumns,
    as_arrays,
    device_item,
    is_frame,
    is_grid,
    is_series,
)

Conversion = Callable[[Argument], Argument]

_MAX_MIXTURES = 40  # of converted and unconverted items; each costs a part of a trace


class _Lookup(pd.Series):
    """A series that finds values by label, and gives them as arrays."""

    def __getitem__(self, key: Argument) -> Argument:
        return as_arrays(super().__getitem__(key))


def forms(call: Call) -> Iterator[Call]:
    """The call as given, and then with more and more unusual conversions of its items."""
    items = call.items
    rows = max(map(_length, items), default=0)
    options = [_conversions(item, rows) for item in items]

    @cache
    def converted(index: int, conversion: Conversion) -> Argument:
        return conversion(items[index])

    every = (
        tuple(
            frame if is_frame(x) else _array if _array in o else _kept
            for x, o in zip(items, options, strict=True)
        )
        for frame in (_kept, as_arrays, FrameColumns.of)
    )
    given = tuple(_kept if _kept in own else own[0] for own in options)
    choices = chain([given], islice(_mixtures(options), _MAX_MIXTURES), every)
    for choice in dict.fromkeys(choices):
        yield (form := _with_items(call, list(map(converted, range(len(items)), choice))))
        moved = form.map(device_item)
        if any(a is not b for a, b in zip(form.items, moved.items, strict=True)):
            yield moved


def _with_items(call: Call, items: list[Argument]) -> Call:
    rest = iter(items)
    return call.map(lambda _: next(rest))


def _mixtures(options: Sequence[Sequence[Conversion]]) -> Iterator[tuple[Conversion, ...]]:
    """One conversion for each item, in order of how many are not the item's first choice."""
    free = [index for index, own in enumerate(options) if len(own) > 1]
    for changed in chain.from_iterable(map(partial(combinations, free), range(len(free) + 1))):
        yield from product(*(own[1:] if i in changed else own[:1] for i, own in enumerate(options)))


def _conversions(item: Argument, rows: int) -> list[Conversion]:
    """The likeliest first: what has a value for each row is data, and the rest is settings."""
    if is_frame(item):
        return [_kept, as_arrays, FrameColumns.of]
    if isinstance(item, np.ma.MaskedArray):
        return [_array]  # JAX refuses one, or else drops its mask
    if isinstance(item, np.ndarray):
        return [_array, _kept] if item.dtype == object or not item.dtype.isnative else [_kept]
    if not is_series(item) and not is_grid(item):
        return [_kept]
    by_label: list[Conversion] = [_Lookup] if has_labels(item) else []
    return [_array, _kept, *by_label] if _length(item) == rows else [_kept, *by_label, _array]


def has_labels(item: Argument) -> bool:
    """Whether pandas would find a row elsewhere than at its position."""
    is_pandas = isinstance(item, pd.Series | pd.DataFrame)
    return is_pandas and not item.index.equals(pd.RangeIndex(len(item)))


def _length(item: Argument) -> int:
    shape = getattr(item, "shape", ())
    return len(item) if is_grid(item) else shape[0] if isinstance(shape, tuple) and shape else 0


def _kept(item: Argument) -> Argument:
    return item


def _array(item: Argument) -> np.ndarray:
    return np.asarray(as_arrays(item))  # a list of text too
