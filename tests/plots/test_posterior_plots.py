import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats
from synthetic import compared, fallen_back

import numpyro_mgp as mgp
from numpyro_mgp.plots.posterior_plots import density_grid, region_height


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_plots_draw_the_intervals_and_keep_labels_as_text():
    fits = compared()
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


def test_copies_are_labelled_after_a_fallback():
    fits = fallen_back()
    legend = mgp.plot_regions(fits, ["beta[intercept]", "sigma"]).get_legend()
    for texts in mgp.plot_intervals(fits, "sigma").axes[0].get_yticklabels(), legend.get_texts():
        assert [text.get_text() for text in texts] == [
            "Bayes",
            "BayesBag",
            "MGP\n(PosteriorPredictive: a copy of Bayes)",
            "bMGP\n(PosteriorPredictive: a copy of BayesBag)",
        ]
