import tracemalloc

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from helpers import KEY, draws
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import NAMES, bagged_fit, compared, fallen_back

import numpyro_mgp as mgp
from numpyro_mgp.fits.inference_data import to_inference_data
from numpyro_mgp.jobs.draws import Draws


def test_summary():
    fits = compared()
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


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([1, 2, 4]), st.integers(10, 301))
def test_monte_carlo_errors_are_those_of_arviz(seed, chains, length):
    rng = np.random.default_rng(seed)
    values = rng.standard_t(5, (length, chains, 6))
    for t in range(1, length):
        values[t] += [0, -0.6, 0.5, 0.98, 0.3, 0] * values[t - 1]
    values[..., 4] = values[..., 4].round()  # ties
    values[..., 5] += 1e4 + np.arange(chains)  # chains that disagree
    fit = to_inference_data(Draws({"x": np.concatenate(values.swapaxes(0, 1))}), chains, None, None)
    table, flat = mgp.summary(fit, prob=0.87), draws(fit, "x")
    expected = {
        "mean": flat.mean(0),
        "sd": flat.std(0, ddof=1),
        "upper": np.quantile(flat, 0.935, axis=0),
        "mcse_mean": az.mcse(fit, method="mean")["x"],
        "mcse_sd": az.mcse(fit, method="sd")["x"],
        "mcse_lower": az.mcse(fit, method="quantile", prob=(1 - 0.87) / 2)["x"],
        "ess_bulk": az.ess(fit)["x"],
    }
    for name, column in expected.items():
        np.testing.assert_allclose(table[name], column, 1e-3, err_msg=name)


@pytest.mark.filterwarnings("error")
def test_constant_missing_and_few_draws():
    x = np.column_stack([np.full(40, 0.1), np.arange(40.0), np.arange(40.0)])
    x[3, 1:] = np.nan, np.inf
    fit = to_inference_data(Draws({"x": x, "flag": x[:, 2] > 20}), 2, None, None)
    table = mgp.summary(fit).loc["posterior"]
    np.testing.assert_allclose(table.loc["x[0]", ["sd", "width", "ess_bulk"]], [0, 0, 40], 0, 1e-15)
    assert table.loc["x[1]"].isna().all() and table.loc["x[2]", "mean"] == np.inf
    assert table.loc["flag", "mean"] == 0.5
    assert mgp.summary(fit.isel(draw=slice(3)))["ess_bulk"].isna().all()


def test_copies_are_marked_after_a_fallback():
    table = mgp.summary(fallen_back(), "beta")
    assert set(table.loc["MGP"]["note"]) == {"PosteriorPredictive: a copy of Bayes"}
    assert set(table.loc["bMGP"]["note"]) == {"PosteriorPredictive: a copy of BayesBag"}
    assert set(table.loc[["Bayes", "BayesBag"], "note"]) == {""}
    assert "note" not in mgp.summary(compared())


@pytest.mark.slow
def test_a_fit_with_a_large_deterministic_site_is_saved_and_calibrated(tmp_path):
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        numpyro.deterministic("large", mu + np.arange(50_000) % 3)
        numpyro.sample("y", dist.Normal(mu, 20), obs=y)

    fit = mgp.bag(model, 100).run(KEY, np.random.default_rng(0).normal(size=100))
    fit.to_netcdf(path := str(tmp_path / "fit.nc"))
    table = mgp.calibration(az.from_netcdf(path), coords={"large_dim_0": [0, 49_999]})
    assert len(table) == 3 and "safe" not in set(table["verdict"])


@pytest.mark.slow
@pytest.mark.parametrize("read", [mgp.summary, mgp.calibration])
def test_a_large_site_is_read_without_a_copy(read):
    fit = bagged_fit(np.eye(1), np.eye(1), 400, 5)
    scales = np.linspace(1, 2, 50_000, dtype=np.float32)
    values = fit.posterior["theta"].values.astype("f4") * scales
    fit.posterior["large"] = xr.DataArray(values, dims=["chain", "draw", "row"])
    tracemalloc.start()
    table = read(fit)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < fit.posterior["large"].nbytes
    sd = table.filter(regex="^(model_)?sd$").values.ravel()
    np.testing.assert_allclose(sd[1:], sd[0] * scales, 1e-4)
