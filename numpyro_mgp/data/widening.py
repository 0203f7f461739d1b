"""Arguments in 64 bits, in which the model's arithmetic on them does not wrap or round."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import jax
import numpy as np
import pandas as pd

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.data.call import (
    Argument,
    Call,
    FrameColumns,
    columns_in,
    is_frame,
    is_polars,
    like,
)

Result = TypeVar("Result")

_EXACT = 2**53  # up to which float64 holds every integer


def on_widest(call: Call, attempt: Callable[[Call], Result], large: int) -> Result:
    """Try the call in float64 and int64 if JAX is set to them, and then less and less converted.

    At first, integer arrays that reach ``large`` become floats, since NumPy wraps their powers
    too. A model may reject that, as for indices, or any float64, as for a loop's float32 state.
    """
    if float_dtype() != np.float64:
        return attempt(call)
    # JAX may hold 32-bit copies of the arrays, which it would not use for views of them.
    call = call.map(lambda x: x.view() if type(x) is np.ndarray else x)
    for limit in (large, np.inf):
        wide = call.map(partial(_widened, limit))
        if any(a is not b for a, b in zip(call.items, wide.items, strict=True)):
            with suppress(Exception):
                return attempt(wide)
    return attempt(call)


def largest_integer(values: np.ndarray) -> int:
    is_integer = isinstance(values.dtype, np.dtype) and values.dtype.kind in "iu" and values.size
    is_raw_key = is_integer and values.dtype == np.uint32 and values.shape[-1:] == (2,)
    if not is_integer or is_raw_key:
        return 0
    values = np.asarray(values)
    return max(int(values.max()), -int(values.min()))


def _widened(large: float, item: Argument) -> Argument:
    if isinstance(item, FrameColumns):
        columns = {name: _widened(large, x) for name, x in item.items()}
        return item if all(x is item[k] for k, x in columns.items()) else FrameColumns(columns)
    if is_frame(item):
        return _widened_frame(large, item)
    is_column = isinstance(item, pd.Series) and isinstance(item.dtype, np.dtype)
    if is_column or (is_polars(item) and item.dtype.is_numeric() and not item.null_count()):
        values = item.to_numpy()
        if (wide := _widened(large, values)) is values:
            return item
        return item.astype(wide.dtype) if is_column else like(item, wide)
    is_array = isinstance(item, np.ndarray | np.generic | jax.Array)
    if not is_array or isinstance(item, jax.core.Tracer) or not isinstance(item.dtype, np.dtype):
        return item
    size = largest_integer(item)
    if item.dtype.kind == "f" or (item.ndim and large <= size <= _EXACT):
        dtype: np.dtype = np.dtype(np.float64)
    else:
        dtype = np.dtype(np.int64) if size and item.dtype.itemsize < 8 else item.dtype
    if dtype == item.dtype:
        return item
    return (
        jax.device_put(np.asarray(item, dtype))
        if isinstance(item, jax.Array)
        else item.astype(dtype)
    )


def _widened_frame(large: float, frame: Argument) -> Argument:
    if not isinstance(frame, pd.DataFrame) and not is_polars(frame):
        return frame
    pairs = ((series, _widened(large, series)) for series in columns_in(frame))
    changes = {index: new for index, (old, new) in enumerate(pairs) if new is not old}
    if not changes:
        return frame
    if is_polars(frame):
        return frame.with_columns(*changes.values())
    frame = frame.copy(deep=False)
    for index, series in changes.items():
        frame.isetitem(index, series.to_numpy())
    return frame
