import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, Z, draws
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import numpyro_mgp as mgp
from numpyro_mgp.fitting.means import mean_of
from numpyro_mgp.model.sites import Site


def mean(d, shape=()):
    return mean_of(Site(d, None, shape, True, None, 0), KEY)


@given(st.floats(-7, 7), st.floats(-3, 7))
def test_an_angles_mean_is_that_of_its_values(loc, log_concentration):
    kappa, centre = np.exp(log_concentration), np.angle(np.exp(1j * loc))
    exact = integrate.quad(
        lambda x: x * stats.vonmises.pdf(x, kappa, loc), -np.pi, np.pi, points=[centre, -centre]
    )
    assert mean(dist.VonMises(loc, kappa)) == pytest.approx(exact[0], abs=1e-3)


@given(st.floats(-5, 5), st.floats(0.1, 10), st.floats(0.5, 50))
def test_a_cauchy_between_bounds_has_a_mean(loc, scale, high):
    exact = stats.cauchy(loc, scale).expect(lb=-1, ub=high, conditional=True, points=[loc])
    found = mean(dist.TruncatedCauchy(loc, scale, low=-1.0, high=high))
    assert found == pytest.approx(exact, rel=1e-3, abs=1e-3)


def test_a_mixture_of_angles_is_simulated():
    weights, parts = dist.Categorical(jnp.array([0.5, 0.5])), dist.VonMises(jnp.array([3, 0.0]), 2)
    mixture = dist.MixtureSameFamily(weights, parts)
    found = jax.jit(lambda: mean(mixture, (50,)))()
    assert float(found.mean()) == pytest.approx(
        float(mean(parts, (2,)).mean()), abs=Z * np.pi / (50 * 256) ** 0.5
    )


def test_the_mean_functional_agrees_with_the_populations_outcomes():
    def model(y):
        numpyro.sample("y", dist.VonMises(numpyro.sample("loc", dist.Normal(3, 1)), 2.0), obs=y)

    def members(population):
        return {"members": population.weights @ population.outcomes["y"]}

    y = np.random.default_rng(0).vonmises(3, 2, 50)
    fit = mgp.Bayes(model, functional=[mgp.functionals.mean(), members], num_samples=40).run(KEY, y)
    # Dirichlet weights double the variance of a mean of 256 outcomes for each row.
    error = np.pi * np.sqrt(2 / (256 * len(y)))
    np.testing.assert_allclose(draws(fit, "mean"), draws(fit, "members"), atol=Z * error)
