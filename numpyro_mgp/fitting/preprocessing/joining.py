"""Arguments that hold the fitted rows and then new ones."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import pandas as pd

from numpyro_mgp.data.call import Call
from numpyro_mgp.data.columns import (
    INDEX,
    Column,
    Columns,
    Path,
    Values,
    are_equal,
    is_traced,
    joined,
)


@dataclass(frozen=True)
class Join:
    call: Call  # with the new rows. What does not grow, such as a setting, is taken from it
    fitted: Columns
    new: Columns
    axes: Mapping[Path, int]  # along which each array grows, or -1 for one that is only restored
    counts: Collection[Path]  # the numbers that say how many rows or groups there are
    sizes: Mapping[int, int]  # from each growing axis's fitted length to its new one
    codes: Collection[Path] = ()  # the columns in which the same label means another group

    @classmethod
    def of(
        cls, call: Call, fitted: Columns, new: Columns, lengths: set[int], groups: set[int]
    ) -> "Join":
        """``lengths`` are the fitted outcomes', and ``groups`` count the units that are new."""
        fitted, new = as_matrix(fitted, new), as_matrix(new, fitted)
        shared = [path for path in fitted if path in new]
        numbers = {
            path: (int(fitted[path].values), int(new[path].values))
            for path in shared
            if _is_count(fitted[path]) and _is_count(new[path])
        }
        axes = _changed_axes(fitted, new, lengths | groups)
        sizes = {a: b for a, b in numbers.values() if a in groups or (a in lengths and a != b)}
        sizes |= {fitted[at].values.shape[i]: new[at].values.shape[i] for at, i in axes.items()}
        has_scalars = any(fitted[at].values.ndim != new[at].values.ndim for at in shared)
        if (
            not lengths & set(sizes)
            and (has_scalars or sizes)
            and all(a == b for a, b in sizes.items())
        ):
            # A covariate of the groups changed, or a number stands for all the rows or for one.
            rows = max(lengths, default=1)
            is_one = has_scalars and not any(rows in x.values.shape for x in new.values())
            sizes[rows] = 1 if is_one else rows
        fitted, new = _broadcast(fitted, new, sizes), _broadcast(new, fitted, sizes, is_new=True)
        growing = {}
        for path in shared:
            pairs = zip(fitted[path].values.shape, new[path].values.shape, strict=False)
            found = [i for i, (a, b) in enumerate(pairs) if sizes.get(a, a * (a in groups)) == b]
            if path in axes or found:
                growing[path] = axes[path] if path in axes else found[0]
        counts = [path for path, (a, b) in numbers.items() if sizes.get(a) == b]
        return cls(call, fitted, new, growing, counts, sizes)

    @property
    def changed(self) -> list[Path]:
        paths = [*self.axes, *self.counts]
        return [at for at in paths if not are_equal(self.fitted[at], self.new[at])]

    @property
    def missing(self) -> list[Path]:
        """The fitted arrays that the new call lacks, such as the outcome."""
        arrays = [at for at, x in self.fitted.items() if x.values.ndim and INDEX not in at]
        return [at for at in arrays if at not in self.new]

    @property
    def is_whole(self) -> bool:
        """Whether each array of the new call could be laid beside the fitted one."""
        shared = self.fitted.keys() & self.new.keys()
        ranks = [{x[at].values.ndim for x in (self.fitted, self.new)} for at in shared]
        return all(len(both - {0}) < 2 for both in ranks)

    @property
    def copied(self) -> set[int]:
        return {old for old, new in self.sizes.items() if old == new}

    @property
    def has_same_rows(self) -> bool:
        return all(
            self.fitted[at].values.shape == self.new[at].values.shape for at in self.axes
        ) and len(self.copied) == len(self.sizes)

    @property
    def has_fitted_settings(self) -> bool:
        """Whether the new call differs from the fitted one only in what grows."""
        rest = (self.fitted.keys() | self.new.keys()) - {*self.axes, *self.counts}
        known = self.fitted.keys() & self.new.keys()
        return all(at in known and are_equal(self.fitted[at], self.new[at]) for at in rest)

    @property
    def shares_start(self) -> bool:
        """Whether the new rows are the fitted ones, continued or cut short."""
        for path, axis in self.axes.items():
            pair = self.fitted[path], self.new[path]
            start = (slice(None),) * axis + (slice(min(x.values.shape[axis] for x in pair)),)
            if not are_equal(*(x.with_values(x.values[start]) for x in pair)):
                return False
        return True

    @property
    def unseen(self) -> dict[Path, list[str]]:
        """Labels that no fitted row has, in columns of repeated names that are not dates."""
        found = {}
        for path in self.axes.keys() - set(self.codes):
            if self.fitted[path].is_text and self.fitted[path].values.ndim == 1:
                old, new = ({*map(str, pd.unique(x[path].values))} for x in (self.fitted, self.new))
                labels = sorted(label for label in new - old if not label[:1].isdigit())
                if labels and 2 * len(old) <= len(self.fitted[path].values):
                    found[path] = labels
        return found

    def with_seen_labels(self) -> "Join":
        new = dict(self.new)
        for path, labels in self.unseen.items():
            values = np.array(new[path].values, object)
            values[np.isin(values.astype(str), labels)] = self.fitted[path].values[0]
            new[path] = new[path].with_values(values)
        return replace(self, new=new)

    def pulled_up(self) -> "Join | None":
        """With new measurements at the fitted maximum, or far above if any is out of range.

        None if fitted rows have all their values, and so stand on the same side of any cut.
        """
        pulled = {}
        for path, axis in self.axes.items():
            old, new = self.fitted[path].values, self.new[path].values
            kinds = {old.dtype.kind, new.dtype.kind}
            if "f" in kinds and kinds <= {*"iuf"} and not np.isin(new[~np.isnan(new)], old).all():
                low, top = (f.reduce(old, axis, keepdims=True) for f in (np.fmin, np.fmax))
                top = top + 2.0 * (top - low) * ((new < low) | (new > top)).any()
                pulled[path] = self.new[path].with_values(np.where(np.isnan(new), new, top))
        return replace(self, new={**self.new, **pulled}) if pulled else None

    def with_settings_by_row(self, rows: int) -> "Join | None":
        """With each number that changed given to every row, as it was or as it is."""
        paths = [
            path
            for path in self.fitted.keys() & self.new.keys() - set(self.counts)
            if not self.new[path].values.ndim and not are_equal(self.fitted[path], self.new[path])
        ]
        if not paths:
            return None
        length = self.sizes.get(rows, rows)
        fitted = {**self.fitted, **{at: _repeated(self.fitted[at], (rows,)) for at in paths}}
        new = {**self.new, **{at: _repeated(self.new[at], (length,)) for at in paths}}
        return Join.of(self.call, fitted, new, {rows}, set())

    def with_missing(self, paths: Collection[Path]) -> "Join":
        """With NaN for the new rows' missing numbers, so that the fitted rows keep theirs."""
        fitted, new, axes = dict(self.fitted), dict(self.new), dict(self.axes)
        for path in paths:
            values = fitted[path].values
            found = [i for i, n in enumerate(values.shape) if n in self.sizes][:1]
            if not found:
                new[path], axes[path] = fitted[path], -1
            elif values.dtype.kind in "biuf":
                shape = [self.sizes[n] if i in found else n for i, n in enumerate(values.shape)]
                fitted[path] = fitted[path].with_values(1.0 * values)
                new[path], axes[path] = fitted[path].with_values(np.full(shape, np.nan)), found[0]
        return replace(self, fitted=fitted, new=new, axes=axes)

    def codings(self, groups: set[int], lengths: set[int]) -> Iterator["Join"]:
        """The join under each guess at which columns name the groups."""
        found = [
            path
            for path in self.axes
            if len(self.fitted[path].values) not in groups - lengths
            if groups & _numbers_of_levels(self.fitted[path])
        ]
        guesses = [tuple(found), *((path,) for path in found[:4]), ()]
        for codes in dict.fromkeys(guesses[::-1] if groups & lengths else guesses):
            yield replace(self, codes=codes)

    def columns(self, copies: int) -> dict[Path, Column]:
        """Those that grow, with the new rows this many times over."""
        columns = {}
        for path, axis in self.axes.items():
            column, new = self.fitted[path], self.new[path]
            for _ in range(copies * (axis >= 0)):
                more = new.with_values(_after(column, new)) if path in self.codes else new
                column = joined(column, more, axis)
            columns[path] = column
        for path in self.counts:
            total = self.fitted[path].values + copies * self.new[path].values
            columns[path] = self.fitted[path].with_values(np.asarray(total))
        return columns


def _is_count(column: Column) -> bool:
    return not is_traced(column) and not column.values.ndim and column.values.dtype.kind in "iu"


def _changed_axes(fitted: Columns, new: Columns, lengths: set[int]) -> dict[Path, int]:
    """For each array that changed, its axis of another length, or else its axis of rows."""
    axes = {}
    for path in (at for at, x in fitted.items() if at in new and x.values.ndim):
        old, now = fitted[path].values.shape, new[path].values.shape
        if len(old) == len(now) and not are_equal(fitted[path], new[path]):
            ranks = [(a == b, a not in lengths) for a, b in zip(old, now, strict=True)]
            axes[path] = ranks.index(min(ranks))
    return axes


def as_matrix(columns: Columns, other: Columns) -> dict[Path, Column]:
    """With each data frame as a matrix, where the other call has a matrix."""
    found = dict(columns)
    for path in (at for at, x in other.items() if x.values.ndim == 2 and at not in columns):
        parts = {at: found.pop(at) for at in columns if at[: len(path)] == path}
        if values := [x.values for at, x in parts.items() if INDEX not in at]:
            found[path] = Column(np.column_stack(values), "numpy")
    return found


def _broadcast(
    columns: Columns, other: Columns, sizes: Mapping[int, int], is_new: bool = False
) -> dict[Path, Column]:
    """With each number or single row repeated, where the other call has a value for each row."""
    found = dict(columns)
    length_of = sizes if is_new else {new: old for old, new in sizes.items()}
    for path in columns.keys() & other.keys():
        values, like = columns[path].values, other[path].values
        if values.ndim < like.ndim and values.shape == like.shape[like.ndim - values.ndim :]:
            shape = length_of.get(len(like), 1), *like.shape[1:]
            found[path] = _repeated(columns[path], shape, other[path].holder)
    return found


def _repeated(column: Column, shape: tuple[int, ...], holder: str = "numpy") -> Column:
    if is_traced(column) or column.holder == "jax":
        return Column((jnp if is_traced(column) else np).broadcast_to(column.values, shape), "jax")
    return Column(np.broadcast_to(column.values, shape), holder)


def _numbers_of_levels(column: Column) -> set[int]:
    """How many groups the column could be naming."""
    if column.values.ndim != 1 or is_traced(column):
        return set()
    levels = pd.Series(column.values).dropna().unique()
    if column.is_text:
        return {len(levels), len(getattr(levels, "categories", levels))}
    if levels.dtype.kind in "iuf" and len(levels) and (levels % 1 == 0).all():
        return {len(levels), int(levels.max()) + 1}
    return set()


def _after(known: Column, new: Column) -> Values:
    """The new groups' labels, in their own order but after all the known ones."""
    if not known.is_text:
        least = min(np.nanmin(known.values), np.nanmin(new.values))
        return np.asarray(new.values) + (np.int64(1) + np.nanmax(known.values) - least)
    before, labels = (pd.Categorical(x.values) for x in (known, new))
    if before.categories.dtype.kind in "iuf":
        levels = (Column(x.categories.to_numpy(), "numpy") for x in (before, labels))
        return labels.rename_categories(_after(*levels))
    last = max(map(str, before.categories))
    return labels.rename_categories([f"{last}~{label}" for label in labels.categories])
