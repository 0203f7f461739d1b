"""What a bagged fit says about the intervals of the method that it bagged."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from numpyro_mgp.fits.attributes import Attributes, VariableAttributes
from numpyro_mgp.fits.inference_data import Coords, Fit, group_of
from numpyro_mgp.fits.scalars import VarNames, check_prob, in_blocks, scalar_entries
from numpyro_mgp.fits.spread import Spread, bagged_posterior, bagging_of, chosen_names, scalar_table

_RESAMPLES = 1000
_TOLERATED = 1.4  # times the stated share of misses: 93% coverage at a level of 95%
# A sampling SD under half of a right model's. A wrong unit commonly costs a factor of two to eight,
# and a wrong shape of noise less: uniform noise leaves a Normal's scale 0.63 of its SD.
_FAR_BELOW = 1 / 4
# A prior or strata that account for half of a variance explain any shortfall, since the Gaussian
# approximation to what they leave is then too rough to divide by.
_EXPLAINED = 1 / 2
_LEVELS = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99]


def calibration(
    bagged: Fit, var_names: VarNames = None, *, coords: Coords | None = None, prob: float = 0.95
) -> pd.DataFrame:
    """Estimate how often the unbagged interval of each parameter covers.

    Args:
        bagged: one fit from `bag`, with at least 20 bags.
        var_names: variables, or single labels such as ``"beta[age]"``; by default, all but
            the local latents.
        coords: the labels to keep along each dimension, as in ArviZ.
        prob: the probability of the unbagged interval.

    Returns:
        By parameter: ``model_sd`` (√Σ⋆) and ``sampling_sd`` (√Σ₀); ``coverage``, with a 95%
        Monte Carlo interval from ``coverage_low`` to ``coverage_high``; ``mismatch``,
        (Σ₀ − Σ⋆)/(Σ₀ + Σ⋆); ``bootstrap_size``, at which the bagged variance would be Σ₀; and
        the ``verdict``, which is one of these:

        - "safe": the unbagged interval covers.
        - "too narrow": it does not.
        - "check the unit": the sampling SD is under half of what the model implies, and neither
          the prior nor strata explain that. Either the wrong thing was resampled, and no interval
          here can be trusted, or the model overstates the noise, and its interval is too wide.
        - "unclear": it takes more bags to say; or the units are two-way clusters or pairs, for
          which Σ₀ can be up to three times too large.
        - "constant": the variable never varies.

    Example:
        This engine claims a ninth of the data's variance.

        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> method = mgp.bag(mgp.MGP(mgp.engines.GaussianMean(kappa=1 / 9)))
        >>> fit = method.run(jax.random.key(0), np.linspace(-3, 3, 100))
        >>> mgp.calibration(fit).loc["mean", "verdict"]
        'too narrow'
    """
    check_prob(prob)
    posterior = bagged_posterior(bagged)
    bags, names = bagging_of(posterior), chosen_names(posterior, var_names)
    sources = {"fit": posterior, "expected": _expected_ratios(posterior)}
    found, expected = scalar_entries(sources, names, coords).values()
    resampled = Attributes.of(posterior).resampled
    overcount = resampled.overcount if resampled else 1
    weights = np.random.default_rng(0).dirichlet(np.ones(bags.num_bags), _RESAMPLES)

    def covered(ratio: np.ndarray) -> np.ndarray:
        return 2 * stats.norm.cdf(stats.norm.ppf((1 + prob) / 2) / np.sqrt(ratio)) - 1

    with np.errstate(all="ignore"):  # a constant has neither variance
        parts = [_variances(posterior, block, weights) for block in in_blocks(found)]
        model, sampling, least, most, extent = np.concatenate(parts, 1)
        # Both parts shrink in proportion to the size of the resamples.
        model, sampling = (x * bags.size / bags.num_units for x in (model, sampling))
        low, high, ratio = covered(most), covered(least), sampling / model
        right = np.ravel(list(expected.values()))
        floor = np.where(right > _EXPLAINED, _FAR_BELOW * right, 0)
        verdicts = {
            "constant": ~(extent > 0),
            "check the unit": most < floor,
            "safe": (1 - low <= _TOLERATED * (1 - prob)) & (ratio >= floor),
            "too narrow": covered(least / overcount) < prob,
        }
        columns = {
            "model_sd": np.sqrt(model),
            "sampling_sd": np.sqrt(sampling),
            "coverage": covered(ratio),
            "coverage_low": low,
            "coverage_high": high,
            "mismatch": (sampling - model) / (sampling + model),
            "bootstrap_size": np.round(bags.num_units * (1 + 1 / ratio)),
            "verdict": np.select(list(verdicts.values()), list(verdicts), "unclear"),
        }
    return pd.DataFrame(columns, pd.Index(list(found), name="parameter"))


def _variances(posterior: xr.Dataset, block: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """By column: Σ⋆, Σ₀, the ends of a Monte Carlo interval for Σ₀/Σ⋆, and the draws' range."""
    values = np.stack(block, -1, dtype=float).reshape(-1, len(block))
    spread = Spread.of(posterior, values)
    model, sampling = spread.variances(weights)
    ends = np.quantile(
        np.sort((sampling / model).T), [0.025, 0.975], 1, method="closest_observation"
    )
    return np.array([*spread.variances(), *ends, np.ptp(values, 0)])


def _expected_ratios(posterior: xr.Dataset) -> xr.Dataset:
    """The Σ₀/Σ⋆ of a right model, labelled as one draw of the posterior."""
    of_fit = Attributes.of(posterior).expected_ratio

    def ratios(variable: xr.DataArray) -> xr.DataArray:
        own = VariableAttributes.of(variable).expected_ratio
        if own is None or np.size(own) != variable.size:  # as after `sel`
            own = of_fit if own is None else np.min(own)
        return variable.copy(data=np.resize(own, variable.shape))

    return posterior.isel(chain=[0], draw=[0]).map(ratios)


class JointCalibration(NamedTuple):
    """What `joint_calibration` returns.

    Attributes:
        eigenvalues: those of Σ⋆⁻¹Σ₀, largest first. If they are equal, one rescaling suits all.
        coverage: that of the unbagged credible ellipsoid, by its level.
    """

    eigenvalues: np.ndarray
    coverage: pd.Series

    @classmethod
    def from_eigenvalues(cls, eigenvalues: np.ndarray) -> "JointCalibration":
        """The coverage that these eigenvalues give a Gaussian posterior."""
        size = len(eigenvalues)
        points = stats.qmc.Sobol(size, seed=0).random_base2(14)
        distances = stats.norm.ppf(points.clip(1e-12)) ** 2 @ eigenvalues
        shares = [np.mean(distances <= limit) for limit in stats.chi2.ppf(_LEVELS, size)]
        return cls(eigenvalues, pd.Series(shares, pd.Index(_LEVELS, name="level"), name="coverage"))


def joint_calibration(
    fit: Fit, var_names: VarNames = None, *, coords: Coords | None = None
) -> JointCalibration:
    """Estimate how often the unbagged credible ellipsoids cover.

    Args:
        fit: one from `bag`, with ten bags for each parameter. Or one by `GPC`, which has the
            diagnostic for the parameters that it calibrated.
        var_names: the ellipsoid's variables or labels; by default, all but the deterministic
            and local sites.
        coords: the labels to keep along each dimension, as in ArviZ.

    Returns:
        The ``eigenvalues`` of Σ⋆⁻¹Σ₀, largest first, which are 1 for a right model; and the
        ``coverage``, a Series by level.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> method = mgp.bag(mgp.MGP(mgp.engines.GaussianMean(kappa=1 / 9)))
        >>> fit = method.run(jax.random.key(0), np.linspace(-3, 3, 100))
        >>> print(mgp.joint_calibration(fit).coverage[0.95] < 0.7)
        True
    """
    if Attributes.of(fit).search:
        return JointCalibration.from_eigenvalues(group_of(fit, "search")["eigenvalue"].values)
    posterior = bagged_posterior(fit)
    values = scalar_table(posterior, var_names, coords, skipped="deterministic")[1]
    return JointCalibration.from_eigenvalues(Spread.of(posterior, values).directions().eigenvalues)
