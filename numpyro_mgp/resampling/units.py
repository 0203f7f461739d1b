"""The units that a bootstrap draws, and how their weights reach the rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from numpyro_mgp.compute.runtime import off_turn
from numpyro_mgp.compute.tracing.dependence import NOBODY, sole_owners
from numpyro_mgp.errors import DataError
from numpyro_mgp.resampling.design import Codes


@dataclass(frozen=True, eq=False)
class Units:
    """A bag has a weight for each of these, which is 1 for the data as they are.

    In a table of counts they are its cells, each of which stands for many independent units.
    """

    of_row: np.ndarray  # each row's unit, or its first cell; NOBODY if the row is masked out
    strata: np.ndarray  # each unit's stratum; for two-way clusters, its way
    kind: str  # "rows", "groups", "two-way clusters", "members of pairs", "cases" or "trials"
    block_size: int | None = None
    second: np.ndarray | None = None  # each row's other unit, whose weight multiplies the first's
    table: np.ndarray | None = None  # the counts, by (unmasked row, class of outcome)
    notes: tuple[str, ...] = ()  # on how they were found

    @property
    def count(self) -> int:
        return len(self.strata)

    @cached_property
    def frequencies(self) -> np.ndarray:
        """How many independent units each one stands for."""
        return np.ones(self.count, int) if self.table is None else self.table.ravel()

    @cached_property
    def stratum_sizes(self) -> np.ndarray:
        return np.bincount(self.strata, self.frequencies).astype(int)

    @cached_property
    def by_stratum(self) -> np.ndarray:
        """The units, in the order of their strata."""
        return np.argsort(self.strata, kind="stable")

    @property
    def ways(self) -> np.ndarray:
        """Each unit's way: 0, or 1 for the second kind of two-way clusters."""
        return np.zeros(self.count, int) if self.second is None else self.strata

    @property
    def sample_size(self) -> int:
        """The independent units. Of two ways, the smaller sets the precision."""
        sizes = self.stratum_sizes
        return int(sizes.sum() if self.second is None else sizes.min())

    @property
    def freedom(self) -> int:
        """The degrees of freedom of a mean."""
        strata = len(self.stratum_sizes) if self.second is None else 1
        return self.sample_size // (self.block_size or 1) - strata

    @property
    def label(self) -> str:
        return f"blocks of {self.block_size} rows" if self.block_size else self.kind

    @property
    def attrs(self) -> dict[str, int | str]:
        attrs: dict[str, int | str] = {
            "unit": self.label,
            "num_units": self.sample_size,
            "num_rows": int(np.sum(self.of_row >= 0)),
            "num_strata": len(self.stratum_sizes) if self.second is None else 1,
        }
        if self.block_size:
            attrs["block_size"] = self.block_size
        return attrs | {"unit_note": " ".join(self.notes)} if self.notes else attrs

    def noted(self, *notes: str) -> "Units":
        return replace(self, notes=(*notes, *self.notes))

    def to_rows(self, values: np.ndarray) -> np.ndarray:
        """Spread weights over the rows, along the last axis, with zero for a masked row."""
        if self.table is not None:
            by_cell = values.reshape(*values.shape[:-1], *self.table.shape) * self.table
            return spread(
                by_cell.sum(-1) / self.table.sum(1), self.of_row // self.table.shape[1], 0
            )
        first = spread(values, self.of_row, 0)
        return first if self.second is None else first * spread(values, self.second, 0)


def spread(values: np.ndarray, owners: np.ndarray, default: float) -> np.ndarray:
    """Index the last axis by owner, with ``default`` where the owner is NOBODY."""
    padding = np.full((*values.shape[:-1], 1), default, values.dtype)
    with off_turn(len(owners)):
        return np.concatenate([values, padding], axis=-1).take(owners, -1)


def make_units(codes: Codes, present: np.ndarray, samples: np.ndarray | None = None) -> Units:
    """Units for the ``present`` rows. Separate ``samples`` are strata, if the user gave none."""
    codes.check(present)
    ways = [_numbered(x, present) for x in codes.ways]
    if len(ways) == 2:
        if not any(_is_nested(*pair) for pair in (ways, ways[::-1])):
            return _two_way(*codes.ways, present=present)
        ways = [min(ways, key=np.max)]
    of_row, notes = ways[0] if ways else _numbered(np.arange(len(present)), present), []
    if codes.strata is not None and not _is_nested(of_row, codes.strata):
        of_row = _restarted(of_row, codes.strata, present)
        notes.append("Group labels restart in each stratum, so a label in two is two groups.")
    count = of_row.max() + 1
    if count < 2:
        raise DataError(
            "`groups` has one group, so there is nothing to resample. Pass labels that "
            "tell the independent units apart."
        )
    strata = np.zeros(count, int)
    if codes.strata is not None:
        strata = _by_unit(codes.strata, of_row)
        if strata.max() + 1 == count:
            raise DataError(
                "Every stratum holds one unit, so every resample would equal the data. Pass "
                "coarser `strata`; if the labels mark clusters, pass them as `groups`."
            )
    elif samples is not None and samples.any() and _is_nested(of_row, samples):
        own = _by_unit(samples, of_row)
        strata = own if np.bincount(own).min() > 1 else strata
    kind = "rows" if count == present.sum() else "groups"
    if codes.block_size is not None and (kind != "rows" or codes.block_size > count / 2):
        raise DataError(
            f"`block_size` is {codes.block_size}, but the data have {count} {kind}. "
            "Blocks need one series of rows that is at least twice as long."
        )
    return Units(of_row, strata, kind, codes.block_size, notes=tuple(notes))


def table_units(table: np.ndarray, strata: np.ndarray) -> Units:
    """The cells of a table of counts by (row, class of outcome), within the rows' ``strata``."""
    present, width = table.any(1), table.shape[1]
    if table.sum() < 2:
        raise DataError("The rows stand for fewer than two units. Pass more data.")
    of_row = np.where(present, (np.cumsum(present) - 1) * width, NOBODY)
    by_cell = np.repeat(pd.factorize(strata[present])[0], width)
    return Units(of_row, by_cell, "trials" if width > 1 else "cases", table=table[present])


def _two_way(first: np.ndarray, second: np.ndarray, *, present: np.ndarray) -> Units:
    """A row's weight is the product of its two clusters' (Owen's pigeonhole bootstrap).

    If some label stands on both sides but never in one row, the rows may be pairs from one
    list, and each label has one weight. That is also valid if the labels only coincide.
    """
    if np.isin(first[present], second[present]).any() and (first != second)[present].all():
        a, b = np.split(_numbered(np.append(first, second), np.tile(present, 2)), 2)
        return Units(a, np.zeros(max(a.max(), b.max()) + 1, int), "members of pairs", second=b)
    a, b = _numbered(first, present), _numbered(second, present)
    sizes = a.max() + 1, b.max() + 1
    note = "There are {} of the first kind, crossed with {} of the second.".format(*sizes)
    b[present] += sizes[0]
    return Units(a, np.repeat([0, 1], sizes), "two-way clusters", second=b, notes=(note,))


def _restarted(groups: np.ndarray, strata: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Number the groups apart, if each stratum's labels are among those of any larger one."""
    cells = _numbered(groups * (strata.max() + 1) + strata, present)
    label, stratum = (
        sole_owners(cells[present], x[present], cells.max() + 1) for x in (groups, strata)
    )
    sizes, uses = np.bincount(stratum), np.bincount(label)
    # Labels that restart put the most used ones in every stratum, and the others in the largest.
    if np.any(uses[label] < len(sizes) - np.searchsorted(np.sort(sizes), sizes[stratum])):
        raise DataError(
            "`strata` splits a group. Groups are resampled whole, so give all the rows of a "
            "group one stratum. If a label means another group in each stratum, pass "
            "`groups=list(zip(strata, groups))`."
        )
    return cells


def _numbered(labels: np.ndarray, present: np.ndarray) -> np.ndarray:
    numbers = np.full(len(labels), NOBODY)
    numbers[present] = pd.factorize(labels[present])[0]
    return numbers


def _is_nested(of_row: np.ndarray, labels: np.ndarray) -> bool:
    """Whether all the rows of each unit have one label."""
    present = of_row >= 0
    return bool(sole_owners(of_row[present], labels[present], of_row.max() + 1).min() >= 0)


def _by_unit(labels: np.ndarray, of_row: np.ndarray) -> np.ndarray:
    present = of_row >= 0
    return pd.factorize(sole_owners(of_row[present], labels[present], of_row.max() + 1))[0]
