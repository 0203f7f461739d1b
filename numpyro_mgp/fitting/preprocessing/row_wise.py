"""Without the fitted rows, find out whether a row's distribution depends on the other rows.

Half of the rows are moved beyond the rest, which must then stay as they were.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

from numpyro_mgp.data.columns import INDEX, Column, Columns, Path, columns_of, joined
from numpyro_mgp.fitting.preprocessing.reading import Entry, Reading
from numpyro_mgp.fitting.preprocessing.rerun import LatentShapeError
from numpyro_mgp.fitting.preprocessing.trials import Trial, Trials

_LABELLED = "pandas", "polars"  # which hold rows, and no settings


def linked_sites(trials: Trials, base: Reading, changed: Collection[Path] | None) -> Iterator[str]:
    """Sites at which rows affect one another, through the ``changed`` columns or through any."""
    columns, most = columns_of(trials.rerun.call), max(base.lengths, default=1)
    axes = {}
    for path, (values, _) in columns.items():
        found = [i for i, n in enumerate(values.shape) if n in base.lengths | base.groups]
        if found or (values.ndim and (values.size >= most or path in (changed or ()))):
            axes[path] = min(found, default=0)
    if not any(_linked_sites(trials, base, axes, changed)):
        return
    # Knots or the like may be as many as the rows, but twice as many of them give no more rows.
    for path, axis in list(axes.items()) if changed is None else ():
        if columns[path].holder in _LABELLED or columns[path].values.shape[axis] in base.groups:
            continue
        doubled = trials.run(partial(_doubled, {path: columns[path]}, axes))
        if isinstance(doubled, Trial) and doubled.reading.sites == base.sites:
            del axes[path]
    yield from _linked_sites(trials, base, axes, changed)


def _doubled(rows: Columns, axes: Mapping[Path, int]) -> dict[Path, Column]:
    return {path: joined(x, x, axes[path]) for path, x in rows.items()}


def _linked_sites(
    trials: Trials, base: Reading, axes: Mapping[Path, int], changed: Collection[Path] | None
) -> Iterator[str]:
    rows = {path: x for path, x in columns_of(trials.rerun.call).items() if path in axes}
    doubled = trials.run(partial(_doubled, rows, axes)) if changed is None else None
    if isinstance(doubled, Trial):
        if not doubled.reading.is_union_of(base, base):
            yield from base.essential(doubled.reading.unlike_start(base))
        if max(base.lengths, default=1) == 1:
            rows, base = _doubled(rows, axes), doubled.reading
    # Codes move apart from measurements, which would otherwise leave their groups with them.
    batches: dict[tuple[int, bool], list[Path]] = {}
    for path in (at for at in axes if INDEX not in at and (changed is None or at in changed)):
        values = rows[path].values
        batches.setdefault((values.shape[axes[path]], values.dtype.kind == "f"), []).append(path)
    for ((length, _), paths), is_up in product(batches.items(), (True, False)):
        if length > 1:
            yield from _Move(trials, base, rows, axes, length, is_up).linked_sites(paths)


@dataclass(frozen=True)
class _Move:
    trials: Trials
    base: Reading
    rows: Columns
    axes: Mapping[Path, int]
    length: int
    is_up: bool

    def linked_sites(self, paths: Sequence[Path], far: bool = True) -> Iterator[str]:
        """Move all the columns or, if the model will not have that, each as far as it will."""

        def columns() -> Columns:
            moved = {at: shifted(self.rows[at], self.axes[at], self.is_up, far) for at in paths}
            return {**self.rows, **moved}

        found, sites = self.trials.run(columns), set()
        if isinstance(found, Trial):
            pairs = ((k, self.base.entries.get(k), x) for k, x in found.reading.entries.items())
            sites = self.base.essential(k[0] for k, a, b in pairs if a and not self._stays(a, b))
        if isinstance(found, Trial) and (len(paths) == 1 or not sites):
            yield from sites
        elif len(paths) > 1:  # they may lie along different axes of one length
            for path in paths:
                yield from self.linked_sites([path])
        elif far and isinstance(found, LatentShapeError) and self.rows[paths[0]].is_text:
            yield from self.base.essential(self.base.sites)  # the rows decide what the levels are
        elif far:
            yield from self.linked_sites(paths, far=False)

    def _stays(self, before: Entry, after: Entry) -> bool:
        """Whether the other rows are as they were, or any if there is no telling which they are."""
        if before.values.shape != after.values.shape:
            return True
        close, kept = np.asarray(after.close(before).all(0)), ~_moved(self.length, self.is_up)
        axes = [axis for axis, n in enumerate(close.shape) if n == self.length]
        return (
            any(np.moveaxis(close, i, 0)[kept].all() for i in axes) if axes else bool(close.any())
        )


def _moved(length: int, is_up: bool) -> np.ndarray:
    """Every other row up to the last, or the first half: one of them splits a group."""
    rows = np.arange(length)
    return rows[::-1] % 2 == 0 if is_up else rows < length // 2


def shifted(column: Column, axis: int, is_up: bool, far: bool = True) -> Column:
    """With half of the rows moved up or down: beyond all the rest, or to their end."""
    values, kind = column.values, column.values.dtype.kind
    where = (slice(None),) * axis + (_moved(values.shape[axis], is_up),)
    present, moved = values[~pd.isna(values)], values.copy()
    if not present.size:
        return column
    label = "\U0010fffd" if is_up else "\x01"
    if far and isinstance(values, pd.Categorical):
        levels = list(values.categories)
        moved = values.set_categories([*levels, label] if is_up else [label, *levels])
    if kind == "O":
        is_named = isinstance(values, pd.Categorical) or isinstance(present[0], str)
        moved[where] = label if far and is_named else present[-is_up]
    elif kind == "b":
        moved[where] = ~values[where]
    elif not far:
        moved[where] = present.max() if is_up else present.min()
    else:
        moved, present = (x.astype(np.int64) if kind in "iu" else x for x in (moved, present))
        step = present.max() - present.min() + (np.timedelta64(1, "D") if kind in "mM" else 1)
        moved[where] = moved[where] + (2 * step if is_up else -step)
    return column.with_values(moved)
