import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, batches, draws
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer import HMC, NUTS, SA, init_to_value

import numpyro_mgp as mgp
from numpyro_mgp.mcmc.metric import Metric, estimate_metric


def known_scale(X, y):
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([X.shape[1]]).to_event())
    numpyro.sample("y", dist.Normal(X @ beta, 1), obs=y)


def conjugate(X, y):
    covariance = np.linalg.inv(X.T @ X + np.eye(X.shape[1]) / 4)
    return covariance @ X.T @ y, np.diag(covariance)


def correlated_design():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 3)) + 1
    return X, X @ [1, -1, 0.5] + rng.normal(size=50)


X, Y = correlated_design()


@pytest.mark.parametrize(
    "kernel",
    [
        known_scale,
        NUTS(known_scale),
        HMC(known_scale),
        NUTS(known_scale, forward_mode_differentiation=True),
    ],
    ids=["model", "NUTS", "HMC", "forward mode"],
)
def test_matches_the_conjugate_posterior(kernel):
    assert_moments(batches(mgp.Bayes(kernel).run(KEY, X, Y), "beta"), *conjugate(X, Y))


def test_copes_with_raw_units_in_float32():
    rng = np.random.default_rng(1)
    year = rng.integers(1990, 2020, 50)
    raw = np.column_stack([np.ones(50), year, rng.normal(5e4, 1e4, 50)])
    for route in known_scale, NUTS(known_scale):
        assert_moments(batches(mgp.Bayes(route).run(KEY, raw, Y), "beta"), *conjugate(raw, Y))


@pytest.mark.slow
def test_bayesbag_has_the_exact_variance_of_a_conjugate_mean():
    y, ones = np.random.default_rng(2).normal(0, 3, 50), np.ones((50, 1))
    precision = 50 + 1 / 4
    fit = mgp.bag(NUTS(known_scale), num_bags=2000).run(KEY, ones, y)
    variance = 1 / precision + 50 * y.var() / precision**2
    assert_moments(batches(fit, "beta"), y.sum() / precision, variance)


def test_kernel_settings_are_honoured():
    def stats(**options):
        return mgp.Bayes(NUTS(known_scale, **options)).run(KEY, X, Y).sample_stats

    assert stats(target_accept_prob=0.99)["acceptance_rate"].mean() > 0.97
    fixed = stats(
        step_size=0.05,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        inverse_mass_matrix=np.full(3, 0.04),
    )
    np.testing.assert_allclose(fixed["step_size"], 0.05, rtol=1e-6)
    assert fixed["n_steps"].mean() > 15  # steps of 0.01, in a posterior 0.1 or more wide
    assert stats(max_tree_depth=2)["n_steps"].max() <= 3


def two_modes(y):
    theta = numpyro.sample("theta", dist.Normal(0, 10))
    numpyro.sample("y", dist.Normal(theta**2, 1), obs=y)


@pytest.mark.slow
def test_several_modes_are_reported_unless_the_start_chooses_one():
    y = np.random.default_rng(3).normal(9, 1, 50)
    # Eight keys, since four random starts land on one side once in eight runs.
    with pytest.warns(mgp.ReliabilityWarning, match="several modes"):
        for seed in range(8):
            mgp.Bayes(two_modes).run(jax.random.key(seed), y)
    kernel = NUTS(two_modes, init_strategy=init_to_value(values={"theta": -3.0}))
    assert (draws(mgp.Bayes(kernel).run(KEY, y), "theta") < 0).all()


def test_other_kernels_are_refused():
    with pytest.raises(mgp.ModelError, match="not a NUTS or HMC kernel"):
        mgp.bag(SA(known_scale))
    with pytest.raises(mgp.ModelError, match="built from a model"):
        mgp.bag(NUTS(potential_fn=jnp.sum))


@given(st.integers(1, 8), st.integers(0, 100))
def test_metric_recovers_a_gaussian_from_draws_that_do_not_follow_it(size, seed):
    rng = np.random.default_rng(seed)
    root = (np.eye(size) + 0.2 * rng.normal(size=(size, size))) * 10.0 ** rng.uniform(
        -3, 3, (size, 1)
    )
    z = rng.uniform(-1, 3, (2000, size))
    start = Metric.diagonal(np.zeros(size), np.ones(size))
    metric = estimate_metric(z @ root.T, -z @ np.linalg.inv(root), start)
    whitened = metric.whiten(metric.centre + root.T)
    np.testing.assert_allclose(whitened.T @ whitened, np.eye(size), atol=0.02)
    np.testing.assert_allclose(metric.whiten(metric.position(z)), z, atol=1e-6)
