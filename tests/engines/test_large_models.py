"""The shortcuts for many rows or many parameters give what the plain code gives."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, draws, regression
from hypothesis import given
from hypothesis import strategies as st

import numpyro_mgp as mgp
from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.engines import Parametric
from numpyro_mgp.engines.parametric.score_steps import FactoredSteps, ScoreState, ScoreSteps
from numpyro_mgp.engines.paths import path
from numpyro_mgp.jobs.sampler import Request
from numpyro_mgp.resampling import starvation
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.design import Codes
from numpyro_mgp.resampling.units import make_units
from numpyro_mgp.resampling.weights import Multinomial


def test_information_summed_over_blocks_of_rows_is_that_of_least_squares():
    def model(X, y):
        beta = numpyro.sample("beta", dist.Normal(0, 100).expand([X.shape[1]]).to_event(1))
        numpyro.sample("y", dist.Normal(X @ beta, 1).mask(X[:, 0] > -1), obs=y)

    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(110_001, 20)), rng.normal(size=110_001)
    X[-1] *= 100 * np.sign(X[-1, 0])  # the last, short block matters
    sampler = Parametric(model).bind(Request(), (X, y), {})
    assert len(y) % sampler.outcomes["y"].block_length
    mode, kept = sampler.starts.centre(Seed((0,))), X[:, 0] > -1
    root, precision = mode["root"], X[kept].T @ X[kept]
    np.testing.assert_allclose(root.T @ precision @ root, np.eye(20), atol=1e-3)
    exact = np.linalg.solve(precision, X[kept].T @ y[kept])
    assert np.linalg.norm(np.linalg.solve(root, mode["position"] - exact)) < 0.05


def test_factored_steps_follow_the_same_path():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 4)), rng.normal(size=30)
    outcomes = Parametric(regression).bind(Request(), (X, y), {}).outcomes
    start = ScoreState(
        *(x.astype(np.float32) for x in (np.zeros(5), 0.3 * rng.normal(size=(5, 5))))
    )
    index, key, rows = jax.numpy.arange(30), np.uint32([1, 2]), rng.integers(30, size=12)
    dense, factored = (
        path(steps, index, steps.init(start), key, rows, True)[0].position
        for steps in (ScoreSteps(outcomes), FactoredSteps(outcomes, 24))
    )
    np.testing.assert_allclose(factored, dense, 1e-3, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("bagged", [False, True])
def test_a_wide_conjugate_model_gives_the_conjugate_posterior(bagged):
    def model(X, y):
        beta = numpyro.sample("beta", dist.Normal(0, 1).expand([X.shape[1]]).to_event(1))
        numpyro.sample("y", dist.Normal(X @ beta, 1), obs=y)

    X = np.random.default_rng(0).normal(size=(10, 25))
    method = mgp.MGP(Parametric(model), horizon=12)
    # With one row in each stratum but for a repeated one, every resample is the data.
    X[1], y, strata = X[0], np.zeros(10), np.maximum(np.arange(10), 1)
    fit = (mgp.bag(method, weights="multinomial", strata=strata) if bagged else method).run(
        KEY, X, y
    )
    white = draws(fit, "beta") @ np.linalg.cholesky(X.T @ X + np.eye(25))
    assert_moments(white[:, None], 0, 1)


@given(st.integers(0, 1000), st.integers(1, 5), st.integers(2, 60))
def test_a_rare_direction_is_never_taken_for_a_spread_one(seed, rare, size):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, size))
    X[rare:, 0] = 0
    X = X @ rng.normal(size=(size, size))
    bags = Bags(make_units(Codes(), np.ones(300, bool)), Seed((0,)), weighting=Multinomial())
    assert not starvation._is_spread_out(np.linalg.qr(X)[0], np.arange(300), bags)
