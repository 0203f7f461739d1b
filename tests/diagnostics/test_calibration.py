import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, Z, least_squares, regression, regression_data
from numpyro.infer import NUTS
from scipy import stats
from synthetic import bagged_fit, location

import numpyro_mgp as mgp
from numpyro_mgp.engines import GaussianMean, Parametric
from numpyro_mgp.fits.basis import Basis

X, Y = regression_data()


def assert_variances(table, model, sampling, num_bags, slack=0.0):
    """Both errors are those of the fewest effective draws that the estimator uses."""
    within = Z * np.sqrt(1 / num_bags) + slack
    np.testing.assert_allclose(table["model_sd"] ** 2, model, within)
    bound = np.hypot(within * model, (Z * np.sqrt(2 / num_bags) + slack) * (sampling + model))
    np.testing.assert_array_less(np.abs(table["sampling_sd"] ** 2 - sampling), bound)


@pytest.mark.slow
@pytest.mark.parametrize("method", [NUTS(regression), mgp.MGP(Parametric(regression))])
def test_the_two_sds_are_the_classical_and_the_robust_errors(method, tmp_path):
    fit = mgp.bag(method, 1200).run(KEY, X, y=Y)
    table = mgp.calibration(fit, "beta")
    _, classical, robust = least_squares(X, Y)
    assert_variances(table, np.diag(classical), np.diag(robust), 1200)
    assert table["verdict"]["beta[1]"] == "too narrow"
    fit.to_netcdf(tmp_path / "fit.nc")
    assert mgp.calibration(az.from_netcdf(tmp_path / "fit.nc"), "beta").equals(table)
    assert len(mgp.plot_calibration(fit).axes) == 2
    plt.close("all")


@pytest.mark.parametrize("size", [None, 100])
def test_a_unit_variance_model_of_data_with_variance_four(size):
    y = 2 * stats.norm.ppf((np.arange(400) + 0.5) / 400)
    fit = mgp.bag(mgp.MGP(GaussianMean(0.25)), 4000, size=size).run(KEY, y)
    table = mgp.calibration(fit)
    assert_variances(table, 1 / 400, 4 / 400, 4000, slack=0.01)
    row, ratio_error = table.loc["mean"], Z * np.sqrt(2.5 / 4000)
    assert row["mismatch"] == pytest.approx(0.6, abs=0.32 * ratio_error)
    assert row["coverage"] == pytest.approx(0.673, abs=0.24 * ratio_error)
    assert row["bootstrap_size"] == pytest.approx(500, abs=100 * ratio_error)


@pytest.mark.parametrize(("rho", "count"), [(-0.3, 5), (0.5, 5), (0.7, 5), (0.9, 30)])
def test_autocorrelation_within_bags_biases_nothing(rho, count):
    fit = bagged_fit(np.eye(2), np.diag([0.5, 3]), 20_000, count, rho)
    # Extrapolating to the end of the decay multiplies the error by about this much.
    slack = Z / 20_000**0.5 * 2 * abs(rho) ** (count / 2) / (1 - abs(rho) ** (count / 2))
    assert_variances(mgp.calibration(fit), 1, np.array([0.5, 3]), 20_000, slack)


@pytest.mark.slow
def test_the_verdict_does_not_depend_on_the_key(rng):
    x = rng.normal(size=2000)
    noise, design = rng.normal(size=2000), np.column_stack([x**0, x])
    method = mgp.bag(mgp.MGP(Parametric(regression)))
    # The second design's slope has a sandwich variance of 1.6 times the model's.
    for y, verdict in (noise, "safe"), (noise * np.sqrt(0.7 + 0.3 * x**2), "too narrow"):
        fits = [method.run(key, design, y=y) for key in jax.random.split(KEY, 5)]
        rows = pd.DataFrame([mgp.calibration(fit).loc["beta[1]"] for fit in fits])
        assert set(rows["verdict"]) == {verdict} and np.ptp(rows["coverage"]) < 0.01
        _, classical, robust = least_squares(design, y)
        np.testing.assert_allclose(rows["sampling_sd"], robust[1, 1] ** 0.5, 0.03)
        np.testing.assert_allclose(rows["model_sd"], classical[1, 1] ** 0.5, 0.01)


def test_a_chain_that_barely_moves_is_refused():
    with pytest.raises(mgp.DataError, match="draws_per_bag"):
        mgp.calibration(bagged_fit(np.eye(1), np.eye(1), 4000, 5, 0.95))


def test_the_monte_carlo_interval_covers():
    table = mgp.calibration(bagged_fit(np.eye(300), 2 * np.eye(300), 400, 5, 0.3))
    truth = 2 * stats.norm.cdf(1.96 / 2**0.5) - 1
    share = np.mean((table["coverage_low"] < truth) & (truth < table["coverage_high"]))
    assert abs(share - 0.95) < Z * np.sqrt(0.95 * 0.05 / 300)


@pytest.mark.slow
def test_the_shape_of_two_unequal_variances():
    y = np.random.default_rng(0).normal(size=(400, 2))
    y = (y - y.mean(0)) @ np.linalg.inv(np.linalg.cholesky(np.cov(y.T))).T * [1, 3]
    joint = mgp.joint_calibration(mgp.bag(NUTS(location), 2000).run(KEY, y))
    error = Z * np.sqrt(4 / 2000)
    np.testing.assert_allclose(joint.eigenvalues, [9, 1], 1.5 * error)
    assert joint.coverage[0.95] == pytest.approx(0.534, abs=0.27 * error)
    exact = joint.from_eigenvalues(0.168 * np.array([9, 1])).coverage[[0.5, 0.8, 0.9, 0.95, 0.99]]
    np.testing.assert_allclose(exact, [0.625, 0.843, 0.913, 0.950, 0.986], atol=0.003)


def known_noise(y, prior_sd, noise):
    with numpyro.plate("arm", len(prior_sd)):
        mu = numpyro.sample("mu", dist.Normal(0, prior_sd))
    numpyro.deterministic("sum", mu.sum())
    numpyro.sample("y", dist.Normal(mu, noise).to_event(1), obs=y)


def standard_columns(count):
    y = np.random.default_rng(0).normal(size=(200, count))
    return (y - y.mean(0)) / y.std(0)


@pytest.mark.slow
def test_only_a_parameters_own_prior_explains_its_small_sampling_variance(tmp_path):
    prior_sd, noise = np.array([10, 0.02, 10, 0.1]), np.array([1.5, 1, 8, 1])
    fit = mgp.bag(NUTS(known_noise), 1000).run(KEY, standard_columns(4), prior_sd, noise)
    fit.to_netcdf(tmp_path / "fit.nc")
    table = mgp.calibration(fit := az.from_netcdf(tmp_path / "fit.nc"))
    assert list(table["verdict"]) == ["safe", "safe", "check the unit", "safe", "check the unit"]
    # Each is the data's share of the precision, less the square of the prior's pull.
    exact = 1 / (1 + noise**2 / prior_sd**2 / 200)
    basis = Basis.of(fit)
    ratios = basis.jackknife.contrasts(basis.axes).expected
    np.testing.assert_allclose(ratios, exact, atol=Z**2 / 400)
    assert (
        mgp.calibration(fit, "mu", coords={"arm": [2, 1]})
        .round(9)
        .equals(table.iloc[[2, 1]].round(9))
    )
    legend = mgp.plot_calibration(fit).axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["safe", "check the unit"]
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize(("count", "size"), [(2, None), (2, 50), (66, None)])
def test_strata_explain_only_the_variance_that_lies_between_them(count, size):
    strata = np.arange(200) % count
    y = 0.1 * standard_columns(2) + np.outer(2 * (strata % 2) - 1, [1, 0])
    method = mgp.bag(NUTS(known_noise), 1000, strata=strata, size=size)
    table = mgp.calibration(method.run(KEY, y, np.full(2, 10.0), 1.0), "mu")
    assert list(table["verdict"]) == ["safe", "check the unit"]


def test_the_months_of_a_panel_are_not_a_safe_unit():
    rng = np.random.default_rng(0)
    y = rng.normal(size=200) + 0.2 * rng.normal(size=(12, 200))
    month, X = np.arange(2400) // 200, np.tile(rng.normal(size=200), 12)[:, None]
    fit = mgp.bag(NUTS(regression), groups=month).run(KEY, X, y=y.ravel())
    assert mgp.calibration(fit)["verdict"]["beta[0]"] == "check the unit"


def test_two_way_clusters_do_not_condemn_a_right_model():
    y, (a, b) = np.random.default_rng(0).normal(size=(2, 900, 1)), np.indices((30, 30))
    method = mgp.bag(NUTS(known_noise), groups=[a.ravel(), 30 + b.ravel()], log_likelihood=True)
    shared, cells = 3 * y[1, a.ravel()], y[0].reshape(30, 30)
    # Each way's means vary by exactly what the rows' noise gives them, so Σ₀ is thrice the truth.
    for axis in 0, 1:
        means = cells.mean(axis, keepdims=True) - cells.mean()
        cells += means * (30**-0.5 / means.std(ddof=1) - 1)
    fits = [method.run(KEY, y[0] + extra, np.full(1, 10.0), 1.0) for extra in (0, shared)]
    verdicts = [mgp.calibration(fit)["verdict"]["mu[0]"] for fit in fits]
    assert verdicts[0] in ("safe", "unclear") and verdicts[1] == "too narrow"
    # The bags count that noise three times, and the estimate of Σ₀ once.
    assert mgp.calibration(fits[0])["sampling_sd"]["mu[0]"] == pytest.approx(1 / 30, rel=0.15)
    with pytest.raises(mgp.DataError, match="other cluster"):
        mgp.oob_score(fits[0])


def test_a_fit_that_records_no_more_is_judged_as_a_whole():
    fit = bagged_fit(np.eye(2), np.diag([0.02, 0.5]), 2000, 5)
    assert list(mgp.calibration(fit)["verdict"]) == ["check the unit", "safe"]
    for explanation in {"prior_share": 0.9}, {"prior_share": 0.0, "num_strata": 2}:
        fit.posterior.attrs.update(explanation)
        assert set(mgp.calibration(fit)["verdict"]) == {"safe"}


def test_fits_that_hold_no_answer_are_refused():
    method = mgp.MGP(GaussianMean())
    bagged = mgp.bag(method).run(KEY, Y)
    for fit, message in [
        (method.run(KEY, Y), "mgp.bag"),
        (mgp.tighten(bagged), "mgp.bag"),
        ({"bMGP": bagged}, "one bagged fit"),
        (bagged.isel(draw=slice(100)), "sliced"),
        (mgp.bag(method, 400, 1).run(KEY, Y), "too few"),
    ]:
        with pytest.raises(mgp.DataError, match=message):
            mgp.calibration(fit)
