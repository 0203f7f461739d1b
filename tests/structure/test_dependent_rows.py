"""Clusters, strata, series and rare levels."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, assert_moments, batches, least_squares, regression
from numpyro import sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import NUTS
from scipy import signal

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric

N = 400


def test_clusters_of_unequal_size_give_the_cluster_sandwich(rng):
    group = rng.integers(100, size=N)
    X = np.column_stack([np.ones(N), rng.normal(size=100)[group]])
    y = rng.normal(size=100)[group] + 0.5 * rng.normal(size=N)
    beta, classical, robust = least_squares(X, y, group)
    labels = pd.Series(pd.Categorical([f"site {g}" for g in group]))
    fits = mgp.compare(regression, groups=labels).run(KEY, X, y=y)
    for method in ("BayesBag", "bMGP"):
        assert_moments(batches(fits[method], "beta"), beta, np.diag(classical + robust), slack=0.05)


def location(y):
    sample("y", dist.Normal(sample("mu", dist.Normal(0, 100)), 1), obs=y)


@pytest.mark.slow
def test_strata_size_dirichlet_weights_and_blocks_have_their_exact_variances(rng):
    def check(y, between, size=N, **options):
        for method in (NUTS(location), mgp.MGP(Parametric(location))):
            fit = mgp.bag(method, size=size, **options).run(KEY, y)
            assert_moments(batches(fit, "mu"), y.mean(), 1 / size + between)

    arm, noise = np.arange(N) % 2, rng.normal(size=N)
    y = 10 * arm + noise
    check(y, (noise[::2].var() + noise[1::2].var()) / 2 / N, strata=list(arm))
    check(y, y.var() / 100, size=100)
    check(y, y.var() / (N + 1), weights="dirichlet")
    series = signal.lfilter([1], [1, -0.8], noise)
    block_means = np.mean([np.roll(series, k) for k in range(20)], axis=0)
    check(series, block_means.var() / (N / 20), block_size=20)


SERIES = signal.lfilter([1], [1, -0.6], np.random.default_rng(0).normal(size=N))


def step(previous, y):
    sample("y", dist.Normal(sample("phi", dist.Normal()) * previous, 1), obs=y)


def lagged(y):
    step(y[:-1], y[1:])


def lagged_in_jax(y):
    lagged(jnp.tanh(y))


def seasonal_counts(y):
    counts = np.floor(np.exp(y))
    rate = jnp.exp(sample("phi", dist.Normal()) * jnp.log1p(counts[:-12]))
    sample("y", dist.Poisson(rate), obs=counts[12:])


def scanned(y):
    phi = sample("phi", dist.Normal())
    with numpyro.handlers.condition(data={"y": y[1:]}):
        scan(
            lambda last, _: (sample("y", dist.Normal(phi * last, 1)), None), y[0], None, len(y) - 1
        )


def smoothed(y):
    rate = sample("rate", dist.Beta(2, 2))
    level = jax.lax.scan(lambda level, y: (level + rate * (y - level), level), 0.0, y)[1]
    sample("y", dist.Normal(level, 1), obs=y)


def lagged_factor(y):
    numpyro.factor("y", dist.Normal(sample("phi", dist.Normal()) * y[:-1], 1).log_prob(y[1:]))


def panel(y):
    previous = np.pad(y.reshape(-1, 8)[:, :-1], ((0, 0), (1, 0))).ravel()
    step(previous, y)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [lagged, lagged_in_jax, seasonal_counts, scanned, smoothed, lagged_factor, panel]
)
def test_a_series_is_not_resampled_by_rows(model):
    with pytest.raises(mgp.ModelError, match=r"Site 'y'.*block_size"):
        mgp.bag(NUTS(model)).run(KEY, SERIES)
    with pytest.raises(mgp.ModelError, match="one by one"):
        mgp.MGP(Parametric(model)).run(KEY, SERIES)


def test_a_short_series_is_recognised_and_a_regression_is_not():
    assert mgp.describe(lagged, SERIES[:15]).notes

    def standardised(x, y):
        step(x, (y - jnp.mean(y)) / jnp.std(y))

    times = np.linspace(0, 20, N)
    for x, y in [(np.sin(times), np.sin(times) + 0.01 * SERIES), (np.arange(N) % 2, SERIES)]:
        assert not mgp.describe(standardised, x, y).notes


def test_an_autoregression_in_scan_is_bagged_by_blocks():
    fit = mgp.bag(NUTS(scanned), block_size=10).run(KEY, SERIES)
    x, y = SERIES[:-1], SERIES[1:]
    precision = 1 + x @ x
    scores = x * (y - x * (x @ y) / precision)
    blocks = np.sum([np.roll(scores, k) for k in range(10)], axis=0)
    variance = 1 / precision + blocks.var() * len(x) / 10 / precision**2
    assert_moments(batches(fit, "phi"), variance=variance, slack=0.05)


def kernel(y):
    t = jnp.arange(len(y))
    length = sample("length", dist.LogNormal())
    return jnp.exp(-jnp.abs(t - t[:, None]) / length) + 0.1 * jnp.eye(len(y))


def joint_gp(y):
    sample("y", dist.MultivariateNormal(0, kernel(y)), obs=y)


def latent_gp(y):
    sample("y", dist.Normal(sample("f", dist.MultivariateNormal(0, kernel(y))), 1), obs=y)


def non_centred_gp(y):
    f = jnp.linalg.cholesky(kernel(y)) @ sample("f", dist.Normal().expand([len(y)]))
    sample("y", dist.Normal(f, 1), obs=y)


def random_walk(y):
    f = sample("f", dist.GaussianRandomWalk(sample("scale", dist.HalfNormal()), len(y)))
    sample("y", dist.Normal(f, 1), obs=y)


def state_space(y):
    def transition(state, y):
        state = sample("f", dist.Normal(state, 1))
        sample("y", dist.Normal(state, 1), obs=y)
        return state, None

    scan(transition, 0.0, y)


def one_label(y):
    mu = sample("mu", dist.Normal().expand([2]).to_event(1))
    k = sample("k", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
    with numpyro.plate("rows", len(y)):
        sample("y", dist.Normal(mu[k], 1), obs=y)


def summed(y):
    numpyro.factor("total", dist.Normal(sample("mu", dist.Normal())).log_prob(y).sum())


def partly_summed(y):
    mu = sample("mu", dist.Normal())
    sample("y", dist.Normal(mu), obs=y[:20])
    numpyro.factor("total", dist.Normal(mu).log_prob(y[20:]).sum())


def subsampled(y):
    mu = sample("mu", dist.Normal())
    with numpyro.plate("rows", len(y), subsample_size=10):
        sample("y", dist.Normal(mu), obs=numpyro.subsample(y, 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (joint_gp, "'y' is one joint observation"),
        (latent_gp, "'f' links"),
        (non_centred_gp, "'f' links"),
        (random_walk, "'f' links"),
        (state_space, "'f' links"),
        (one_label, "'k_summed' sums over rows"),
        (summed, "'total' sums over rows"),
        (partly_summed, "'total' sums over rows"),
        (subsampled, "'rows' is subsampled"),
    ],
)
def test_models_without_independent_units_are_refused(model, message):
    with pytest.raises(mgp.ModelError, match=message):
        mgp.bag(NUTS(model)).run(KEY, SERIES[:30])


def test_auto_keeps_every_row_when_a_parameter_would_lose_its_data():
    def weights(X, **options):
        method = mgp.bag(mgp.MGP(Parametric(regression)), 20, **options)
        return method.run(KEY, X, y=SERIES[: len(X)]).posterior.attrs["weights"]

    rare, common = np.arange(N) < 3, np.arange(N) < 30
    assert weights(np.column_stack([np.ones(N), common])) == "multinomial"
    assert weights(np.column_stack([np.ones(N), rare])) == "dirichlet"
    assert weights(np.column_stack([np.ones(N), ~rare])) == "dirichlet"  # as the baseline
    assert weights(np.column_stack([np.ones(N), rare]), strata=rare) == "bootknife"
