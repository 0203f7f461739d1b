"""Mixed models, censored outcomes and survey weights, against closed forms and lifelines."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, Z, assert_moments, assert_same_fit, batches, draws, least_squares
from numpyro import sample
from scipy import special, stats

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric

G, M = 120, 4
GROUP, TIME = np.divmod(np.arange(G * M), M)


def intercepts(y):
    beta = sample("beta", dist.Normal(0, 100).expand([2]))
    tau, sigma = (sample(name, dist.HalfNormal(100)) for name in ("tau", "sigma"))
    with numpyro.plate("groups", G + 1):  # the last has no rows
        u = sample("u", dist.Normal(beta[0], tau))
    sample("y", dist.Normal(u[GROUP] + beta[1] * TIME, sigma), obs=y)


@pytest.fixture(scope="module")
def y():
    """The slopes vary too, which the model denies."""
    rng = np.random.default_rng(0)
    level, slope = rng.normal([[50], [2]], [[6], [3]], (2, G))
    return rng.normal(level[GROUP] + slope[GROUP] * (TIME - 1.5), 2)


def closed_form(y):
    """For balanced groups: the estimate, its model and sandwich variances, and the two scales."""
    X = np.column_stack([np.ones(G * M), TIME])
    beta, _, robust = least_squares(X, y, GROUP)
    residuals = (y - X @ beta).reshape(G, M)
    noise = residuals.var(1).sum() * M / (G * (M - 1))
    spread = residuals.mean(1).var() - noise / M
    own = np.linalg.inv(G * X[:M].T @ np.linalg.inv(spread + noise * np.eye(M)) @ X[:M])
    return beta, np.diag(own), np.diag(robust), np.sqrt([spread, noise])


def standardised_effects(fit, y):
    """Given each draw's global parameters, and the variance that a group's bootstrap adds."""
    beta, tau, sigma = draws(fit, "beta"), draws(fit, "tau")[:, None], draws(fit, "sigma")[:, None]
    rest, precision = (y - beta[:, 1:] * TIME).reshape(-1, G, M), tau**-2 + M / sigma**2
    mean = (beta[:, :1] / tau**2 + rest.sum(-1) / sigma**2) / precision
    extra = M**2 * rest.var(-1) / (M + 1) / sigma**4 / precision
    return (draws(fit, "u")[:, :G] - mean) * np.sqrt(precision), extra


@pytest.mark.slow
def test_mgp_of_a_linear_mixed_model(y):
    method = mgp.MGP(Parametric(intercepts), record_paths=True, log_likelihood=True)
    fit, (beta, own, _, scales) = method.run(KEY, y), closed_form(y)
    assert fit.posterior.attrs["quadrature_order"] == 3
    # First-order theory, which is off by a few times 1 / G.
    assert_moments(batches(fit, "beta"), beta, own, slack=4 / G)
    np.testing.assert_allclose([draws(fit, k).mean() for k in ("tau", "sigma")], scales, 4 / G)
    assert_moments(standardised_effects(fit, y)[0].reshape(100, -1, G), 0, 1)
    # A hundred new groups carry their share of the variance, and the tail has the rest.
    ends = fit.paths["beta"].values[:, :, -1].reshape(100, -1, 2)
    assert_moments(ends, beta, own * 100 / (G + 100), slack=0.05)
    # `az.loo` gets each group's marginal likelihood.
    (b, tau, sigma), terms = (
        (draws(fit, k)[0] for k in ("beta", "tau", "sigma")),
        fit.log_likelihood,
    )
    law = stats.multivariate_normal(b[0] + b[1] * TIME[:M], tau**2 + sigma**2 * np.eye(M))
    np.testing.assert_allclose(terms["y_by_group"][0, 0], law.logpdf(y.reshape(G, M)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", [intercepts, Parametric(intercepts)])
@pytest.mark.parametrize("weights", ["multinomial", "dirichlet"])
def test_bagging_a_wrong_variance_structure_adds_the_cluster_sandwich(method, weights, y):
    fit = mgp.bag(method, weights=weights).run(KEY, y)
    assert fit.posterior.attrs["quadrature_order"] == 3
    beta, own, robust, _ = closed_form(y)
    assert robust[1] > 2 * own[1]
    assert_moments(batches(fit, "beta"), beta, own + robust, slack=4 / G)
    standard, extra = standardised_effects(fit, y)
    assert_moments((standard / np.sqrt(1 + extra)).reshape(400, 5, G), 0, 1)


@pytest.mark.slow
def test_workers_and_checkpoints_integrate_too(y, tmp_path):
    here = mgp.bag(intercepts, 8).run(KEY, y)
    with ThreadPoolExecutor(1) as pool:
        method = mgp.bag(intercepts, 8, executor=pool, checkpoint=tmp_path)
        assert_same_fit(here, method.run(KEY, y))
        assert_same_fit(here, method.run(KEY, y))


@pytest.mark.slow
def test_gpc_tempers_the_marginal_likelihood(y):
    fit = mgp.GPC(intercepts, var_names="beta[1]", num_bags=200).run(KEY, y)
    _, own, robust, _ = closed_form(y)
    # The root of a coverage curve has a relative error of about 1.9 / √bags in the variance.
    assert_moments(batches(fit, "beta")[..., 1:], variance=robust[1], slack=Z * 1.9 / 200**0.5)
    rate = fit.posterior.attrs["learning_rate"]
    assert_moments(batches(fit, "beta"), variance=own / rate, slack=4 / (G * rate))


@pytest.mark.slow
def test_an_integral_that_quadrature_cannot_do_is_refused(rng):
    def mirrored(y):
        u = sample("u", dist.Normal(0, sample("tau", dist.HalfNormal(5))).expand([len(y)]))
        sample("y", dist.Normal(u**2, 0.5), obs=y)

    y = rng.uniform(4, 9, 40)
    with pytest.raises(mgp.ModelError, match=r"\['u'\].*several modes.*multinomial"):
        mgp.bag(mirrored, 4, weights="dirichlet").run(KEY, y)


@pytest.mark.slow
def test_the_longitudinal_example_adds_the_variance_between_patients():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "longitudinal.py"))
    patient, drug, month, score = data = example["simulate"](np.random.default_rng(0))
    fits = example["analyse"](KEY, *data)
    # Generalised least squares at the fitted scales, which partly takes off each patient's mean.
    ratio = np.mean(draws(fits["Bayes"], "spread") / draws(fits["Bayes"], "sigma"))
    table, sizes = np.column_stack([score, month**0, month, drug * month]), np.bincount(patient)
    means = np.stack([np.bincount(patient, x) / sizes for x in table.T], 1)
    table -= (means * (1 - (1 + sizes * ratio**2) ** -0.5)[:, None])[patient]
    beta, own, robust = least_squares(table[:, 1:], table[:, 0], patient)
    assert robust[2, 2] > 3 * own[2, 2]
    for name, fit in fits.items():
        variance = own[2, 2] + robust[2, 2] * (name in ("BayesBag", "bMGP"))
        assert_moments(batches(fit, "effect"), beta[2], variance, slack=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["multinomial", "dirichlet"])
def test_a_variance_at_zero_is_still_exact(weights, rng):
    count, grid = 60, np.linspace(0.001, 3, 1500)
    y = rng.normal(0, 0.9, count)

    def model():
        fn = dist.Normal(sample("mu", dist.Normal(100, 50)), sample("tau", dist.HalfNormal(2)))
        sample("y", dist.Normal(sample("u", fn.expand([count])), 1), obs=100 + y)

    fit = mgp.bag(model, 100, weights=weights).run(KEY)
    is_whole, ones = weights == "multinomial", np.ones(count)
    assert fit.posterior.attrs["quadrature_order"] == 3
    w = (
        rng.multinomial(count, ones / count, 4000)
        if is_whole
        else count * rng.dirichlet(ones, 4000)
    )
    squares, variance = (w @ y**2 - (w @ y) ** 2 / count)[:, None], 1 + grid**2
    log_mass = -squares / variance - (count - 1) * np.log(variance) - grid**2 / 4
    mass = special.softmax(log_mass / 2, 1).mean(0)
    assert_moments(batches(fit, "tau"), mass @ grid, mass @ grid**2 - (mass @ grid) ** 2)


def test_too_many_latents_for_a_unit_are_refused(rng):
    def model(y):
        u = sample("u", dist.Normal(0, sample("tau", dist.HalfNormal())).expand([10, 5]))
        sample("y", dist.Normal(u, 1).to_event(1), obs=y)

    with pytest.raises(mgp.ModelError, match="one unit has 5 of them"):
        mgp.MGP(Parametric(model)).run(KEY, rng.normal(size=(10, 5)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["right", "interval"])
def test_censored_times_have_the_estimates_and_errors_of_lifelines(kind, rng):
    fitter = pytest.importorskip("lifelines").WeibullAFTFitter()
    x = rng.normal(size=500)
    time, last = rng.weibull(1.5, 500) * np.exp(x / 2), rng.exponential(1.5, 500)
    low, lost = np.minimum(time, last), last < time
    high = np.where(lost, np.inf, low + 0.3)

    def model():
        beta = sample("beta", dist.Normal(0, 100).expand([2]))
        fn = dist.Weibull(jnp.exp(beta[0] + beta[1] * x), sample("shape", dist.LogNormal(0, 10)))
        if kind == "right":
            sample("time", dist.RightCensoredDistribution(fn, lost), obs=low)
        else:
            fn = dist.IntervalCensoredDistribution(fn, np.zeros(500), lost)
            sample("time", fn, obs=np.column_stack([low, high]))

    if kind == "right":
        fitter.fit(pd.DataFrame({"x": x, "t": low, "seen": ~lost}), "t", "seen")
    else:
        fitter.fit_interval_censoring(pd.DataFrame({"x": x, "a": low, "b": high}), "a", "b")
    table = fitter.summary.loc["lambda_"].loc[["Intercept", "x"]]
    fit = mgp.MGP(Parametric(model)).run(KEY)
    assert_moments(batches(fit, "beta"), table["coef"], table["se(coef)"] ** 2)


@pytest.mark.slow
def test_survey_weights_give_the_design_based_variance(rng):
    weights = rng.lognormal(0, 0.7, 400)
    y = rng.normal(np.log(weights))

    def model():
        fn = dist.Normal(sample("mu", dist.Normal(0, 100)), 1)
        with numpyro.handlers.scale(scale=weights):
            sample("y", fn, obs=y)

    mean, total = np.average(y, weights=weights), weights.sum()
    variance = 1 / total + np.sum((weights * (y - mean)) ** 2) / total**2
    assert_moments(batches(mgp.bag(Parametric(model)).run(KEY), "mu"), mean, variance, slack=0.03)


@pytest.mark.slow
def test_an_imputed_covariate_stays_in_the_population(rng):
    full = rng.normal(2, 1, 200)
    x, y = np.where(rng.random(200) < 0.3, np.nan, full), rng.normal(full)

    def model(x, y):
        missing = np.flatnonzero(np.isnan(x))
        filled = sample("filled", dist.Normal().expand([len(missing)]).mask(False))
        x = jnp.asarray(x).at[missing].set(filled)
        sample("x", dist.Normal(sample("centre", dist.Normal(0, 100)), 1), obs=x)
        sample("y", dist.Normal(x, 1), obs=y)

    fit = mgp.MGP(Parametric(model), mgp.functionals.mean()).run(KEY, x, y)
    # Where x is missing, y ~ Normal(centre, 2) is all that the row says.
    value, weight = np.where(np.isnan(x), y, x), np.where(np.isnan(x), 0.5, 1)
    centre = np.average(value, weights=weight)
    assert_moments(batches(fit, "centre"), centre, 1 / weight.sum())
    assert_moments(batches(fit, "mean"), np.where(np.isnan(x), (y + centre) / 2, x).mean())
