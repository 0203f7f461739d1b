"""Read one fit or several as labelled scalar parameters."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.attributes import Attributes
from numpyro_mgp.fits.inference_data import Coords, Fit, group_of
from numpyro_mgp.fits.labels import as_text
from numpyro_mgp.jobs.draws import saved_name

# Variables, or single labels such as "beta[age]".
VarNames: TypeAlias = str | Sequence[str] | None
# A dict of fits by name, a list of fits by different methods, or one fit.
SomeFits: TypeAlias = Mapping[str, Fit] | Sequence[Fit] | Fit

_BLOCK = 2**18  # values that are worked on at once, and so stay in the cache


def by_method(fits: SomeFits) -> dict[str, xr.Dataset]:
    """The posteriors of a dict of fits, a list of them or a single one."""
    if isinstance(fits, dict):
        return {name: group_of(fit) for name, fit in fits.items()}
    posteriors = [group_of(fit) for fit in (fits if isinstance(fits, list | tuple) else [fits])]
    named = {Attributes.of(posterior).method or "posterior": posterior for posterior in posteriors}
    if len(named) < len(posteriors):
        raise DataError("Two of the fits come from one method. Pass a dict that names them.")
    return named


def fallbacks(fits: SomeFits) -> dict[str, str]:
    """For each fit that `compare` copied from another, the words that say so."""
    notes = {name: Attributes.of(posterior).fallback for name, posterior in by_method(fits).items()}
    return {name: note for name, note in notes.items() if note}


def scalar_draws(
    fits: SomeFits, var_names: VarNames, coords: Coords | None
) -> dict[str, dict[str, np.ndarray]]:
    """Double-precision arrays of shape (chain, draw), by method and by ArviZ's label."""
    return {
        method: {label: draws.astype(float) for label, draws in found.items()}
        for method, found in scalar_entries(by_method(fits), var_names, coords).items()
    }


def scalar_entries(
    posteriors: Mapping[str, xr.Dataset], var_names: VarNames, coords: Coords | None
) -> dict[str, dict[str, np.ndarray]]:
    """The same as views, in the fits' own precision."""
    names = None if var_names is None else listed(var_names)
    result: dict[str, dict[str, np.ndarray]] = {}
    missing = set(names or ())
    for method, posterior in posteriors.items():
        posterior = selected(posterior, coords, method)
        found: dict[str, np.ndarray] = {}
        for name in names or map(str, posterior.data_vars):
            variable = name if name in posterior.data_vars else name.partition("[")[0]
            if variable in posterior.data_vars:
                scalars = entries(posterior[variable])
                matches = {k: x for k, x in scalars.items() if name in (variable, k)}
                found |= matches
                missing -= {name} if matches else set()
        if found:
            result[method] = found
    if missing or not result:
        known = sorted({str(name) for p in posteriors.values() for name in p.data_vars})
        raise DataError(f"No fit has {sorted(missing)}. Choose `var_names` from {known}.")
    return result


def selected(posterior: xr.Dataset, coords: Coords | None, method: str) -> xr.Dataset:
    """The part with these labels. It keeps every dimension."""
    try:
        chosen = {dim: x for dim, x in (coords or {}).items() if dim in posterior.dims}
        places = {dim: _selection(posterior.get_index(dim), x) for dim, x in chosen.items()}
        return posterior.assign_coords({dim: posterior[dim] for dim in chosen}).isel(places)
    except KeyError as error:
        raise DataError(f"`coords` has a label that fit '{method}' lacks: {error}") from error


def listed(var_names: str | Sequence[str]) -> list[str]:
    """A site may be asked for by its name in the model, where the fit has another."""
    parts = (x.partition("[") for x in ([var_names] if isinstance(var_names, str) else var_names))
    return [saved_name(variable) + bracket + label for variable, bracket, label in parts]


def in_brief(labels: Sequence[str], most: int = 6) -> str:
    more = f" and {len(labels) - most} more" * (len(labels) > most)
    return ", ".join(labels[:most]) + more


def entries(variable: xr.DataArray) -> dict[str, np.ndarray]:
    variable = variable.transpose(..., "chain", "draw")
    labels = product(*(_distinct(variable[dim].values) for dim in variable.dims[:-2]))
    values = variable.values.reshape(-1, *variable.shape[-2:])
    values = values if values.dtype in (np.float32, np.float64) else values.astype(float)
    return {
        f"{variable.name}[{', '.join(label)}]" if label else str(variable.name): draws
        for label, draws in zip(labels, values, strict=True)
    }


def in_blocks(found: Mapping[str, np.ndarray]) -> Iterator[list[np.ndarray]]:
    """A few scalars' draws at a time, so that work on a large site takes little memory."""
    draws = list(found.values())
    step = max(_BLOCK // draws[0].size, 1)
    return (draws[start : start + step] for start in range(0, len(draws), step))


def _distinct(labels: np.ndarray) -> list[str]:
    """A label that repeats gets its position too, so that no entry hides another."""
    texts = list(map(as_text, labels))
    repeats = pd.Index(texts).duplicated(keep=False)
    return [f"{text} #{place}" if repeats[place] else text for place, text in enumerate(texts)]


def _selection(index: pd.Index, wanted: Any) -> np.ndarray:
    """The positions of some labels, given as the fit holds them or as they were passed to it."""
    is_one = not pd.api.types.is_list_like(wanted) or (
        isinstance(wanted, tuple) and as_text(wanted) in index
    )
    labels = (
        [wanted] if is_one else list(np.asarray(wanted) if hasattr(wanted, "dtype") else wanted)
    )
    if index.inferred_type == "string":
        labels = list(map(as_text, labels))
    every = np.arange(len(index))
    return np.hstack([every[:0], *(every[index.get_loc(label)] for label in labels)])


def check_prob(prob: float) -> None:
    if not 0 < prob < 1:
        raise DataError(f"`prob` is {prob}. Pass a probability such as 0.95.")
