"""Runs for which 32 bits are too few, and the check against NumPyro's density."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from helpers import KEY, assert_moments, assert_same_fit, batches, regression, regression_data
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import potential_energy
from scipy.special import digamma, polygamma

import numpyro_mgp as mgp
from numpyro_mgp.compute.precision import precise, precision_attrs
from numpyro_mgp.data.call import Call
from numpyro_mgp.engines import Parametric
from numpyro_mgp.model.start import read_model

NOISE = np.random.default_rng(0).normal(size=50)


@precise
def read(model, *args):
    return read_model(Call(model, args, {})), precision_attrs()["precision"]


def regress(covariate, y):
    b = numpyro.sample("b", dist.Normal(0, 10))
    numpyro.sample("y", dist.Normal(b * covariate, 1), obs=y)


def assert_covariate(expected, model, *args):
    probe, precision = read(model, *args, NOISE)
    assert precision == "float64"
    with jax.enable_x64():
        residuals, terms = NOISE - probe.position * expected, probe.split(probe.values)["y"]
    np.testing.assert_allclose(terms, -(residuals**2 + np.log(2 * np.pi)) / 2, 1e-6)


HOLDERS = [np.asarray, list, pd.Series, pl.Series]


@pytest.mark.parametrize("hold", HOLDERS)
@pytest.mark.parametrize("power", [1, 2])
def test_integers_beyond_32_bits_give_what_floats_give(hold, power):
    x = np.arange(1, 51) * 160_000_000
    expected = (x / 1e9) ** power
    given = hold(x.tolist())
    assert_covariate(expected, lambda x, y: regress(jnp.asarray(x**power) * 1e-9**power, y), given)


@pytest.mark.parametrize(
    "x",
    [
        np.arange(50) * 2000,
        jnp.arange(50) * 2000,
        np.arange(50, dtype=np.int8),
        pd.Series(np.arange(50) * 2000, dtype=np.int32),
        pl.Series(np.arange(50) * 2000, dtype=pl.Int32),
    ],
    ids=["int64", "JAX", "int8", "pandas", "polars"],
)
@pytest.mark.parametrize("square", [lambda x: jnp.asarray(x**2), lambda x: jnp.asarray(x) ** 2])
def test_integer_arithmetic_does_not_wrap(x, square):
    expected = np.asarray(x, float) ** 2
    scale = float(expected.max())
    assert_covariate(expected / scale, lambda x, y: regress(square(x) / scale, y), x)


def test_integers_in_a_closure_do_not_wrap_even_after_numpyro_has_cut_them():
    x = np.arange(1, 51) * 160_000_000
    held = jax.make_jaxpr(lambda b: b * x)(1.0)  # as a compiled `MCMC` holds them
    assert_covariate(x / 1e9, lambda y: regress(jnp.multiply(x, 1e-9), y))
    assert held.consts[0].dtype == np.int32


def test_overflow_that_float64_cannot_repair_is_refused():
    x = jnp.arange(50) * 2000
    with pytest.raises(mgp.DataError, match="overflows int32"):
        read(lambda y: regress(x**2 / 1e9, y), NOISE)


def test_large_integers_that_do_no_harm_leave_the_run_in_float32():
    def model(frame, y):
        powers = jnp.asarray(frame["x"].to_numpy())[:, None] ** jnp.arange(3)
        regress(powers.sum(1) / 1e3, y)

    frame = pd.DataFrame({"id": np.arange(50) + 10**12, "x": np.arange(50)})
    assert read(model, frame, NOISE)[1] == "float32"


def binomial(trials, y):
    logit = numpyro.sample("logit", dist.Normal(0, 10))
    numpyro.sample("y", dist.Binomial(trials, logits=logit), obs=y)


def successes(trials):
    y = np.random.default_rng(0).binomial(trials, 0.3, 50)
    a, b = y.sum(), 50 * trials - y.sum()
    return y, digamma(a) - digamma(b), polygamma(1, a) + polygamma(1, b)


@pytest.mark.slow
@pytest.mark.parametrize("trials", [100, 10**5, 10**6])
def test_a_density_that_is_too_coarse_is_sampled_in_float64(trials):
    y, mean, variance = successes(trials)
    fit = mgp.Bayes(binomial).run(KEY, jnp.full(50, trials), jnp.asarray(y))
    assert_moments(batches(fit, "logit"), mean, variance)
    assert fit.posterior["logit"].dtype == (np.float64 if trials > 100 else np.float32)
    assert ("precision_reason" in fit.posterior.attrs) == (trials > 100)
    assert not jax.config.jax_enable_x64


@pytest.mark.slow
def test_a_slope_on_integers_up_to_eight_billion():
    x = np.random.default_rng(1).integers(8 * 10**9, size=50)
    y, squares = 1e-9 * x + NOISE, np.sum((1.0 * x) ** 2)
    assert_moments(batches(mgp.Bayes(regress).run(KEY, x, y), "b"), x @ y / squares, 1 / squares)


def offset(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1e8)), 1), obs=y)


@pytest.mark.slow
def test_every_method_moves_to_float64():
    y, v = 1e7 + 2 * NOISE, 4 * NOISE.var()
    fits = mgp.compare(offset).run(KEY, y) | {"Sandwich": mgp.Sandwich(offset).run(KEY, y)}
    variances = {"Bayes": 1, "MGP": 1, "BayesBag": 1 + v, "bMGP": 1 + v, "Sandwich": v}
    for name, fit in fits.items():
        assert fit.posterior.attrs["precision"] == "float64"
        assert_moments(batches(fit, "mu"), y.mean(), variances[name] / 50, slack=0.05)
    fit = mgp.GPC(offset, num_bags=100).run(KEY, y)
    assert fit.posterior.attrs["precision"] == "float64"
    assert_moments(batches(fit, "mu"), y.mean())
    assert mgp.describe(offset, y).n == 50


@pytest.mark.slow
@pytest.mark.parametrize("method", [mgp.Bayes(binomial), mgp.MGP(Parametric(binomial))])
def test_float64_holds_for_checkpoints_executors_and_further_bags(method, tmp_path):
    data = 10**6, successes(10**6)[0]
    whole = mgp.bag(method, 16).run(KEY, *data)
    assert whole.posterior.attrs["precision"] == "float64"
    with ThreadPoolExecutor(2) as pool:
        first = mgp.bag(method, 8, executor=pool, checkpoint=tmp_path).run(KEY, *data)
    assert_same_fit(mgp.bag(method, 8, checkpoint=tmp_path).run(KEY, *data), first)
    extended = mgp.bag(method, 16).extend(first, *data)
    np.testing.assert_allclose(batches(extended, "logit"), batches(whole, "logit"), 1e-9)


def test_a_model_that_differs_from_numpyros_is_refused():
    calls = count()
    with pytest.raises(mgp.ModelError, match=r"site 'y' differs .* from NumPyro"):
        read(lambda y: regress(NOISE, y + next(calls)), NOISE)


@pytest.mark.parametrize(
    "handler",
    [lambda: handlers.scale(scale=0.3), lambda: handlers.mask(mask=np.array([True, False]))],
    ids=["scale", "mask"],
)
def test_handlers_reach_a_latent_sites_jacobian_as_in_numpyro(handler):
    def model(y):
        with handler():
            sd = numpyro.sample("sd", dist.HalfNormal(np.ones(2)))
        numpyro.sample("y", dist.Normal(0, sd.sum()), obs=y)

    probe, precision = read(model, NOISE)
    expected = -potential_energy(model, (NOISE,), {}, probe.model.unravel(probe.position))
    np.testing.assert_allclose(probe.values.sum(), expected, 1e-5)
    assert precision == "float32"


def test_a_mask_inside_a_scan_and_a_negative_binomial_agree_with_numpyro():
    def model(y):
        def step(_, seen):
            with handlers.mask(mask=seen):
                return None, numpyro.sample("shape", dist.HalfNormal(1))

        shapes = scan(step, None, np.array([True, False]))[1]
        numpyro.sample("y", dist.NegativeBinomial2(3, shapes.sum()).mask(y < 4), obs=y)

    probe, precision = read(model, y := np.arange(6))
    energy = jax.jit(lambda x: potential_energy(model, (y,), {}, probe.model.unravel(x)))
    np.testing.assert_allclose(probe.values.sum(), -energy(probe.position), 1e-5)
    assert precision == "float32"


def test_random_features_are_those_that_numpyro_draws():
    def features():
        return jax.random.normal(jax.random.key(1), (50,))

    probe, _ = read(lambda y: regress(features(), y), NOISE)
    expected = dist.Normal(probe.position * features(), 1).log_prob(NOISE)
    np.testing.assert_allclose(probe.split(probe.values)["y"], expected, 1e-5)


@pytest.mark.slow
def test_strict_rules_of_promotion_do_no_harm():
    X, y = regression_data(40)
    method = mgp.compare(regression, num_bags=8)
    expected = method.run(KEY, X, y)
    with jax.numpy_rank_promotion("raise"):
        for name, fit in method.run(KEY, X, y).items():
            assert_same_fit(fit, expected[name])
