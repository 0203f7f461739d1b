"""Quadratures and closed forms against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from numpyro_mgp.model import families
from numpyro_mgp.model.compound_counts import BetaBinomial, NegativeBinomial

SHAPES = np.array([0.3, 1.0, 4.0, 50.0])
RATES = np.array([0.01, 3.0, 40.0, 5000.0])
CASES = {
    "Normal": (lambda: dist.Normal(RATES, SHAPES), stats.norm(RATES, SHAPES)),
    "LogNormal": (lambda: dist.LogNormal(0, SHAPES / 40), stats.lognorm(SHAPES / 40)),
    "Laplace": (lambda: dist.Laplace(1, SHAPES), stats.laplace(1, SHAPES)),
    "Logistic": (lambda: dist.Logistic(1, SHAPES), stats.logistic(1, SHAPES)),
    "Gumbel": (lambda: dist.Gumbel(1, SHAPES), stats.gumbel_r(1, SHAPES)),
    "StudentT": (lambda: dist.StudentT(4 + SHAPES), stats.t(4 + SHAPES)),
    "HalfNormal": (lambda: dist.HalfNormal(SHAPES), stats.halfnorm(0, SHAPES)),
    "Exponential": (lambda: dist.Exponential(RATES), stats.expon(0, 1 / RATES)),
    "Gamma": (lambda: dist.Gamma(SHAPES, RATES), stats.gamma(SHAPES, 0, 1 / RATES)),
    "Weibull": (lambda: dist.Weibull(2, SHAPES + 0.3), stats.weibull_min(SHAPES + 0.3, 0, 2)),
    "Beta": (lambda: dist.Beta(SHAPES + 0.3, 2), stats.beta(SHAPES + 0.3, 2)),
    "Poisson": (lambda: dist.Poisson(RATES), stats.poisson(RATES)),
    "Binomial": (lambda: dist.Binomial(500, SHAPES / 51), stats.binom(500, SHAPES / 51)),
    "Geometric": (lambda: dist.Geometric(SHAPES / 51), stats.geom(SHAPES / 51, -1)),
    "NegativeBinomial": (
        lambda: NegativeBinomial(SHAPES[:, None], SHAPES[:, None] / RATES),
        stats.nbinom(SHAPES[:, None], SHAPES[:, None] / (SHAPES[:, None] + RATES)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", CASES)
def test_nodes_give_the_mean_and_the_sd_to_one_percent(family):
    make, truth = CASES[family]
    offsets = jnp.full(truth.mean().shape, 0.5)
    values, weights = map(np.float64, jax.jit(lambda: families.nodes(make(), offsets))())
    mean = np.sum(values * weights, 0)
    np.testing.assert_array_less(np.abs(mean - truth.mean()), 0.01 * truth.std())
    np.testing.assert_allclose(np.sum((values - mean) ** 2 * weights, 0) ** 0.5, truth.std(), 0.01)


@pytest.mark.parametrize("df", [1.5, 5, 19, 21, 100])
def test_student_t_information(df):
    def score(name, y):
        at = {"df": df, "loc": 0, "scale": 2}
        up, down = (stats.t.logpdf(y, **at | {name: at[name] + h}) for h in (1e-3, -1e-3))
        return (up - down) / 2e-3

    for (a, b), value in families.INFORMATION[dist.StudentT](dist.StudentT(df, 0, 2)).items():

        def integrand(y, a=a, b=b):
            return score(a, y) * score(b, y) * stats.t.pdf(y, df, 0, 2)

        truth = 2 * integrate.quad(integrand, 0, np.inf, epsabs=0, epsrel=1e-4)[0]
        np.testing.assert_allclose(value, truth, 0.01)


@given(st.floats(-1, 4), st.floats(-3, 3))
def test_gamma_and_exponential_information(log_shape, log_rate):
    shape, rate = 10**log_shape, 10**log_rate
    ours = families.INFORMATION[dist.Gamma](dist.Gamma(shape, rate))
    # The scores are log y and −y, less constants.
    law = stats.gamma(shape, 0, 1 / rate)
    truth = stats.loggamma(shape).var(), -1 / rate, law.var()
    np.testing.assert_allclose(list(ours.values()), truth, 1e-5)
    (ours,) = families.INFORMATION[dist.Exponential](dist.Exponential(rate)).values()
    np.testing.assert_allclose(ours, stats.expon(0, 1 / rate).var(), 1e-5)


@given(st.floats(-2, 6), st.floats(-2, 6), st.integers(0, 2000), st.floats(0, 1))
def test_beta_binomial_density(log_a, log_b, trials, share):
    a, b, y = 10**log_a, 10**log_b, round(share * trials)
    error = 1e-4 + 1e-6 * trials * np.log(2 + a + b + trials)
    truth = stats.betabinom.logpmf(y, trials, a, b)
    assert abs(BetaBinomial(a, b, trials).log_prob(y) - truth) < error


def test_student_t_draws():
    sample = families.sample(dist.StudentT(3.0, 1.0, 2.0), KEY, (100_000,))
    assert stats.kstest(sample, stats.t(3, 1, 2).cdf).pvalue > 1e-4


@given(st.floats(-2, 6), st.floats(-2, 3), st.floats(0.001, 0.999))
def test_negative_binomial_density(log_shape, log_mean, level):
    shape, mean = 10**log_shape, 10**log_mean
    truth = stats.nbinom(shape, shape / (shape + mean))
    y = truth.ppf(level)
    # Terms of size y log y cancel, each rounded to float32.
    error = 1e-4 + 1e-6 * y * np.log(2 + shape + y)
    assert abs(NegativeBinomial(shape, shape / mean).log_prob(y) - truth.logpmf(y)) < error
