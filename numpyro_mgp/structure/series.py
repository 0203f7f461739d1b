"""Tell a time series from a regression, which look alike in a trace."""

from dataclasses import replace

import jax
import numpy as np

from numpyro_mgp.compute.seeds import is_key
from numpyro_mgp.model.probe import Probe, evaluate
from numpyro_mgp.model.traced import without_nan
from numpyro_mgp.structure.rows import Rows, data_arrays

_MAX_LAG = 60
_ROWS_COMPARED = 200
_RECURSIONS = {"scan", "while", "cumsum", "conv_general_dilated"}


def find_series(probe: Probe, rows: Rows) -> str | None:
    """Why the rows seem to depend on each other, or None if they do not."""
    model = probe.model
    for name, site in rows.sites.items():
        if site.axis is None:
            continue
        if model.sites[name].in_scan and site.axis == 0:
            return f"Site '{name}' is observed inside `scan`"
        if _has_lagged_column(probe, name, site.length):
            return f"Site '{name}' depends on an earlier row's outcome"
        if _outcome_moves_other_rows(probe, rows, name):
            return f"Site '{name}' depends on the outcomes of other rows"
    return None


def columns(arrays: list[np.ndarray], length: int, keep: int | None = None) -> np.ndarray:
    """The first ``keep`` rows of every array that has an axis of this length."""
    tables = [np.moveaxis(x, x.shape.index(length), 0)[:keep] for x in arrays if length in x.shape]
    tables = [table.reshape(len(table), -1).astype(float) for table in tables]
    return np.concatenate([np.empty((min(length, keep or length), 0)), *tables], axis=1)


def _has_lagged_column(probe: Probe, name: str, length: int) -> bool:
    """Whether a covariate rises and falls exactly as the outcome did rows earlier."""
    model = probe.model
    inputs = columns(data_arrays(model, name), length, _ROWS_COMPARED)
    outcomes = columns(list(model.outcomes.values()), length, _ROWS_COMPARED)
    if name not in model.outcomes:
        # A factor's outcome is among its inputs. Designs repeat; outcomes do not.
        varied = [len(np.unique(column)) > len(column) / 2 for column in inputs.T]
        outcomes = inputs[:, np.array(varied, bool)]
    outcomes = outcomes[:, :20]

    def agreement(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moves = np.abs(a).sum(0)[:, None] + np.abs(b).sum(0) - np.abs(a).T @ np.abs(b)
        same = (np.abs(a).T @ np.abs(b) + a.T @ b) / 2
        return same, moves - same

    with np.errstate(invalid="ignore"):
        x, y = (np.nan_to_num(np.sign(np.diff(t, axis=0))) for t in (inputs, outcomes))
    _, unlagged = agreement(x, y)
    for lag in range(1, min(_MAX_LAG, len(x) // 2) + 1):
        same, different = agreement(x[lag:], y[:-lag])
        # Some steps differ in a panel, where the lag starts again in each group.
        close = same - 2 * different >= 24 + len(x) / 10
        # A short series has too few steps to rule out chance, so its values must match.
        exact = (different == 0) & (same >= 24)
        for i, j in np.argwhere((different == 0) & ~exact & (same >= 5)):
            copied = np.array_equal(inputs[lag:, i], outcomes[:-lag, j])
            exact[i, j] = copied and len(np.unique(outcomes[:, j])) > 4
        if ((close | exact) & (unlagged >= 2 * different + 3)).any():
            return True
    return False


def _outcome_moves_other_rows(probe: Probe, rows: Rows, name: str) -> bool:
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
        if rows.sites[name].axis != 0 or suspect.dtype == bool:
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
