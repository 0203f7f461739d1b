"""Each variable's model variance, its sampling variance, and how well the data know that.

The jackknife gives both for the part of a variable that is linear in the parameters, with no Monte
Carlo error. The bags give the rest, and correct the jackknife where they clearly contradict it.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit
from scipy.stats import trim_mean

from numpyro_mgp.fits.basis import Basis, Entries
from numpyro_mgp.fits.spread import Spread, bagging_of

_RESAMPLES = 200
_CLEARLY = 2.5  # standard errors
# Of the pooled variance. However noisy the bags are, they overrule a gap of 15%.
_MAX_ERROR = 0.06
_STARVED = 9  # times the median variance within a bag
# At either limit, the bias that a prior leaves costs a 95% interval about two points.
_MAX_PRIOR_SHARE, _MAX_PRIOR_SHIFT = 0.2, 0.5
_MAX_LONE_SHARE = 0.2
_WILD = 2  # times the pooled variance


class Uncertainty(NamedTuple):
    """By entry, on its working scale."""

    centre: np.ndarray
    model: np.ndarray  # Σ⋆
    sampling: np.ndarray  # Σ₀
    df: np.ndarray  # of Σ₀
    prior: np.ndarray  # the variance of the bias that the prior leaves, if it is right
    expected: np.ndarray  # the Σ₀/Σ⋆ of a right model, with the right unit
    error: np.ndarray  # the Monte Carlo error of Σ₀/Σ⋆
    within: np.ndarray  # the variance within the bags themselves
    between: np.ndarray
    is_stuck: np.ndarray  # the chains barely move, so that the two cannot be told apart
    is_informed: np.ndarray  # by the prior, whose bias neither variance shows
    is_lone: np.ndarray  # it rests on one unit, so that its Σ₀ is unknown

    @property
    def total(self) -> tuple[np.ndarray, np.ndarray]:
        """The variance of the estimate about the truth, and its degrees of freedom."""
        return with_prior(self.sampling, self.df, self.prior)

    @property
    def inflation(self) -> np.ndarray:
        """Takes the variance between bags to one whose Gaussian 95% interval covers."""
        factor = self.sampling * (stdtrit(self.df, 0.975) / ndtri(0.975)) ** 2
        return np.divide(factor, self.between, np.ones_like(factor), where=self.between > 0)


def with_prior(
    sampling: np.ndarray, df: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    total = sampling + prior
    return total, df / np.maximum(sampling / (total + 1e-300), 1e-3) ** 2


def is_informed(prior: np.ndarray, pull: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return (prior > _MAX_PRIOR_SHARE * variance) | (pull**2 > _MAX_PRIOR_SHIFT**2 * variance)


def is_lone(lone: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return lone > _MAX_LONE_SHARE * variance


def uncertainty(basis: Basis, entries: Entries) -> Uncertainty:
    bags, attrs = bagging_of(basis.posterior), basis.attrs
    spread = Spread.of(basis.posterior, entries.working.T)
    # The first row of every array is the estimate, and the others resample the bags.
    weights = np.random.default_rng(0).dirichlet(np.ones(bags.num_bags), _RESAMPLES + 1)
    weights[0] = 1 / bags.num_bags
    # Both parts shrink in proportion to the size of the resamples.
    fraction, sizes = bags.size / bags.num_units, attrs.sizes
    with np.errstate(all="ignore"):  # a constant has neither variance
        if basis.jackknife is None:
            within, between = (fraction * x for x in spread.variances(weights))
            sampling, zero = sizes.inflation * between, np.zeros(len(entries.u))
            # Only the fit's strongest prior is on record, and the bags show whom it holds.
            share, shift = np.array(attrs.prior_strength)
            is_short = between[0] < (1 - _MAX_PRIOR_SHARE / 2) * within[0]
            is_held = is_informed(share, shift, np.ones(())) & is_short
            return Uncertainty(
                entries.working.mean(1),
                within[0],
                sampling[0],
                zero + sizes.df,
                zero,
                zero + attrs.expected_ratio,
                np.std(sampling / within, 0),
                within[0],
                between[0],
                spread.is_stuck,
                is_held,
                zero > 0,
            )
        return _by_jackknife(basis, entries, spread, weights, fraction)


def _by_jackknife(
    basis: Basis, entries: Entries, spread: Spread, weights: np.ndarray, fraction: float
) -> Uncertainty:
    assert basis.jackknife is not None and basis.predicted is not None
    u, sizes = entries.u, basis.attrs.sizes
    exact, whole = basis.jackknife.contrasts(u), np.sum(u**2, 1)
    linear, predicted = basis.x @ u.T, basis.predicted @ u.T
    linear_spread = Spread.of(basis.posterior, linear)
    # A bag that has lost a direction's data draws it from far away, and is no test of a variance.
    inner = linear_spread.draws.var(1)
    is_usual = inner <= _STARVED * np.median(inner, 0)
    within, between = (fraction * x for x in spread.variances(weights, is_usual))
    linear_within, linear_between = (
        fraction * x for x in linear_spread.variances(weights, is_usual)
    )
    mean, square = (
        weights @ (is_usual * x) / (weights @ is_usual) for x in (predicted, predicted**2)
    )
    foreseen = fraction * (square - mean**2) * len(predicted) / (len(predicted) - 1)

    gap, pooled = linear_between - foreseen, linear_within[0] + linear_between[0]
    gap *= _belief(gap[0], np.minimum(gap.std(0), _MAX_ERROR * pooled))
    tiny = 1e-6 * pooled + 1e-300
    sampling = (foreseen + gap) * (exact.sampling + tiny) / (foreseen + tiny)
    # An approximation that throws the bags much further than they went says nothing about them.
    is_sound = foreseen[0] < _WILD * pooled
    sampling = np.where(is_sound, sampling, sizes.inflation * linear_between)
    belief = _belief(exact.model - whole, basis.jackknife.model_error * whole)
    model = _extended(whole + belief * (exact.model - whole), linear_within, within)
    # What the parameters do not explain, such as a functional's own covariates.
    beyond = sizes.inflation * np.maximum(between - linear_between, 0)
    sampling = _extended(sampling, linear_between, between, sizes.inflation)
    share = np.nan_to_num(beyond[0] / sampling[0])
    df = 1 / ((1 - share) ** 2 / exact.df + share**2 / sizes.df)

    ratio = sampling / model
    error = np.hypot(ratio.std(0), ratio[0] * belief * basis.jackknife.model_error)
    variance = np.maximum(model[0], sampling[0] + exact.prior)
    return Uncertainty(
        # Bagging steadies an estimate that a few units could swing, so its shift is kept.
        entries.working.mean(1) - linear.mean(0) + is_sound * trim_mean(predicted, 0.05),
        model[0],
        sampling[0],
        np.minimum(df, basis.jackknife.freedom),
        exact.prior,
        np.nan_to_num(exact.expected / np.maximum(model[0], whole)),
        error,
        within[0],
        between[0],
        spread.is_stuck,
        is_informed(exact.prior, exact.pull, variance),
        is_lone(exact.lone, np.maximum(model[0], whole)),
    )


def _belief(gap: np.ndarray, error: np.ndarray) -> np.ndarray:
    """The share of a noisy gap to believe: none within its noise, and soon all of it."""
    return np.nan_to_num(1 - (_CLEARLY * error / gap) ** 2).clip(0)


def _extended(
    exact: np.ndarray, linear: np.ndarray, whole: np.ndarray, inflation: float = 1
) -> np.ndarray:
    """A variance of the linear part, changed as the bags' variance is by the rest."""
    return np.where(whole < linear, exact * whole / linear, exact + inflation * (whole - linear))
