"""From the user's labels to the units and strata that a bootstrap draws from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numpyro_mgp.compute.runtime import off_turn
from numpyro_mgp.errors import DataError, check_count

# The sites that hold data: their names, or each one's row axis.
DataSites = Sequence[str] | Mapping[str, int] | None


@dataclass(frozen=True, eq=False)
class Design:
    """How the rows were sampled, as far as the user says."""

    groups: Any = None
    strata: Any = None
    block_size: int | None = None

    def __post_init__(self) -> None:
        if self.block_size is not None:
            check_count("block_size", self.block_size)
            if self.groups is not None or self.strata is not None:
                raise DataError(
                    "`block_size` is for one series, and cannot be combined with `groups` "
                    "or `strata`. For a panel, pass `groups=` alone."
                )

    def resolve(self, arguments: Mapping[str, Any]) -> "Design":
        """Replace labels, or the name of an argument that holds them, by integer codes."""
        groups = _codes("groups", self.groups, arguments)
        return replace(self, groups=groups, strata=_codes("strata", self.strata, arguments))

    @property
    def length(self) -> int | None:
        return next((len(x) for x in (self.groups, self.strata) if x is not None), None)


@dataclass(frozen=True, eq=False)
class Units:
    of_row: np.ndarray  # each row's unit, or -1 for a row that is masked out
    strata: np.ndarray  # each unit's stratum
    kind: str  # "rows" or "groups"
    source: str = ""  # the site that the groups were inferred from, if they were
    block_size: int | None = None

    @property
    def count(self) -> int:
        return len(self.strata)

    @cached_property
    def stratum_sizes(self) -> np.ndarray:
        return np.bincount(self.strata)

    @cached_property
    def by_stratum(self) -> np.ndarray:
        """The units, in the order of their strata."""
        return np.argsort(self.strata, kind="stable")

    @property
    def label(self) -> str:
        return f"blocks of {self.block_size} rows" if self.block_size else self.kind

    @property
    def attrs(self) -> dict[str, Any]:
        return {
            "unit": self.label,
            "num_units": self.count,
            "num_rows": int(np.sum(self.of_row >= 0)),
            "num_strata": int(self.strata.max()) + 1,
        } | ({"block_size": self.block_size} if self.block_size else {})

    def to_rows(self, values: np.ndarray) -> np.ndarray:
        """Spread a value for each unit over its rows, with zero for a masked row."""
        return spread(values, self.of_row, 0)


def spread(values: np.ndarray, owners: np.ndarray, default: float) -> np.ndarray:
    """Index the last axis by owner, with ``default`` where the owner is -1."""
    padding = np.full((*values.shape[:-1], 1), default, values.dtype)
    with off_turn(len(owners)):
        return np.concatenate([values, padding], axis=-1).take(owners, -1)


def make_units(
    design: Design,
    present: np.ndarray,
    samples: np.ndarray | None = None,
    clusters: np.ndarray | None = None,
    source: str = "",
) -> Units:
    """Units for the ``present`` rows. ``clusters`` stand in for groups left unstated."""
    n = len(present)
    for name, labels in (("groups", design.groups), ("strata", design.strata)):
        if labels is None:
            continue
        if len(labels) != n:
            raise DataError(
                f"`{name}` has {len(labels)} labels, but the data have {n} rows. "
                "Pass one label for each row."
            )
        if (missing := present & (labels < 0)).any():
            raise DataError(
                f"`{name}` has {missing.sum()} missing labels, the first at row "
                f"{missing.argmax()}. Fill them in, or remove those rows."
            )
    groups = next(x for x in (design.groups, clusters, np.arange(n)) if x is not None)
    of_row = np.full(n, -1)
    of_row[present] = pd.factorize(groups[present])[0]
    count = of_row.max() + 1
    if count < 2:
        raise DataError(
            "`groups` has one group, so there is nothing to resample. Pass labels that "
            "tell the independent units apart."
        )
    kind = "rows" if count == present.sum() else "groups"
    strata = _by_unit(design.strata, of_row)
    if strata is None and design.strata is not None:
        raise DataError(
            "`strata` splits a group. Groups are resampled whole, so give all the rows "
            "of a group one stratum."
        )
    if strata is None:
        strata = _by_unit(samples, of_row)
    if strata is None:
        strata = np.zeros(count, int)
    if strata.max() + 1 == count:
        raise DataError(
            "Every stratum holds one unit, so every resample would equal the data. Pass "
            "coarser `strata`; if the labels mark clusters, pass them as `groups`."
        )
    if design.block_size is not None and (kind != "rows" or design.block_size > count / 2):
        raise DataError(
            f"`block_size` is {design.block_size}, but the data have {count} {kind}. "
            "Blocks need one series of rows that is at least twice as long."
        )
    return Units(of_row, strata, kind, source, design.block_size)


def _by_unit(labels: np.ndarray | None, of_row: np.ndarray) -> np.ndarray | None:
    """Each unit's label, or None unless all its rows agree."""
    if labels is None:
        return None
    present = of_row >= 0
    by_unit = np.zeros(of_row.max() + 1, int)
    by_unit[of_row[present]] = labels[present]
    agree = np.array_equal(by_unit[of_row[present]], labels[present])
    return pd.factorize(by_unit)[0] if agree else None


def _codes(option: str, labels: Any, arguments: Mapping[str, Any]) -> np.ndarray | None:
    if labels is None:
        return None
    if isinstance(labels, str):
        columns = {
            name: table[name]
            for table in arguments.values()
            if isinstance(table, Mapping) or hasattr(table, "columns")
            for name in getattr(table, "columns", table)
        }
        found = {**columns, **arguments}
        if found.get(labels) is None:
            raise DataError(
                f"`{option}` is '{labels}', but the model has no such argument or column. "
                f"Use one of {list(found)}, or pass the labels themselves."
            )
        labels = found[labels]
    if isinstance(labels, list | tuple):
        labels = pd.Series(labels, dtype=object)  # labels may be tuples, or of mixed types
    values = np.asarray(labels)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise DataError(f"`{option}` has shape {values.shape}. Pass one label for each row.")
    return pd.factorize(values)[0]
