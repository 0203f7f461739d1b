"""The fits, as every supported ArviZ reads them."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from helpers import KEY, Z, draws, regression_data
from scipy import stats
from synthetic import compared

import numpyro_mgp as mgp

X, Y = regression_data()
OLD_ARVIZ = az.__version__.startswith("0.")


def test_layout():
    fits = compared()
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


def test_arviz_statistics():
    fits = compared()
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


def test_arviz_plots():
    fits = compared()
    plt.close("all")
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
    plt.close("all")


def test_netcdf_round_trip(tmp_path):
    fits = compared()
    for name, fit in fits.items():
        fit.to_netcdf(path := str(tmp_path / f"{name}.nc"))
        loaded = az.from_netcdf(path)
        for group in ("posterior", "sample_stats", "observed_data"):
            assert loaded[group].identical(fit[group])
        pd.testing.assert_frame_equal(mgp.summary(loaded), mgp.summary(fit))


def masked(y, seen):
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    with numpyro.plate_stack("axis", y.shape), numpyro.handlers.mask(mask=seen):
        numpyro.sample("y", dist.Normal(mu, 1), obs=y)


@pytest.mark.parametrize("shape", [(60,), (20, 3)])
def test_loo_counts_only_the_rows_that_are_not_masked(shape, tmp_path):
    rng = np.random.default_rng(0)
    y, seen = rng.normal(size=shape), rng.random(shape) < 0.6
    fit = mgp.Bayes(masked, log_likelihood=True).run(KEY, np.where(seen, y, np.nan), seen)
    fit.to_netcdf(path := str(tmp_path / "fit.nc"))
    terms = az.from_netcdf(path).log_likelihood["y"]
    expected = stats.norm.logpdf(y[seen], draws(fit, "mu")[:, None])
    np.testing.assert_allclose(terms.values.reshape(expected.shape), expected, 1e-4)
    places = [", ".join(map(str, place)) for place in np.argwhere(seen)]
    assert list(map(str, terms["y_unmasked"].values)) == places

    precision = seen.sum() - 1 + 0.01
    others = (y[seen].sum() - y[seen]) / precision
    exact = stats.norm.logpdf(y[seen], others, np.sqrt(1 + 1 / precision))
    loo = az.loo(fit)
    # The effective number of parameters is 1, and its error is that of a variance.
    error = Z * np.sqrt(2 / az.ess(fit)["mu"].item())
    assert (loo.elpd_loo if OLD_ARVIZ else loo.elpd) == pytest.approx(exact.sum(), abs=error)
    assert loo.se == pytest.approx(exact.std() * np.sqrt(len(exact)), abs=error)
