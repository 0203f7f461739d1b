"""The fast BayesBag against brute-force refits, where sharing adaptation is hardest."""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, assert_same_law, batches, by_rows, refit, regression
from numpyro.infer import NUTS

import numpyro_mgp as mgp


def outlier():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(25), rng.normal(size=25)])
    y = X @ [1.0, 2.0] + 0.3 * rng.normal(size=25)
    y[0] += 40
    return regression, (X, y)


def overdispersion():
    def model(x, y):
        a = numpyro.sample("a", dist.Normal(0, 5))
        b = numpyro.sample("b", dist.Normal(0, 5))
        numpyro.sample("y", dist.Poisson(jnp.exp(a + b * x)), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=80)
    return model, (x, rng.poisson(np.exp(4 + 0.5 * x) * rng.gamma(0.3, 1 / 0.3, 80)))


def funnel():
    def model(X, y):
        tau = numpyro.sample("tau", dist.LogNormal(-1, 0.75))
        beta = numpyro.sample("beta", dist.Normal(0, tau).expand([6]))
        numpyro.sample("y", dist.Normal(X @ beta, 1), obs=y)

    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 6))
    return model, (X, X @ rng.normal(0, 0.2, 6) + rng.normal(size=30))


def near_separation():
    def model(x, y):
        a = numpyro.sample("a", dist.Normal(0, 10))
        b = numpyro.sample("b", dist.Normal(0, 10))
        numpyro.sample("y", dist.Bernoulli(logits=a + b * x), obs=y)

    x = np.linspace(-2, 2, 40)
    y = (x > 0).astype(int)
    y[[16, 22]] = 1, 0
    return model, (x, y)


@pytest.mark.slow
@pytest.mark.parametrize("problem", [outlier, overdispersion, funnel, near_separation])
def test_matches_brute_force_refits(problem):
    model, data = problem()
    reference = refit(model, by_rows(*data), 300, target_accept_prob=0.9)
    for route in NUTS(model), model:
        fit = mgp.bag(route, weights="multinomial").run(KEY, *data)
        assert fit.posterior.attrs["audit_passed"]
        for name, expected in reference.items():
            assert_same_law(batches(fit, name), expected)


@pytest.mark.slow
def test_bags_unlike_the_full_fit_are_tuned_on_their_own():
    model, data = outlier()
    fit = mgp.bag(NUTS(model), weights="multinomial").run(KEY, *data)
    # A bag without the outlier has a noise scale near 0.3, and the full fit one near 8.
    clean = batches(fit, "sigma").mean((1, 2)) < 1
    readapted = fit.sample_stats["readapted"].values.reshape(400, 5)[:, 0]
    assert readapted[clean].mean() > 0.9
    assert abs(clean.mean() - (24 / 25) ** 25) < 4 * np.sqrt(0.25 / 400)


@pytest.mark.slow
@pytest.mark.parametrize("burn_in", [0, 2])
def test_a_short_burn_in_is_caught_and_lengthened(burn_in):
    model, data = overdispersion()
    fit = mgp.bag(mgp.Bayes(model, burn_in=burn_in)).run(KEY, *data)
    attrs = fit.posterior.attrs
    assert attrs["audit_rounds"] > 1
    assert attrs["burn_in"] >= 15
    patient = mgp.bag(mgp.Bayes(model, burn_in=200)).run(KEY, *data)
    assert_same_law(batches(fit, "b"), batches(patient, "b"))


def test_mixture_labels_do_not_switch_between_bags():
    def model(y):
        means = numpyro.sample("means", dist.Normal(0, 5).expand([2]))
        components = dist.Normal(means, 1).log_prob(y[:, None])
        numpyro.factor("y", jnp.logaddexp(components[:, 0], components[:, 1]))

    rng = np.random.default_rng(0)
    y = rng.normal(np.repeat([-4, 4], 50))
    with warnings.catch_warnings():  # whether the starts find both labellings is random
        warnings.simplefilter("ignore", mgp.ReliabilityWarning)
        means = batches(mgp.bag(NUTS(model)).run(KEY, y), "means")
    order = np.argsort(means.mean((0, 1)))
    halves = y.reshape(2, 50)
    assert_moments(means[..., order], halves.mean(1), (1 + halves.var(1)) / 50, slack=0.03)
