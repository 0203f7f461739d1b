import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import KEY, assert_moments, batches, regression
from jax.scipy.special import polygamma
from scipy import special

import numpyro_mgp as mgp
from numpyro_mgp.engines import Engine, GaussianMean, Parametric, PosteriorPredictive

Y = np.random.default_rng(0).gamma(2, 0.5, 30)
TRIGAMMA = special.polygamma(1, 31)


class RunningMean(Engine):
    def __init__(self, sd):
        self.sd = sd

    def init(self, rng_key, y, weights):
        return weights @ y / weights.sum(), weights.sum()

    def draw(self, rng_key, state, row):
        return state[0] + self.sd * jax.random.normal(rng_key)

    def update(self, state, row, outcome):
        mean, count = state
        return mean + (outcome - mean) / (count + 1), count + 1

    def estimate(self, state):
        return {"mean": state[0]}


class WithTail(RunningMean):
    def tail(self, rng_key, state, future):
        mean, count = state
        return mean + self.sd * jnp.sqrt(polygamma(1, count + 1)) * jax.random.normal(
            rng_key
        ), count


class Copies(RunningMean):
    def draw(self, rng_key, state, row):
        return row


def test_an_engine_has_its_exact_law_with_and_without_a_tail():
    def check(method, variance, slack=0.0):
        assert_moments(batches(method.run(KEY, list(Y)), "mean"), Y.mean(), variance, slack)

    check(mgp.MGP(WithTail(0.7)), 0.49 * TRIGAMMA)
    check(mgp.MGP(RunningMean(0.7)), 0.49 * TRIGAMMA, slack=0.01)
    stopped = 0.49 * (TRIGAMMA - special.polygamma(1, 41))
    check(mgp.MGP(RunningMean(0.7), horizon=10, tail=False), stopped)
    check(mgp.bag(mgp.MGP(WithTail(0.7))), 0.49 * TRIGAMMA + Y.var() / 30)


def test_an_engine_that_copies_its_row_is_the_bayesian_bootstrap():
    fit = mgp.MGP(Copies(0), horizon=300, tail=False).run(KEY, pd.Series(Y))
    assert_moments(batches(fit, "mean"), Y.mean(), Y.var() / 31 * 300 / 330)


def test_a_changed_attribute_is_never_stale():
    engine = WithTail(0.7)
    method = mgp.MGP(engine)
    before = batches(method.run(KEY, Y), "mean")
    engine.sd = 1.4
    after = batches(method.run(KEY, Y), "mean")
    np.testing.assert_allclose(after - Y.mean(), 2 * (before - Y.mean()), atol=1e-4)


def test_refusals():
    with pytest.raises(mgp.ModelError, match="has no `tail`"):
        mgp.MGP(RunningMean(1), horizon=10).run(KEY, Y)
    with pytest.raises(mgp.DataError, match="NaN"):
        mgp.MGP(WithTail(1)).run(KEY, [1, None, 2])
    with pytest.raises(mgp.DataError, match="at least two rows"):
        mgp.MGP(WithTail(1)).run(KEY, [1])
    with pytest.raises(mgp.ModelError, match="NaN or infinite draws"):
        mgp.MGP(WithTail(np.inf)).run(KEY, Y)


@pytest.mark.parametrize("engine", [Parametric, PosteriorPredictive, lambda _: WithTail(1)])
def test_every_engine_with_a_tail_needs_a_horizon_to_stop_at(engine):
    with pytest.raises(mgp.DataError, match="Pass `horizon` too"):
        mgp.MGP(engine(regression), tail=False).run(KEY, Y)


@pytest.mark.parametrize("option", ["data_sites", "global_sites", "log_likelihood"])
def test_an_engine_with_no_model_refuses_the_options_of_one(option):
    options = {option: True if option == "log_likelihood" else ["y"]}
    for method in (mgp.MGP(WithTail(1), **options), mgp.bag(mgp.MGP(WithTail(1)), **options)):
        with pytest.raises(mgp.ModelError, match=f"Leave out `{option}`"):
            method.run(KEY, Y)


class Slope(WithTail):
    def init(self, rng_key, data, weights):
        x, y = data
        return weights @ (x * y) / (weights @ x**2), weights.sum()


def test_named_arguments_are_never_swapped():
    method = mgp.MGP(Slope(0.0), num_samples=4)
    for args, kwargs in (((Y,), {"y": 3 * Y}), ((), {"y": 3 * Y, "X": Y})):
        np.testing.assert_allclose(method.run(KEY, *args, **kwargs).posterior["mean"], 3, 1e-5)
    with pytest.raises(mgp.DataError, match="in which order"):
        method.run(KEY, response=3 * Y, dose=Y)


def test_each_bag_is_started_once():
    seen = []

    class Counted(GaussianMean):
        def init(self, rng_key, data, weights):
            seen.append(weights)
            return super().init(rng_key, data, weights)

    mgp.MGP(Counted()).run(KEY, Y)
    assert len(seen) == 1
    mgp.bag(mgp.MGP(Counted()), 8).run(KEY, Y)
    assert len(seen) == 1 + 8
