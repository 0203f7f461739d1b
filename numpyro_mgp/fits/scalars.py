"""Read one fit or several as labelled scalar parameters."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.attributes import Attributes
from numpyro_mgp.fits.inference_data import group_of

VarNames = str | Sequence[str] | None


def by_method(fits: Any) -> dict[str, xr.Dataset]:
    """The posteriors of a dict of fits, a list of them or a single one."""
    if isinstance(fits, dict):
        return {name: group_of(fit) for name, fit in fits.items()}
    posteriors = [group_of(fit) for fit in (fits if isinstance(fits, list | tuple) else [fits])]
    named = {Attributes.of(posterior).method or "posterior": posterior for posterior in posteriors}
    if len(named) < len(posteriors):
        raise DataError("Two of the fits come from one method. Pass a dict that names them.")
    return named


def scalar_draws(
    fits: Any, var_names: VarNames, coords: Mapping[str, Any] | None
) -> dict[str, dict[str, np.ndarray]]:
    """Arrays of shape (chain, draw), by method and by ArviZ's label.

    A name may be a variable, or one label such as ``beta[age]``.
    """
    return scalar_entries(by_method(fits), var_names, coords)


def scalar_entries(
    posteriors: Mapping[str, xr.Dataset], var_names: VarNames, coords: Mapping[str, Any] | None
) -> dict[str, dict[str, np.ndarray]]:
    names = [var_names] if isinstance(var_names, str) else var_names
    result: dict[str, dict[str, np.ndarray]] = {}
    missing = set(names or ())
    for method, posterior in posteriors.items():
        chosen = {
            dim: np.atleast_1d(x) for dim, x in (coords or {}).items() if dim in posterior.dims
        }
        try:
            posterior = posterior.sel(chosen)
        except KeyError as error:
            raise DataError(f"`coords` has a label that fit '{method}' lacks: {error}") from error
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


def entries(variable: xr.DataArray) -> dict[str, np.ndarray]:
    variable = variable.transpose(..., "chain", "draw")
    labels = product(*(map(str, variable[dim].values) for dim in variable.dims[:-2]))
    values = variable.values.reshape(-1, *variable.shape[-2:]).astype(float)
    return {
        f"{variable.name}[{', '.join(label)}]" if label else str(variable.name): draws
        for label, draws in zip(labels, values, strict=True)
    }


def check_prob(prob: float) -> None:
    if not 0 < prob < 1:
        raise DataError(f"`prob` is {prob}. Pass a probability such as 0.95.")
