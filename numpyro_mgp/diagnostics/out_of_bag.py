"""Compare bagged fits by how well each bag predicts the units that it left out."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from numpyro_mgp.errors import DataError, warn
from numpyro_mgp.fits.attributes import Attributes
from numpyro_mgp.fits.inference_data import Fit, group_of

_MIN_ESS = 5


def oob_score(fits: Mapping[str, Fit] | Fit) -> pd.DataFrame:
    """Rank bagged fits of the same data by their out-of-bag log predictive density.

    Args:
        fits: a dict of fits that were bagged with ``log_likelihood=True``, or one.

    Returns:
        By fit, best first: ``elpd``, summed over the units, and its standard error ``se``;
        ``elpd_diff``, the shortfall from the best, and its ``dse``; and ``min_ess``, the least
        effective sample size behind any unit's score.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(scale, y):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 10))
        ...     numpyro.sample("y", dist.Normal(mu, scale), obs=y)
        >>> method = mgp.bag(mgp.MGP(mgp.engines.Parametric(model)), 40, log_likelihood=True)
        >>> key, y = jax.random.key(0), np.linspace(-2, 2, 50)
        >>> fits = {"wide": method.run(key, 5.0, y), "right": method.run(key, 1.2, y)}
        >>> list(mgp.oob_score(fits).index)
        ['right', 'wide']
    """
    named = fits if isinstance(fits, dict) else {"fit": fits}
    scores = {name: _scores(name, fit) for name, fit in named.items()}
    _check_comparable(named, scores)
    elpd = pd.DataFrame({name: x["elpd"].values for name, x in scores.items()})
    gaps = elpd.rsub(elpd[elpd.sum().idxmax()], axis=0)
    strata = next(iter(scores.values()))["stratum"].values

    def error(table: pd.DataFrame) -> pd.Series:
        groups = table.groupby(strata)
        return np.sqrt(groups.var().mul(groups.size(), axis=0).sum())

    columns = {"elpd": elpd.sum(), "se": error(elpd), "elpd_diff": gaps.sum(), "dse": error(gaps)}
    columns["min_ess"] = pd.Series({name: float(x["ess"].min()) for name, x in scores.items()})
    table = pd.DataFrame(columns).sort_values("elpd", ascending=False)
    for name, x in scores.items():
        if (share := float((x["ess"] < _MIN_ESS).mean())) > 0.05:
            warn(
                f"In fit '{name}', {share:.0%} of the units' scores have an effective sample size "
                f"under {_MIN_ESS}, so their sum is too low. Raise `num_bags`."
            )
    return table


def _scores(name: str, fit: Fit) -> xr.Dataset:
    if "out_of_bag" not in fit:
        remedy = "Bag a NumPyro model with `log_likelihood=True`; `az.loo` scores unbagged fits."
        reason = Attributes.of(fit).out_of_bag_reason or remedy
        raise DataError(f"Fit '{name}' has no out-of-bag scores. {reason}")
    scores = group_of(fit, "out_of_bag")
    if (bad := ~np.isfinite(scores["elpd"].values)).any():
        raise DataError(
            f"In fit '{name}', {bad.sum()} units are in every bag, or have no density under "
            "the bags without them. Raise `num_bags`, lower `size`, or pass coarser `strata`."
        )
    return scores


def _check_comparable(fits: Mapping[str, Fit], scores: Mapping[str, xr.Dataset]) -> None:
    def outcomes(fit: Fit) -> np.ndarray:
        arrays = group_of(fit, "observed_data").values() if "observed_data" in fit else ()
        return np.concatenate([[], *(x.values.ravel() for x in arrays)])

    first, *others = fits
    for name in others:
        if not scores[name]["unit_of_row"].equals(scores[first]["unit_of_row"]):
            raise DataError(
                f"Fits '{first}' and '{name}' resampled different units. Bag both on the "
                "same rows, with the same `groups`."
            )
        ours, theirs = outcomes(fits[first]), outcomes(fits[name])
        if len(ours) == len(theirs) and not np.allclose(ours, theirs, atol=0, equal_nan=True):
            raise DataError(
                f"Fits '{first}' and '{name}' observe different values, so their densities "
                "cannot be compared. Put any transformation of the outcome in its distribution."
            )
