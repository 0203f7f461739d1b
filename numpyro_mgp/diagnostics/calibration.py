"""What a bagged fit says about the intervals of the method that it bagged."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from numpyro_mgp.fits.attributes import Attributes
from numpyro_mgp.fits.inference_data import group_of
from numpyro_mgp.fits.scalars import VarNames, check_prob
from numpyro_mgp.fits.spread import Spread, bagged_posterior, bagging_of, scalar_table

_RESAMPLES = 1000
_TOLERATED = 1.4  # times the stated share of misses: 93% coverage at a level of 95%
_LEVELS = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99]


def calibration(
    bagged: Any,
    var_names: VarNames = None,
    *,
    coords: Mapping[str, Any] | None = None,
    prob: float = 0.95,
) -> pd.DataFrame:
    """Estimate how often the unbagged ``prob`` interval of each parameter covers.

    Returns:
        By parameter: ``model_sd`` (√Σ⋆) and ``sampling_sd`` (√Σ₀); ``coverage``, with a 95%
        Monte Carlo interval; ``mismatch``, (Σ₀ − Σ⋆)/(Σ₀ + Σ⋆); ``bootstrap_size``, at which
        the bagged variance would be Σ₀; and the ``verdict``: safe, too narrow or unclear.
    """
    check_prob(prob)
    posterior = bagged_posterior(bagged)
    labels, values = scalar_table(posterior, var_names, coords)
    spread, bags = Spread.of(posterior, values), bagging_of(posterior)
    # Both parts shrink in proportion to the size of the resamples.
    model, sampling = (x * bags.size / bags.num_units for x in spread.variances())
    weights = np.random.default_rng(0).dirichlet(np.ones(bags.num_bags), _RESAMPLES)

    def covered(model: np.ndarray, sampling: np.ndarray) -> np.ndarray:
        return 2 * stats.norm.cdf(stats.norm.ppf((1 + prob) / 2) * np.sqrt(model / sampling)) - 1

    with np.errstate(all="ignore"):  # a constant has neither variance
        low, high = np.quantile(covered(*spread.variances(weights)), [0.025, 0.975], axis=0)
        verdicts = [~(np.ptp(values, 0) > 0), 1 - low <= _TOLERATED * (1 - prob), high < prob]
        columns = {
            "model_sd": np.sqrt(model),
            "sampling_sd": np.sqrt(sampling),
            "coverage": covered(model, sampling),
            "coverage_low": low,
            "coverage_high": high,
            "mismatch": (sampling - model) / (sampling + model),
            "bootstrap_size": np.round(bags.num_units * (1 + model / sampling)),
            "verdict": np.select(verdicts, ["constant", "safe", "too narrow"], "unclear"),
        }
    return pd.DataFrame(columns, pd.Index(labels, name="parameter"))


class JointCalibration(NamedTuple):
    """``eigenvalues`` are those of Σ⋆⁻¹Σ₀. One rescaling suits all levels if they are equal."""

    eigenvalues: np.ndarray
    coverage: pd.Series  # of the credible ellipsoid, by its level

    @classmethod
    def from_eigenvalues(cls, eigenvalues: np.ndarray) -> "JointCalibration":
        size = len(eigenvalues)
        points = stats.qmc.Sobol(size, seed=0).random_base2(14)
        distances = stats.norm.ppf(points.clip(1e-12)) ** 2 @ eigenvalues
        shares = [np.mean(distances <= limit) for limit in stats.chi2.ppf(_LEVELS, size)]
        return cls(eigenvalues, pd.Series(shares, pd.Index(_LEVELS, name="level"), name="coverage"))


def joint_calibration(
    fit: Any, var_names: VarNames = None, *, coords: Mapping[str, Any] | None = None
) -> JointCalibration:
    """How the unbagged credible ellipsoids cover, from a bagged fit or one by `GPC`.

    By default they are joint over all but the deterministic and local sites. A fit by
    `GPC` has the diagnostic for the parameters that it calibrated.
    """
    if Attributes.of(fit).search:
        return JointCalibration.from_eigenvalues(group_of(fit, "search")["eigenvalue"].values)
    posterior = bagged_posterior(fit)
    values = scalar_table(posterior, var_names, coords, skipped="deterministic")[1]
    return JointCalibration.from_eigenvalues(Spread.of(posterior, values).directions().eigenvalues)
