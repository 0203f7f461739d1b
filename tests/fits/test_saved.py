"""Fits that an earlier release saved."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import KEY, Z, draws
from saved_fits import CASES, FOLDER, Y, method

import numpyro_mgp as mgp


def opened(name):
    return az.from_netcdf(str(FOLDER / f"{name}-0.2.0.nc"))


@pytest.mark.parametrize(("name", "scale"), [("plain", "sigma"), ("hierarchical", "tau")])
def test_every_reader_takes_a_fit_from_0_2_0(name, scale):
    fit, (model, args) = opened(name), CASES[name]
    assert fit.posterior.attrs["format_version"] == 1
    assert fit.posterior["beta"].shape == (4, 40, 2) and "bag" in fit.sample_stats
    np.testing.assert_allclose(fit.observed_data["y"], Y, 1e-6)
    beta = draws(fit, "beta")
    np.testing.assert_allclose(mgp.summary(fit, "beta")["mean"], beta.mean(0))

    table = mgp.calibration(fit)
    assert list(table.index) == ["beta[0]", "beta[1]", scale]
    total = np.hypot(table["model_sd"], table["sampling_sd"])[:2]
    np.testing.assert_allclose(
        total, beta.std(0), 1 / 40 + 1 / 60
    )  # which differ in degrees of freedom
    assert len(mgp.joint_calibration(fit).eigenvalues) == 3
    tightened = draws(mgp.tighten(fit), "beta")
    np.testing.assert_allclose(tightened.mean(0), beta.mean(0), atol=beta.std(0).min() / 10)
    np.testing.assert_array_less(tightened.std(0), beta.std(0))

    assert len(mgp.plot_intervals(fit, "beta").axes) == len(mgp.plot_calibration(fit).axes) == 2
    assert mgp.plot_regions(fit, "beta").get_ylabel() == "beta[1]"
    plt.close("all")

    outcomes = mgp.predict(KEY, model, fit, *args).posterior_predictive["y"].values.reshape(160, -1)
    means = beta[:, :1] + beta[:, 1:] * args[-1]
    if name == "plain":
        noise = (outcomes - means) / draws(fit, scale)[:, None]
        assert np.isfinite(mgp.oob_score(fit)["elpd"]).all()
    else:
        noise = (outcomes - means - draws(fit, scale)[:, None] * draws(fit, "z")[:, args[0]]) / 0.7
    assert abs(np.mean(noise**2) - 1) < Z * np.sqrt(2 / noise.size)


@pytest.mark.parametrize("name", CASES)
def test_a_fit_from_0_2_0_is_extended_or_refused_by_name(name):
    """Its digests hold only for the versions of JAX and NumPyro that traced its model."""
    fit = opened(name)
    try:
        longer = method(name, 44).extend(fit, *CASES[name][1], y=Y)
    except mgp.DataError as error:
        assert "numpyro_mgp 0.2.0, which made it" in str(error)
    else:
        np.testing.assert_array_equal(draws(longer, "beta")[:160], draws(fit, "beta"))
        assert mgp.calibration(longer).index.equals(mgp.calibration(fit).index)
