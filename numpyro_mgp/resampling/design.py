"""What the user says of how the rows were sampled, and its labels as integer codes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from numpyro_mgp.data.call import Kwargs
from numpyro_mgp.errors import DataError, check_count, check_memory

# A value of any type for each row, or the name of an argument or a column that holds them.
Labels: TypeAlias = Any
# The sites that hold data: their names, lists of those that share rows, or each one's row axes.
DataSites: TypeAlias = (
    Sequence[str] | Sequence[Sequence[str]] | Mapping[str, int | Sequence[int]] | None
)


@dataclass(frozen=True, eq=False)
class Design:
    """`bag`'s options of these names."""

    groups: Labels | Sequence[Labels] | None = None
    strata: Labels | None = None
    block_size: int | None = None
    frequencies: Labels | bool | None = None

    def __post_init__(self) -> None:
        others = self.groups, self.strata, self.frequencies
        if self.block_size is not None:
            check_count("block_size", self.block_size)
            if any(x is not None and x is not False for x in others):
                raise DataError(
                    "`block_size` is for one series, and cannot be combined with `groups`, "
                    "`strata` or `frequencies`. For a panel, pass `groups=` alone."
                )
        if len(self.ways) > 2 or (len(self.ways) == 2 and self.strata is not None):
            raise DataError(
                "`groups` takes one set of labels, or a list of two without `strata`. Of "
                "nested clusters, pass the coarsest alone."
            )

    @property
    def ways(self) -> list[Labels]:
        """Each set of labels in ``groups``."""
        groups = self.groups
        if isinstance(groups, list | tuple) and groups:
            names = len(groups) <= 2 and all(isinstance(x, str) for x in groups)
            arrays = all(hasattr(x, "__len__") and not isinstance(x, str | tuple) for x in groups)
            if names or arrays:
                return list(groups)
        return [] if groups is None else [groups]

    def resolve(self, arguments: Kwargs, names: Collection[str] = ()) -> "Codes":
        """``names`` are the sites and plates that may stand for groups. They stay as text."""
        found = {name: x for name, x in _columns(arguments).items() if hasattr(x, "__len__")}

        def read(option: str, labels: Labels, others: Collection[str] = ()) -> Any:
            if not isinstance(labels, str):
                return _vector(option, labels)
            if labels in found and not isinstance(found[labels], str):
                return _vector(option, found[labels])
            if labels in others:
                return labels
            raise DataError(
                f"`{option}` is '{labels}', but the model has no such argument or column. "
                f"Use one of {[*found, *others]}, or pass the labels themselves."
            )

        ways = [read("groups", x, names) for x in self.ways]
        # Coded together, so that one person has one code on either side of a pair.
        if arrays := [x for x in ways if not isinstance(x, str)]:
            joined = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, dtype=object)
            codes = iter(np.split(pd.factorize(joined)[0], [len(arrays[0])]))
            ways = [x if isinstance(x, str) else next(codes) for x in ways]
        strata = None if self.strata is None else pd.factorize(read("strata", self.strata))[0]
        frequencies = self.frequencies
        if not isinstance(frequencies, bool | None):
            frequencies = _counts(read("frequencies", frequencies))
        return Codes(tuple(ways), strata, self.block_size, frequencies)


@dataclass(frozen=True, eq=False)
class Codes:
    """A `Design` with a code for each label, and -1 for a missing one."""

    ways: tuple[Any, ...] = ()  # arrays, or names that only a model can resolve
    strata: np.ndarray | None = None
    block_size: int | None = None
    frequencies: np.ndarray | bool | None = None

    @property
    def arrays(self) -> list[tuple[str, np.ndarray]]:
        """Those with a value for each row, beside their option's name."""
        options = [("groups", x) for x in self.ways]
        options += [("strata", self.strata), ("frequencies", self.frequencies)]
        return [(name, x) for name, x in options if isinstance(x, np.ndarray)]

    def check(self, present: np.ndarray) -> None:
        for name, labels in self.arrays:
            if len(labels) != len(present):
                raise DataError(
                    f"`{name}` has {len(labels)} labels, but the data have {len(present)} rows. "
                    "Pass one label for each row."
                )
            if (missing := present & (labels < 0)).any():
                raise DataError(
                    f"`{name}` has {missing.sum()} missing labels, the first at row "
                    f"{missing.argmax()}. Fill them in, or remove those rows."
                )

    def expanded(self, num_rows: int) -> tuple[np.ndarray, "Codes"]:
        """For data with no model: each row's index as often as its frequency, and their codes."""
        if self.frequencies is True:
            raise DataError("Only a model can state its `frequencies`. Pass the counts.")
        self.check(np.ones(num_rows, bool))
        counts = self.frequencies if isinstance(self.frequencies, np.ndarray) else 1
        check_memory(64 * int(np.sum(counts)), "The rows of this table", "Use a NumPyro model.")
        rows = np.repeat(np.arange(num_rows), counts)
        ways, strata = tuple(x[rows] for x in self.ways), self.strata
        return rows, replace(
            self, ways=ways, strata=strata if strata is None else strata[rows], frequencies=None
        )


def _columns(arguments: Kwargs) -> dict[str, Any]:
    columns = {
        name: table[name]
        for table in arguments.values()
        if isinstance(table, Mapping) or hasattr(table, "columns")
        for name in (table if isinstance(table, Mapping) else table.columns)
    }
    return columns | {name: x for name, x in arguments.items() if x is not None}


def _vector(option: str, labels: Labels) -> np.ndarray:
    if isinstance(labels, list | tuple):
        labels = pd.Series(labels, dtype=object)  # labels may be tuples, or of mixed types
    values = np.asarray(labels)
    if values.ndim > 1 and values.size == max(values.shape):
        values = values.ravel()
    if values.ndim != 1:
        raise DataError(
            f"`{option}` has shape {values.shape}. Pass one label for each row, and two-way "
            "clusters as `groups=[a, b]`."
        )
    return values


def _counts(values: np.ndarray) -> np.ndarray:
    numbers = pd.to_numeric(values, errors="coerce").astype(float)
    if (bad := ~((numbers >= 0) & (numbers < 2**53) & (numbers == numbers.round()))).any():
        raise DataError(
            f"`frequencies` has {values[bad][0]!r} at row {bad.argmax()}. Pass a whole number of "
            "at least 0 for each row; survey weights need no `frequencies`."
        )
    return numbers.astype(np.int64)
