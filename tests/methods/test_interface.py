"""What users call, on every supported ArviZ."""

import dataclasses

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from helpers import KEY, assert_moments, batches, draws, least_squares, regression, regression_data
from numpyro.infer import NUTS
from scipy import stats

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric
from numpyro_mgp.plots.posterior_plots import density_grid, region_height

X, Y = regression_data()
NAMES = ["intercept", "$ per $1k"]
OLD_ARVIZ = az.__version__.startswith("0.")


def with_deterministic(X, y=None):
    with numpyro.handlers.trace() as trace:
        regression(X, y)
    with numpyro.handlers.scope(prefix="derived"):
        numpyro.deterministic("variance", trace["sigma"]["value"] ** 2)


@pytest.fixture(scope="module")
def fits():
    method = mgp.compare(with_deterministic, log_likelihood=True, coords={"coefficient": NAMES})
    return method.run(KEY, X, y=Y)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_the_four_posteriors_have_their_limiting_variances(fits):
    beta, classical, sandwich = least_squares(X, Y)
    assert list(fits) == ["Bayes", "BayesBag", "MGP", "bMGP"]
    for name, fit in fits.items():
        variance = classical + (name in ("BayesBag", "bMGP")) * sandwich
        assert_moments(batches(fit, "beta"), beta, np.diag(variance), slack=0.02)
    assert fits["bMGP"].posterior.attrs["engine"] == "Parametric"


def test_layout(fits):
    for name, fit in fits.items():
        assert isinstance(fit, az.InferenceData if OLD_ARVIZ else xr.DataTree)
        assert dict(fit.posterior["beta"].sizes) == {"chain": 4, "draw": 500, "coefficient": 2}
        np.testing.assert_allclose(draws(fit, "derived.variance"), draws(fit, "sigma") ** 2, 1e-5)
        assert fit.observed_data["y"].dims == ("row",)
        np.testing.assert_allclose(fit.observed_data["y"], Y, 1e-6)
        assert hasattr(fit, "log_likelihood") == (name in ("Bayes", "MGP"))
    for name in ("BayesBag", "bMGP"):
        bags = fits[name].sample_stats["bag"].values
        np.testing.assert_array_equal(bags, np.arange(400).repeat(5).reshape(4, 500))
    assert {"readapted", "audited", "diverging", "step_size"} < set(fits["BayesBag"].sample_stats)


def test_chains_hold_whole_bags():
    fits = mgp.compare(regression, num_bags=50, draws_per_bag=3).run(KEY, X, y=Y)
    assert {fit.posterior["sigma"].shape for fit in fits.values()} == {(2, 75)}


def test_arviz_statistics(fits):
    for fit in fits.values():
        assert len(az.summary(fit)) == 4
        assert az.rhat(fit)["beta"].max() < 1.05
        assert az.ess(fit)["beta"].min() > 300
    beta, sigma = draws(fits["MGP"], "beta"), draws(fits["MGP"], "sigma")
    expected = stats.norm.logpdf(Y, beta @ X.T, sigma[:, None])
    np.testing.assert_allclose(
        fits["MGP"].log_likelihood["y"].values.reshape(2000, -1), expected, 1e-4
    )
    table = az.compare({name: fits[name] for name in ("Bayes", "MGP")})
    assert table["elpd_diff"].abs().max() < 2
    loo = az.loo(fits["Bayes"])
    assert 2 < (loo.p_loo if OLD_ARVIZ else loo.p) < 10


def test_arviz_plots(fits):
    fit, names = fits["bMGP"], {"var_names": ["sigma", "derived.variance"]}
    if OLD_ARVIZ:
        az.plot_forest(list(fits.values()), model_names=list(fits), **names)
        az.plot_density(fit, **names)
    else:
        az.plot_forest(fits, **names)
        az.plot_dist(fits, **names)
    az.plot_pair(fit, **names)
    az.plot_trace(fit, **names)
    assert len(plt.get_fignums()) == 4


def test_netcdf_round_trip(fits, tmp_path):
    for name, fit in fits.items():
        fit.to_netcdf(path := str(tmp_path / f"{name}.nc"))
        loaded = az.from_netcdf(path)
        for group in ("posterior", "sample_stats", "observed_data"):
            assert loaded[group].identical(fit[group])
        pd.testing.assert_frame_equal(mgp.summary(loaded), mgp.summary(fit))


def test_summary(fits):
    table = mgp.summary(fits, var_names=["beta"])
    assert table.index.names == ["method", "parameter"]
    assert list(table.loc["MGP"].index) == list(az.summary(fits["MGP"], var_names=["beta"]).index)
    slope = draws(fits["bMGP"], "beta")[:, 1]
    row = table.loc["bMGP", f"beta[{NAMES[1]}]"]
    np.testing.assert_allclose(row[["lower", "upper"]], np.quantile(slope, [0.025, 0.975]))
    assert row["width_ratio"] == row["width"] / table.loc[("Bayes", row.name[1]), "width"]
    # The true error comes from whole bags; ArviZ's estimate of it is good to about 15%.
    error = slope.reshape(400, 5).mean(1).std() / 20
    assert row["mcse_mean"] == pytest.approx(error, rel=0.4)
    with pytest.raises(mgp.DataError, match="No fit has"):
        mgp.summary(fits, var_names=["gamma"])


def test_plots_draw_the_intervals_and_keep_labels_as_text(fits):
    figure = mgp.plot_intervals(fits, ["beta"])
    figure.canvas.draw()
    ends = figure.axes[0].collections[0].get_segments()[0][:, 0]
    np.testing.assert_allclose(ends, mgp.summary(fits, "beta").iloc[0][["lower", "upper"]])
    assert figure.axes[1].get_title() == r"beta[\$ per \$1k]"
    ax = mgp.plot_regions(fits, ["beta[intercept]", "sigma"])
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(fits)
    with pytest.raises(mgp.DataError, match="two parameters"):
        mgp.plot_regions(fits)


def test_regions_have_the_area_of_a_gaussians():
    covariance = np.array([[1, 0.6], [0.6, 4]])
    points = np.random.default_rng(0).multivariate_normal([0, 0], covariance, 4000).T
    x, y, density = density_grid(points)
    area = np.sum(density >= region_height(density, 0.95)) * (x[1] - x[0]) * (y[1] - y[0])
    exact = np.pi * stats.chi2.ppf(0.95, 2) * np.sqrt(np.linalg.det(covariance))
    assert area == pytest.approx(exact, rel=0.09)  # four standard errors of the quantile


SMALL = mgp.compare(regression, num_bags=8)


def assert_identical(fits, others):
    for name, fit in fits.items():
        np.testing.assert_array_equal(draws(fit, "beta"), draws(others[name], "beta"))


def test_the_same_key_gives_the_same_draws_and_new_data_compiles_nothing(compilations):
    first = SMALL.run(KEY, X, y=Y)
    assert_identical(first, SMALL.run(jax.random.PRNGKey(0), X, y=Y))
    new_key = jax.random.key(1)
    compilations.clear()
    other = mgp.compare(regression, num_bags=12).run(new_key, X, y=Y + 10)
    assert not compilations
    for name, fit in other.items():
        assert (
            abs(draws(fit, "beta")[:, 0].mean() - draws(first[name], "beta")[:, 0].mean() - 10)
            < 0.3
        )


def test_data_in_a_closure_is_never_stale():
    data = {"y": Y}
    method = mgp.compare(lambda: regression(X, data["y"]), num_bags=8)
    assert_identical(method.run(KEY), SMALL.run(KEY, X, y=Y))
    data["y"] = -Y
    assert_identical(method.run(KEY), SMALL.run(KEY, X, y=-Y))


def test_data_as_users_hold_it_gives_the_same_draws():
    whole, y = np.round(3 * X), np.round(3 * Y)
    expected = SMALL.run(KEY, whole, y=y)
    index = np.arange(len(y))[::-1]
    for X_, y_ in [
        (whole.tolist(), y.tolist()),
        (whole.astype(int), y.astype(int)),
        (pd.DataFrame(whole, index), pd.Series(y, dtype="Int64")),
        (pl.DataFrame(whole), pl.Series(y)),
        (jax.numpy.asarray(whole), jax.numpy.asarray(y)),
    ]:
        assert_identical(SMALL.run(KEY, X_, y=y_), expected)


def test_methods_are_immutable_and_show_progress(capsys):
    with pytest.raises(dataclasses.FrozenInstanceError):
        mgp.Bayes(regression).num_samples = 1
    mgp.bag(NUTS(regression), 8, progress_bar=True).run(KEY, X, y=Y)
    assert "8/8" in capsys.readouterr().err
    mgp.bag(mgp.MGP(Parametric(regression)), 8, progress_bar=False).run(KEY, X, y=Y)
    assert not capsys.readouterr().err


def test_scoped_float64_is_used_and_left_alone():
    def offset(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(1e7, 1e3)), 1), obs=y)

    with pytest.raises(mgp.DataError, match="enable_x64"):
        mgp.Bayes(offset).run(KEY, Y + 1e7)
    with jax.enable_x64():
        fit = mgp.bag(NUTS(offset)).run(KEY, Y + 1e7)
    assert_moments(batches(fit, "mu"), 1e7 + Y.mean(), (1 + Y.var()) / len(Y))
    assert not jax.config.jax_enable_x64
