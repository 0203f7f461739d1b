import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, batches, draws, regression, regression_data
from scipy import special, stats

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric, PosteriorPredictive
from numpyro_mgp.functionals import average_effect, mean, quantile

X, Y = regression_data()


def from_members(population):
    y = population.outcomes["y"]
    x = population.args[0][population.rows, 1]
    return {"members": population.weights @ y, "x": population.weights @ x}


@pytest.mark.parametrize("engine", [Parametric, PosteriorPredictive])
def test_the_mean_includes_the_uncertainty_of_the_covariates(engine):
    fit = mgp.MGP(engine(regression), [mean(), from_members]).run(KEY, X, y=Y)
    # To first order it is the sample mean's; fixed covariates would give a third of it.
    assert_moments(batches(fit, "mean"), Y.mean(), Y.var() / len(Y), slack=0.02)
    assert_moments(batches(fit, "x"), X[:, 1].mean(), X[:, 1].var() / (len(Y) + 1))
    noise = draws(fit, "members") - draws(fit, "mean")
    assert np.mean(noise**2) < 0.02 * draws(fit, "mean").var()


def test_a_bagged_functional_has_both_variances():
    fit = mgp.bag(mgp.MGP(Parametric(regression), mean())).run(KEY, X, y=Y)
    assert_moments(batches(fit, "mean"), Y.mean(), 2 * Y.var() / len(Y), slack=0.02)


def test_quantiles_are_those_of_each_draws_distribution():
    def model(y):
        shape = numpyro.sample("shape", dist.HalfNormal(10))
        rate = numpyro.sample("rate", dist.HalfNormal(10))
        numpyro.sample("y", dist.Gamma(shape, rate), obs=y)

    levels = [0.1, 0.5, 0.9]
    y = np.random.default_rng(0).gamma(2, 0.5, 200)
    fit = mgp.Bayes(model, functional=quantile(levels), num_samples=400).run(KEY, y)
    exact = stats.gamma.ppf(
        levels, draws(fit, "shape")[:, None], 0, 1 / draws(fit, "rate")[:, None]
    )
    noise = np.mean((draws(fit, "quantile") - exact) ** 2, 0)
    np.testing.assert_array_less(noise, 0.02 * exact.var(0))


@pytest.mark.slow
def test_a_counterfactual_effect_on_a_binary_outcome():
    def model(x, treated, y=None):
        b = numpyro.sample("b", dist.Normal(0, 5).expand([3]))
        numpyro.sample("y", dist.Bernoulli(logits=b[0] + b[1] * x + b[2] * treated), obs=y)

    rng = np.random.default_rng(0)
    x, treated = rng.normal(size=200), rng.integers(2, size=200)
    y = rng.random(200) < special.expit(x + treated)
    functionals = [
        average_effect({"treated": 1}, {"treated": 0}, scale=100),
        lambda population: {"w": population.row_weights},
    ]
    fit = mgp.MGP(Parametric(model), functionals).run(KEY, x, treated, y=y)
    b = draws(fit, "b")
    base = b[:, :1] + b[:, 1:2] * x
    exact = np.sum(draws(fit, "w") * (special.expit(base + b[:, 2:]) - special.expit(base)), 1)
    np.testing.assert_allclose(draws(fit, "average_effect"), 100 * exact, atol=1e-3)


@pytest.mark.parametrize("engine", [Parametric, PosteriorPredictive])
def test_a_population_that_stops_at_the_horizon(engine):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 100)), 1), obs=y)

    y = Y[:20]
    fit = mgp.MGP(engine(model), mean(), horizon=30, tail=False).run(KEY, y)
    # The 30 new rows have a mean of variance 1/20 + 1/30, and 3/5 of the weight.
    assert_moments(batches(fit, "mean"), y.mean(), 0.6**2 * (1 / 20 + 1 / 30))


def test_outcomes_without_a_quadrature_are_simulated():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        numpyro.sample("y", dist.TruncatedNormal(mu, 1, low=0), obs=y)

    y = np.abs(Y[:40]) / 3
    fit = mgp.Bayes(model, functional=quantile(0.5), num_samples=200).run(KEY, y)
    mu = draws(fit, "mu")
    exact = stats.truncnorm.median(-mu, np.inf, mu)
    assert np.mean((draws(fit, "quantile") - exact) ** 2) < 0.02 * exact.var()


@pytest.mark.parametrize(
    ("functional", "message"),
    [
        (lambda population: jnp.zeros(()), "must return a dict"),
        (mean(name="beta"), "already uses"),
        (mean("z"), "Pass one of"),
        (average_effect({"arm": 1}, {"arm": 0}), "no argument `arm`"),
        ("mean", "function of the population"),
    ],
)
def test_mistakes_are_refused_before_sampling(functional, message):
    with pytest.raises(mgp.DataError, match=message):
        mgp.Bayes(regression, functional=functional).run(KEY, X, y=Y)
