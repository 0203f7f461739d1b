"""What a bagged fit says about the intervals of the method that it bagged."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from numpyro_mgp.fits.attributes import Attributes, VariableAttributes
from numpyro_mgp.fits.basis import Basis
from numpyro_mgp.fits.inference_data import Coords, Fit, group_of
from numpyro_mgp.fits.ranks import slopes
from numpyro_mgp.fits.scalars import VarNames, check_prob, in_blocks, scalar_entries
from numpyro_mgp.fits.spread import (
    Spread,
    bagged_posterior,
    bagging_of,
    check_mixed,
    chosen_names,
    scalar_table,
)
from numpyro_mgp.fits.uncertainty import uncertainty

# Times the stated share of misses. At a level of 95%, the estimate must cover 93% to be safe,
# and the lower end of its interval 90%.
_TOLERATED, _TOLERATED_AT_WORST = 1.4, 2.0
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
        interval from ``coverage_low`` to ``coverage_high``; ``df``, the degrees of freedom of
        Σ₀, which set most of that interval; ``mismatch``,
        (Σ₀ − Σ⋆)/(Σ₀ + Σ⋆); ``bootstrap_size``, at which the bagged variance would be Σ₀; and
        the ``verdict``, which is one of these:

        - "safe": the unbagged interval covers.
        - "too narrow": it does not.
        - "check the unit": the sampling SD is under half of what the model implies, and neither
          the prior nor strata explain that. Either the wrong thing was resampled, and no interval
          here can be trusted, or the model overstates the noise, and its interval is too wide.
        - "unclear": the data are too few to say.
        - "one unit": the variable rests on a single unit, so Σ₀ is unknown.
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
    basis = Basis.of(bagged)
    posterior, resampled = basis.posterior, basis.attrs.resampled
    names = chosen_names(posterior, var_names)
    if var_names is None:  # whose unbagged interval is not the spread within bags
        names = [name for name in names if not VariableAttributes.of(posterior[name]).corrected]
    (found,) = scalar_entries({"fit": posterior}, names, coords).values()
    overcount = resampled.overcount if resampled and basis.jackknife is None else 1

    def covered(ratio: np.ndarray) -> np.ndarray:
        return 2 * stats.norm.cdf(stats.norm.ppf((1 + prob) / 2) / np.sqrt(ratio)) - 1

    with np.errstate(all="ignore"):  # a constant has neither variance
        parts = [_variances(basis, block) for block in in_blocks(found)]
        model, sampling, df, error, expected, is_lone, extent = np.concatenate(parts, 1)
        ratio, floor = sampling / model, np.where(expected > _EXPLAINED, _FAR_BELOW * expected, 0)
        below, above = (
            np.hypot(1.96 * error, ratio * (df / stats.chi2.ppf(q, df) - 1)) for q in (0.975, 0.025)
        )
        least, most = np.maximum(ratio - below, 0), ratio + above
        misses, most_misses = ((1 - covered(x)) / (1 - prob) for x in (ratio, most))
        verdicts = {
            "one unit": is_lone > 0,
            "constant": extent == 0,
            "check the unit": most < floor,
            "safe": (misses <= _TOLERATED)
            & (most_misses <= _TOLERATED_AT_WORST)
            & (ratio >= floor),
            "too narrow": (misses > _TOLERATED) & (least > overcount),
        }
        columns = {
            "model_sd": np.sqrt(model),
            "sampling_sd": np.sqrt(sampling),
            "df": df,
            "coverage": covered(ratio),
            "coverage_low": covered(most),
            "coverage_high": covered(least),
            "mismatch": (sampling - model) / (sampling + model),
            "bootstrap_size": np.round(bagging_of(posterior).num_units * (1 + 1 / ratio)),
            "verdict": np.select(list(verdicts.values()), list(verdicts), "unclear"),
        }
    return pd.DataFrame(columns, pd.Index(list(found), name="parameter"))


def _variances(basis: Basis, block: list[np.ndarray]) -> np.ndarray:
    """By column, what `calibration` unpacks, with the variances in the entry's own units."""
    values = np.array(block, float).reshape(len(block), -1)
    is_missing = ~np.isfinite(values).all(1)
    values[is_missing] = 0
    entries = basis.entries(values)
    known = uncertainty(basis, entries)
    check_mixed(known.is_stuck)
    scale = np.where(entries.is_discrete, 1, slopes(np.sort(values), np.sort(entries.working)) ** 2)
    scale[is_missing] = np.nan
    is_lone = known.is_lone | (is_missing & bool(basis.attrs.withheld))
    variances = scale * known.model, np.where(is_lone, np.nan, scale * known.sampling)
    return np.array(
        [*variances, known.df, known.error, known.expected, is_lone, scale * np.ptp(values, 1)]
    )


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
    spread = Spread.of(posterior, values[:, np.isfinite(values).all(0)])
    check_mixed(spread.is_stuck)
    return JointCalibration.from_eigenvalues(spread.directions().eigenvalues)
