"""One table for several posteriors."""

from itertools import compress

import numpy as np
import pandas as pd
import xarray as xr

from numpyro_mgp.compute.runtime import off_turn, parallel_map
from numpyro_mgp.fits import monte_carlo
from numpyro_mgp.fits.attributes import Attributes, VariableAttributes
from numpyro_mgp.fits.inference_data import Coords
from numpyro_mgp.fits.scalars import (
    SomeFits,
    VarNames,
    by_method,
    check_prob,
    entries,
    in_blocks,
    scalar_entries,
)

_ESTIMATES = ["mean", "sd", "lower", "upper", "width"]
_ERRORS = ["mcse_mean", "mcse_sd", "mcse_lower", "mcse_upper", "ess_bulk"]


def summary(
    fits: SomeFits,
    var_names: VarNames = None,
    *,
    coords: Coords | None = None,
    prob: float = 0.95,
    reference: str = "Bayes",
) -> pd.DataFrame:
    """Put methods side by side in one table.

    Args:
        fits: a dict of fits as `compare` returns, a list of fits, or one.
        var_names: variables, or single labels such as ``"beta[age]"``; by default, all.
        coords: the labels to keep along each dimension, as in ArviZ.
        prob: the probability of the equal-tailed interval.
        reference: the method that ``width_ratio`` divides by; NaN if it is absent.

    Returns:
        By (method, parameter): ``mean`` and ``sd``; the interval's ``lower`` and ``upper`` ends,
        ``width`` and ``width_ratio``; the Monte Carlo errors ``mcse_mean``, ``mcse_sd``,
        ``mcse_lower`` and ``mcse_upper``; and ``ess_bulk``, the effective sample size. A last
        column, ``note``, marks any fit that `compare` copied from another, any entry that `bag`
        withheld, and any that `tighten` left as bagged.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> key, y = jax.random.key(0), np.linspace(-2, 4, 100)
        >>> method = mgp.MGP(mgp.engines.GaussianMean())
        >>> fits = [method.run(key, y), mgp.bag(method).run(key, y)]
        >>> table = mgp.summary(fits, reference="MGP")
        >>> list(table.index)
        [('MGP', 'mean'), ('bMGP', 'mean')]
        >>> print(table.loc[("bMGP", "mean"), "width_ratio"] > 1)
        True
    """
    check_prob(prob)
    tails = (1 - prob) / 2, (1 + prob) / 2
    tables = {}
    for method, found in scalar_entries(by_method(fits), var_names, coords).items():
        rows = np.concatenate(parallel_map(lambda block: _rows(block, tails), in_blocks(found)))
        tables[method] = pd.DataFrame(rows, list(found), _ESTIMATES + _ERRORS)
    baseline = tables[reference]["width"] if reference in tables else np.nan
    for method, posterior in by_method(fits).items():
        if (table := tables.get(method)) is not None:
            table.insert(len(_ESTIMATES), "width_ratio", table["width"] / baseline)
            table["note"] = _notes(posterior, table["mean"])
    joined = pd.concat(tables, names=["method", "parameter"])
    return joined if joined["note"].any() else joined.drop(columns="note")


def _notes(posterior: xr.Dataset, means: pd.Series) -> list[str]:
    attrs, kept = Attributes.of(posterior), set[str]()
    for variable in posterior.data_vars.values() if attrs.kept else ():
        kept |= set(
            compress(entries(variable), np.atleast_1d(VariableAttributes.of(variable).kept))
        )
    own = (
        "withheld: rests on one unit"
        if attrs.withheld and np.isnan(mean)
        else "as bagged" * (label in kept)
        for label, mean in means.items()
    )
    return ["; ".join(filter(None, [attrs.fallback, note])) for note in own]


def _rows(block: list[np.ndarray], tails: tuple[float, float]) -> np.ndarray:
    # A constant deterministic site has no Monte Carlo error.
    with off_turn(len(block) * block[0].size), np.errstate(all="ignore"):
        draws = np.array(block)
        ordered = np.sort(draws.reshape(len(draws), -1))
        size, has_nan = ordered.shape[1], np.isnan(ordered[:, -1])
        mean = ordered.mean(1, float)
        centred = draws - mean[:, None, None]
        sd = np.sqrt(np.einsum("pcd,pcd->p", centred, centred) / (size - 1))
        lower, upper = (_quantile(ordered, tail) for tail in tails)
        errors = [np.full(len(draws), np.nan)] * len(_ERRORS)
        if draws.shape[2] >= monte_carlo.MIN_DRAWS:
            standardised = (centred / np.where(sd > 0, sd, 1)[:, None, None]).astype(np.float32)
            errors = [
                sd / np.sqrt(monte_carlo.ess(standardised)),
                sd * monte_carlo.mcse_sd(standardised),
                *(monte_carlo.mcse_quantile(draws, ordered, tail) for tail in tails),
                monte_carlo.ess_bulk(draws),
            ]
        rows = np.column_stack([mean, sd, lower, upper, upper - lower, *errors])
    return np.where(has_nan[:, None], np.nan, rows)


def _quantile(ordered: np.ndarray, prob: float) -> np.ndarray:
    place, share = divmod(prob * (ordered.shape[1] - 1), 1)
    return np.quantile(ordered[:, int(place) : int(place) + 2].astype(float), share, axis=1)
