"""Bands for a fit's curves, and the forest plot."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import Z
from scipy import stats

import numpyro_mgp as mgp
from numpyro_mgp.fits.inference_data import to_inference_data
from numpyro_mgp.jobs.draws import Draws

TIMES = np.linspace(0, 4, 40)
COUNT = 4000


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def fit_of(attrs=None, **posterior):
    labels = {"arm": ["A", "B"], "time": TIMES}, {"survival": ["arm", "time"]}
    return to_inference_data(Draws(posterior, variable_attrs=attrs or {}), 4, *labels)


def curves(rng, spread=0.3):
    rate, power = np.exp(spread * rng.normal(size=(2, COUNT, 2, 1)))
    return np.exp(-((rate * TIMES * [[1], [0.5]]) ** power))


def test_a_line_has_the_band_of_working_and_hotelling(rng):
    angles = np.linspace(0, np.pi, 200)
    fit = fit_of(line=rng.normal(size=(COUNT, 2)) @ [np.cos(angles), np.sin(angles)])
    table = mgp.bands(fit, prob=0.9).loc["line"]
    radius = stats.chi.ppf(0.9, 2)
    error = Z * np.sqrt(0.09 / COUNT) / stats.chi.pdf(radius, 2)
    assert np.mean(table["simultaneous_upper"]) == pytest.approx(radius, abs=error)
    assert np.mean(table["lower"]) == pytest.approx(stats.norm.ppf(0.05), abs=error)


def test_each_curve_has_a_band_that_holds_new_draws_and_stays_in_range(rng):
    table, new = mgp.bands(fit_of(survival=curves(rng)), "survival").loc["survival"], curves(rng)
    for place, (arm, own) in enumerate(table.groupby("group")):
        low, high = own[["simultaneous_lower", "simultaneous_upper"]].values.T
        share = ((low <= new[:, place]) & (new[:, place] <= high)).all(1).mean()
        assert share == pytest.approx(0.9, abs=Z * np.sqrt(2 * 0.09 / COUNT))
        assert (arm, list(own["x"]), low.min(), high.max()) == ("AB"[place], list(TIMES), 0, 1)


def test_one_plot_overlays_the_methods_or_the_curves(rng):
    fits = {"narrow": fit_of(survival=curves(rng, 0.1)), "wide": fit_of(survival=curves(rng))}
    table = mgp.bands(fits)
    figure = mgp.plot_bands(table)
    assert [ax.get_title() for ax in figure.axes] == ["survival, A", "survival, B"]
    medians = table.query("group == 'B'")["median"].unstack("method")
    for line, method in zip(figure.axes[1].lines[::3], fits, strict=True):
        np.testing.assert_array_equal(line.get_xydata().T, [TIMES, medians[method]])
    ax = plt.subplot()
    mgp.plot_bands(mgp.bands(fits["wide"]), 7 * TIMES, ax=ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()][:2] == ["A", "B"]
    assert len(mgp.plot_bands(mgp.bands(fits, coords={"arm": "B"})).axes) == 1
    with pytest.raises(mgp.DataError, match="Choose from the curves"):
        mgp.bands(fit_of(mu=np.zeros(8)), "mu")


def test_a_forest_of_ratios_is_logarithmic_about_one_on_the_users_axes(rng):
    ratio = np.exp(rng.normal([0, 1, np.nan], 0.3, (COUNT, 3)))
    fit = fit_of({"ratio": {"contrast": "ratio"}}, ratio=ratio, difference=np.log(ratio[:, 0]))
    left, right = plt.subplots(1, 2)[1]
    assert mgp.plot_forest(fit, "ratio", ax=left) is left and len(plt.get_fignums()) == 1
    mgp.plot_forest(fit, "difference", ax=right).figure.canvas.draw()
    found = [(ax.get_xscale(), ax.lines[0].get_xdata()[0]) for ax in (left, right)]
    assert found == [("log", 1), ("linear", 0)]
    ends = [segment[:, 0] for segment in left.collections[0].get_segments()]
    np.testing.assert_allclose(ends, np.quantile(ratio[:, :2], [0.025, 0.975], 0).T)
    with pytest.raises(mgp.DataError, match="no logarithm"):
        mgp.plot_forest(fit, log=True)


def test_the_fixed_entries_of_a_cholesky_factor_get_no_row(rng):
    rho = rng.uniform(-1, 1, 8)
    fit = fit_of(L=np.linalg.cholesky(np.eye(2) + rho[:, None, None] * (1 - np.eye(2))))
    assert [x.get_text() for x in mgp.plot_forest(fit).get_yticklabels()] == ["1, 0", "1, 1"]
    assert [ax.get_title() for ax in mgp.plot_intervals(fit).axes] == ["L[1, 0]", "L[1, 1]"]
