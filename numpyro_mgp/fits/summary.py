"""One table for several posteriors."""

from collections.abc import Mapping
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr

from numpyro_mgp.fits.scalars import VarNames, check_prob, scalar_draws


def summary(
    fits: Any,
    var_names: VarNames = None,
    *,
    coords: Mapping[str, Any] | None = None,
    prob: float = 0.95,
    reference: str = "Bayes",
) -> pd.DataFrame:
    """Put methods side by side, in a table indexed by (method, parameter).

    Args:
        fits: a dict of fits as `compare` returns, a list of fits, or one.
        var_names, coords: which variables and labels to show, as in ArviZ.
        prob: the probability of the equal-tailed interval from ``lower`` to ``upper``.
        reference: the method that ``width_ratio`` divides by; NaN if it is absent.
    """
    check_prob(prob)
    tails = (1 - prob) / 2, (1 + prob) / 2
    tables = {
        method: _table(draws, tails)
        for method, draws in scalar_draws(fits, var_names, coords).items()
    }
    baseline = tables[reference]["width"] if reference in tables else np.nan
    for table in tables.values():
        table.insert(5, "width_ratio", table["width"] / baseline)
    return pd.concat(tables, names=["method", "parameter"])


def _table(draws: dict[str, np.ndarray], tails: tuple[float, float]) -> pd.DataFrame:
    values = np.stack(list(draws.values()), axis=-1)
    data = xr.Dataset({"x": (("chain", "draw", "parameter"), values)})
    lower, upper = np.quantile(values, tails, axis=(0, 1))
    with np.errstate(all="ignore"):  # a constant deterministic site has no ESS
        errors = {
            "mcse_mean": az.mcse(data, method="mean"),
            "mcse_sd": az.mcse(data, method="sd"),
            "mcse_lower": az.mcse(data, method="quantile", prob=tails[0]),
            "mcse_upper": az.mcse(data, method="quantile", prob=tails[1]),
            "ess_bulk": az.ess(data),
        }
    columns = {
        "mean": values.mean((0, 1)),
        "sd": values.std((0, 1), ddof=1),
        "lower": lower,
        "upper": upper,
        "width": upper - lower,
    }
    columns |= {name: result["x"].values for name, result in errors.items()}
    return pd.DataFrame(columns, index=list(draws))
