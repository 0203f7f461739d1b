"""Arguments with items but no columns: lists of records or of arrays, and sparse matrices."""

from collections.abc import Iterator, Mapping, Set, Sized

import jax
import numpy as np

from numpyro_mgp.data.call import Argument, Call, is_frame
from numpyro_mgp.data.columns import Path, children_of, holder_of, with_arguments


def sequences_of(call: Call) -> dict[Path, int]:
    """Each one's length."""

    def search(value: Argument, path: Path) -> Iterator[tuple[Path, int]]:
        if _is_sequence(value):
            yield path, _length(value)
        if not holder_of(value):
            for key, child in children_of(value).items():
                yield from search(child, (*path, str(key)))

    return {at: n for name, x in call.arguments.items() for at, n in search(x, (name,))}


def with_rows(call: Call, length: int, part: slice) -> Call:
    """The call with a part of each sequence, array and data frame of this length."""

    def cut(value: Argument) -> Argument:
        if isinstance(value, dict):
            return {key: cut(x) for key, x in value.items()}
        if isinstance(value, int):
            return len(range(length)[part]) if value == length else value
        if isinstance(value, str) or _length(value) != length:
            return value
        rows: Argument = value.tocsr() if hasattr(value, "tocsr") else getattr(value, "iloc", value)
        return rows[part]

    return with_arguments(call, {name: cut(x) for name, x in call.arguments.items()})


def _is_sequence(value: Argument) -> bool:
    if holder_of(value) or is_frame(value) or callable(value) or hasattr(value, "_make"):
        return False
    if isinstance(value, str | bytes | Mapping | Set | np.ndarray | jax.Array):
        return False
    return _length(value) > 0 and not any(map(callable, children_of(value).values()))


def _length(value: Argument) -> int:
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return shape[0] if shape else 0
    return len(value) if isinstance(value, Sized) else 0
