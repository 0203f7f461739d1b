import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from helpers import KEY, assert_moments, regression, regression_data
from numpyro.infer import MCMC, NUTS
from synthetic import conjugate, conjugate_fit, fit_of, linear

import numpyro_mgp as mgp

X, Y = regression_data()


def predicted(result, group, name="y"):
    return result[group][name].values.reshape(100, 20, -1)


@pytest.mark.parametrize(("rows", "group"), [(6, "posterior_predictive"), (3, "predictions")])
def test_draws_have_the_conjugate_predictive(rows, group):
    mean, covariance = conjugate(X[:6], Y[:6])
    result = mgp.predict(KEY, linear, conjugate_fit(X[:6], Y[:6]), X[:rows])
    variance = np.diag(X[:rows] @ covariance @ X[:rows].T)
    assert_moments(predicted(result, group), X[:rows] @ mean, 1 + variance)
    if group == "predictions":
        assert_moments(predicted(result, group, "mu"), X[:rows] @ mean, variance)


def test_all_four_posteriors_give_predictive_checks():
    frame = pd.DataFrame(X, columns=["one", "dose"])
    for fit in mgp.compare(regression, num_bags=20).run(KEY, frame, y=Y).values():
        result = mgp.predict(KEY, regression, fit, frame, y=Y)
        assert not np.isin(result["posterior_predictive"]["y"][0, 0], Y.astype(np.float32)).all()
        np.testing.assert_allclose(result["observed_data"]["y"], Y, 1e-6)
    (az.plot_ppc if az.__version__.startswith("0.") else az.plot_ppc_dist)(result)
    plt.close("all")
    # As many rows, but other ones; and the same ones with their columns in another order.
    new = mgp.predict(KEY, regression, fit, frame + 1)
    assert "predictions" in new and "observed_data" not in new
    swapped = mgp.predict(
        KEY, regression, fit, pl.DataFrame({"dose": X[:, 1] + 1, "one": X[:, 0] + 1})
    )
    np.testing.assert_allclose(swapped["predictions"]["y"], new["predictions"]["y"], atol=1e-5)
    with pytest.raises(mgp.DataError, match="columns"):
        mgp.predict(KEY, regression, fit, frame.rename(columns={"dose": "age"}))


@pytest.mark.slow
def test_a_plain_numpyro_fit_of_a_conditioned_model():
    def model(n):
        rate = numpyro.sample("rate", dist.Gamma(1, 1))
        with numpyro.plate("row", n):
            numpyro.sample("y", dist.Poisson(rate))

    conditioned = numpyro.handlers.condition(model, {"y": np.array([7, 9, 12])})
    mcmc = MCMC(NUTS(conditioned), num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(KEY, 3)
    result = mgp.predict(KEY, conditioned, az.from_numpyro(mcmc), 3)
    assert_moments(predicted(result, "posterior_predictive"), 29 / 4, 29 / 4 + 29 / 16)


def standardised(X, y=None):
    linear((X - X.mean(0)) / (X.std(0) + 1), y)


def by_level(level, y=None):
    beta = numpyro.sample("beta", dist.Normal(jnp.zeros(2), 1))
    numpyro.sample("y", dist.Normal(beta[level], 1), obs=y)


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (linear, np.ones((5, 3)), r"shape \(3,\)"),
        (linear, np.array([[1, 2], [1, np.nan]]), "NaN"),
        (linear, X[:0], "no rows"),
        (regression, X[:5], "no draws of site 'sigma'"),
        (by_level, np.array([0, 1, 2, 1]), "length 2 with 2"),
        (by_level, np.array([0, 1, -1, 1]), "negative codes"),
        (by_level, np.array([-1]), "negative codes"),
        (standardised, X[:5], "depends on the other rows"),
        (standardised, X[:1], "depends on the other rows"),
        (standardised, np.arange(10).reshape(5, 2), "depends on the other rows"),
    ],
)
def test_rows_that_would_get_a_wrong_prediction_are_refused(model, rows, message):
    with pytest.raises(ValueError, match=message):
        mgp.predict(KEY, model, fit_of({"beta": np.ones((8, 2))}), rows)


def test_a_deliberate_fill_is_accepted():
    def model(level, y=None):
        beta = numpyro.sample("beta", dist.Normal(jnp.zeros(2), 1))
        numpyro.sample("y", dist.Normal(beta.at[level].get(mode="fill", fill_value=0), 1e-6), obs=y)

    found = mgp.predict(KEY, model, fit_of({"beta": [[3, 4]]}), np.array([1, 7]))["predictions"]
    np.testing.assert_allclose(found["y"][0, 0], [4, 0], atol=1e-4)


@pytest.mark.parametrize(
    "init",
    [
        lambda: lambda key: {"w": 1 + jax.random.uniform(key)},
        pytest.param(lambda: {"w": np.random.default_rng().uniform(1, 2)}, marks=pytest.mark.slow),
    ],
)
def test_a_random_param_keeps_its_fitted_value(init, tmp_path):
    def model(x, y=None):
        slope = numpyro.sample("b", dist.Normal(0, 10)) * numpyro.param("layer", init())["w"]
        numpyro.sample("y", dist.Normal(slope * x, 0.01), obs=y)

    effect = mgp.functionals.average_effect({"x": 1.0}, {"x": 0.0})
    y = np.random.default_rng(1).normal(2 * X[:, 1], 0.01)
    fit = mgp.MGP(mgp.engines.Parametric(model), effect).run(KEY, X[:, 1], y)
    np.testing.assert_allclose(fit.posterior["average_effect"], 2, atol=0.01)
    fit.to_netcdf(tmp_path / "fit.nc")
    found = mgp.predict(KEY, model, az.from_netcdf(tmp_path / "fit.nc"), np.array([10.0]))
    np.testing.assert_allclose(found["predictions"]["y"], 20, atol=0.1)


def test_a_fit_in_float64_predicts_in_float64():
    def model(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()) + x, 1), obs=y)

    fit = fit_of({"a": [1e9 + 0.25] * 4})
    fit.posterior.attrs["precision"] = "float64"
    assert mgp.predict(KEY, model, fit, X[:5, 1])["predictions"]["y"].dtype == np.float64
    y = 1e9 + 0.25 + X[:19, 1] + np.linspace(0.1, 1.9, 19)
    sets = mgp.SplitConformal(model, fit).calibrate(X[:19, 1], y).predict(np.zeros(2))
    np.testing.assert_array_equal(sets.contains(1e9 + np.array([2, 2.1])), [True, False])
    np.testing.assert_allclose(sets.upper - 1e9, 2.05, atol=0.01)
