"""Tell a time series from a regression, which look alike in a trace.

A lag that NumPy has sliced off reaches the trace as one more covariate. What gives it away is
that it copies the outcomes of earlier rows, or is an exactly monotone function of them.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import numpy as np
from scipy import special, stats

from numpyro_mgp.compute.seeds import is_key
from numpyro_mgp.model.probe import Probe, evaluate
from numpyro_mgp.model.traced import without_nan
from numpyro_mgp.structure.constants import columns, spaced
from numpyro_mgp.structure.data_sites import ObservedSites

if TYPE_CHECKING:
    from numpyro_mgp.structure.rows import Rows

# These three bound the cost. The lags reach past a year of weeks.
_MAX_LAG, _ROWS_COMPARED, _OUTCOMES_COMPARED = 60, 200, 20
# The log of the chance that unrelated columns match so well: small even over all lags and columns.
_COINCIDENCE = np.log(1e-9)
_RECURSIONS = {"scan", "while", "cumsum", "conv_general_dilated"}


def find_series(observed: ObservedSites, rows: "Rows") -> str | None:
    """Why the rows depend on each other, or None if they do not."""
    model = observed.probe.model
    for name, site in rows.sites.items():
        if site.length == 1:
            continue
        if model.sites[name].in_scan and 0 in site.axes:
            return f"Site '{name}' is observed inside `scan`"
        if any(lags_along(observed, name, axis) for axis in site.axes):
            return f"Site '{name}' depends on an earlier row's outcome"
        if site.axes == (0,) and _outcome_moves_other_rows(observed.probe, rows, name):
            return f"Site '{name}' depends on the outcomes of other rows"
    return _looped_series(observed, [name for name, site in rows.sites.items() if site.length == 1])


def lags_along(observed: ObservedSites, name: str, axis: int) -> bool:
    model, arrays = observed.probe.model, observed.arrays[name]
    shape, first = model.sites[name].shape, slice(_ROWS_COMPARED)
    length, outcome = shape[axis], model.outcomes.get(name)
    # What a mask hides is padding, which may repeat anything.
    hidden = ~model.mask(name)
    arrays = (
        [np.where(hidden, np.nan, x) if x.shape == shape else x for x in arrays]
        if hidden.any()
        else arrays
    )
    if outcome is not None and outcome.shape == shape and len(shape) > 1:
        # Several series side by side, whose lags are arrays of their own shape.
        y, *others = (_time_first(x, axis) for x in (outcome, *arrays) if x.shape == shape)
        lags = range(1, min(_MAX_LAG, length - 1) + 1)
        if any(_is_lag(x, y, lag) for x in others for lag in lags if (x[lag:] == y[:-lag]).any()):
            return True
    if shape.count(length) > 1:
        return False
    inputs = columns(arrays, length, first)
    # A factor's outcome is among its inputs.
    outcomes = inputs if outcome is None else columns(model.outcomes.values(), length, first)
    # The newest row may come first.
    return any(_has_lag(inputs[::way], outcomes[::way, :_OUTCOMES_COMPARED]) for way in (1, -1))


def find_feedback(observed: ObservedSites, rows: "Rows") -> tuple[str | None, str | None]:
    """Whether a site's distribution reads its own row's outcome, and whether another site's."""
    model, causes = observed.probe.model, list[str | None]([None, None])
    names = [
        name for name, site in rows.sites.items() if site.length > 2 and name in model.outcomes
    ]
    for name in names:
        offset, length = rows.sites[name][1:]
        inputs = _standardised(columns(observed.covariates(name), length, spaced(length)))
        for other in (other for other in names if rows.sites[other].offset == offset):
            outcomes = _standardised(columns([model.outcomes[other]], length, spaced(length)))
            # A copy in other units is a copy too, to within the rounding of float32. A lone
            # outcome that copies its covariate only has no noise.
            is_lone = other == name and outcomes.shape[1] == 1
            if not is_lone and (np.abs(inputs.T @ outcomes) > 1 - 1e-10).any():
                whose = "its own outcome" if other == name else f"the outcome of site '{other}'"
                causes[other != name] = f"The distribution of site '{name}' depends on {whose}"
    return causes[0], causes[1]


def _standardised(table: np.ndarray) -> np.ndarray:
    """Columns whose inner products are their correlations."""
    table = np.where(np.isfinite(table), table, np.nan).astype(float)
    means = np.nansum(table, 0) / np.maximum(np.isfinite(table).sum(0), 1)
    centred = np.nan_to_num(table - means) * (np.fmax.reduce(table) > np.fmin.reduce(table))
    return centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-300)


def _time_first(array: np.ndarray, axis: int) -> np.ndarray:
    table = np.moveaxis(array, axis, 0)[:_ROWS_COMPARED]
    return table.reshape(len(table), -1)[:, :_ROWS_COMPARED].astype(np.float32)


def _looped_series(observed: ObservedSites, names: list[str]) -> str | None:
    """Rows written in a Python loop have the same code, so their constants line up as columns."""
    model = observed.probe.model
    names = [name for name in names if name in model.outcomes][:_ROWS_COMPARED]
    if len(names) < 3:
        return None
    scalars = {n: [x.item() for x in observed.constants[n] if x.size == 1] for n in names}
    names = [name for name in names if len(scalars[name]) == len(scalars[names[-1]])]
    inputs = np.array([scalars[name] for name in names], np.float32)
    outcomes = np.array([model.outcomes[name].ravel()[:1] for name in names], np.float32)
    if _has_lag(inputs[:, (inputs != inputs[0]).any(0)], outcomes):
        return f"Site '{names[-1]}' depends on an earlier site's outcome"
    return None


def _has_lag(inputs: np.ndarray, outcomes: np.ndarray) -> bool:
    """Screen all lags and columns at once, and test the few that remain."""
    count = len(inputs)
    earlier = np.arange(count) - np.arange(1, min(_MAX_LAG, count // 2) + 1)[:, None]
    # Where the lag starts again in each group of a panel, it is filled in with one value.
    # `_is_lag` allows that only for many distinct values. A 0/1 column would always pass.
    is_varied = 4 * (1 + np.count_nonzero(np.diff(np.sort(inputs, 0), axis=0), 0)) >= count
    filled = np.where(is_varied & (inputs == inputs[:1]), np.nan, inputs)
    for y in outcomes.T if inputs.size and earlier.size else ():
        lagged = np.where(earlier >= 0, y[earlier], np.nan)
        copied = np.mean(lagged[..., None] == inputs, 1) > np.mean(y[:, None] == inputs, 0)
        order = np.argsort(lagged, 1)
        with np.errstate(invalid="ignore"):
            steps = np.diff(filled[order], axis=1)
        steps[np.isnan(np.take_along_axis(lagged, order, 1))[:, 1:]] = 0
        for lag, column in np.argwhere(copied | ~(steps > 0).any(1) | ~(steps < 0).any(1)):
            if _is_lag(inputs[:, column], y, int(lag) + 1):
                return True
    return False


def _is_lag(x: np.ndarray, y: np.ndarray, lag: int) -> bool:
    """Whether ``x`` is tied to ``y`` some rows earlier, in a way that no design or chance is."""
    here, before = x[lag:].ravel(), y[:-lag].ravel()
    values, counts = np.unique(here[np.isfinite(here)], return_counts=True)
    if len(values) < 2:
        return False
    if (here == before).all():
        # Where its values change, and to which of those that their precision allows.
        changes = max(np.sum(x[lag + 1 :] != x[lag:-1]), 1)
        choices = len(here) / changes * (np.ptp(values) / np.diff(values).min() + 1)
        tied = -changes * np.log(choices) < _COINCIDENCE and not np.array_equal(x, y)
    elif _copies_most(here, before, np.mean(x == y)):
        tied = True
    else:
        kept = x[lag:] != x[0] if len(values) > len(here) / 2 else np.ones(x[lag:].shape, bool)
        kept &= np.isfinite(x[lag:]) & np.isfinite(y[:-lag])
        counts = np.unique(x[lag:][kept], return_counts=True)[1]
        orders = special.gammaln(counts.sum() + 1) - special.gammaln(counts + 1).sum()
        # Runs of one value, as in sorted or clustered rows, leave far fewer orders.
        unlike = 1 - np.sum((counts / max(int(counts.sum()), 1)) ** 2)
        orders *= min(np.mean(x[1:] != x[:-1]) / max(unlike, 1e-9), 1)
        time = np.cumsum(np.ones(x.shape), 0)
        earlier, *others = (
            _is_monotone(x[lag:][kept], z[kept]) for z in (y[:-lag], y[lag:], time[lag:])
        )
        tied = -orders < _COINCIDENCE and earlier and not any(others)
    return bool(tied) and not any((x[k:] == x[:-k]).all() for k in range(1, len(x) // 2 + 1))


def _copies_most(here: np.ndarray, before: np.ndarray, same_row: float) -> bool:
    """In a panel, at least every second row has an earlier one of its own group."""
    matches = np.sum(here == before)
    if 2 * matches < len(here) - 1:
        return False
    chance = max(np.mean(here[:1000, None] == before[:1000]), same_row, 1 / len(here) ** 2)
    beyond_half = matches / len(here) >= (1 + chance) / 2 - 1 / len(here) ** 0.5
    return bool(beyond_half and stats.binom.logsf(matches - 1, len(here), chance) < _COINCIDENCE)


def _is_monotone(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether ``x`` is a rising or a falling function of ``y``."""
    known = np.isfinite(x) & np.isfinite(y)
    order = np.argsort(y[known])
    steps, ties = np.diff(x[known][order]), np.diff(y[known][order]) == 0
    return not steps[ties].any() and bool((steps >= 0).all() or (steps <= 0).all())


def _outcome_moves_other_rows(probe: Probe, rows: "Rows", name: str) -> bool:
    """Swap two outcomes, which leaves their mean and SD alone, and see what moves."""
    model = probe.model
    source, length = model.source, rows.sites[name].length
    if name in model.outcomes:
        suspects = source.select(lambda tables: tables["outcomes"][name]).data
    else:
        ops = model.terms.select(lambda terms: terms[name]).graph.ops
        recursive = any(op.primitive.name in _RECURSIONS for op in ops)
        suspects = source.select(lambda tables: tables["terms"][name]).data if recursive else ()
    for suspect in (np.asarray(x) for x in suspects if not is_key(x)):
        if suspect.ndim == 0 or not length <= len(suspect) <= length + _MAX_LAG:
            continue
        if suspect.dtype == bool:
            continue
        first = suspect.reshape(len(suspect), -1)[:, 0].astype(float)
        early = np.flatnonzero(np.isfinite(first[: len(first) // 2 + 1]))
        steps = np.diff(first[np.isfinite(first)])
        if len(early) < 2 or (name not in model.outcomes and (steps >= 0).all()):
            continue  # sorted times drive a trajectory, which is no outcome
        pair = early[[first[early].argmin(), first[early].argmax()]]
        swapped = suspect.copy()
        swapped[pair] = suspect[pair[::-1]]
        copies = [
            x.shape == suspect.shape and np.array_equal(x, suspect, equal_nan=True)
            for x in source.data
        ]
        data = [
            swapped.astype(x.dtype) if c else x for x, c in zip(source.data, copies, strict=True)
        ]
        program = replace(source, data=tuple(jax.device_put(data))).fold()
        terms = without_nan(program.select(lambda tables: tables["terms"]))
        own = probe.select([name]) & (rows.of_term >= 0)
        moved = ~np.isclose(evaluate(terms, probe.position)[0], probe.values, 1e-3, 1e-4)
        if len(np.unique(rows.of_term[own & moved])) > 2:
            return True
    return False
