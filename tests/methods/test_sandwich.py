import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from few_clusters import draw, peer_intervals
from helpers import KEY, Z, draws, least_squares, regression, regression_data
from synthetic import grouped_data, location, random_intercepts

import numpyro_mgp as mgp

X, Y = regression_data()
# With Monte Carlo error removed, what is left is the O(1/n) gap between the posterior's
# curvature and the likelihood's at its peak.
SLACK = 10 / len(Y)


def assert_covariance(values, expected, rtol, df=400):
    """Student's tails raise a variance by 2/df."""
    white = np.linalg.solve(np.linalg.cholesky(expected), values.T)
    excess = np.linalg.eigvalsh(np.atleast_2d(np.cov(white))) - 1
    assert -rtol < excess.min() and excess.max() < rtol + 2 / df


def test_least_squares_in_raw_units():
    design = np.column_stack([X[:, 0], 300 + 100 * X[:, 1]])
    fit = mgp.Sandwich(regression).run(KEY, design, y=Y)
    influence = np.linalg.pinv(design)
    leverage, residuals = np.diag(design @ influence), Y - design @ influence @ Y
    changes = influence * residuals / np.sqrt(1 - leverage)  # those of HC2
    df = 2 * np.sum(changes**2, 1) ** 2 / np.sum(changes**4, 1)
    assert_covariance(draws(fit, "beta"), changes @ changes.T, 2 * SLACK, df.min())
    assert (draws(fit, "sigma") > 0).all()


def test_few_treated_clusters_get_the_jackknife(rng):
    x, groups, _, y = draw(rng, "even", 20, treated=4)
    fit = mgp.Sandwich(regression, groups=groups).run(KEY, np.column_stack([x**0, x]), y=y)
    length = np.ptp(np.quantile(draws(fit, "beta")[:, 1], [0.025, 0.975]))
    # The ends are quantiles of about 1500 effective draws, each with an error of 3.5%.
    expected = np.ptp(peer_intervals(x, groups, y)["jackknife"])
    assert length == pytest.approx(expected, rel=Z * 0.025)


def test_a_loss_gets_the_shape_of_its_data():
    y = np.random.default_rng(0).normal(size=(400, 2)) @ [[1, 1], [0, 3]]
    fit = mgp.Sandwich(location).run(KEY, y)
    assert_covariance(draws(fit, "theta"), np.cov(y.T) / 400, SLACK)


def test_strata_and_blocks():
    y, arm = X[:, 1:], np.arange(400) % 2
    fit = mgp.Sandwich(location, strata=arm).run(KEY, y + 5 * arm[:, None])
    within = np.mean([y[arm == k].var() for k in (0, 1)])
    assert_covariance(draws(fit, "theta"), np.array([[within / 400]]), SLACK)
    series = np.convolve(X[:, 1], np.ones(3), "same")
    fit, centred = (
        mgp.Sandwich(location, block_size=10).run(KEY, series[:, None]),
        series - series.mean(),
    )
    bartlett = sum((1 - abs(k) / 10) * centred @ np.roll(centred, k) for k in range(-9, 10))
    assert_covariance(draws(fit, "theta"), np.array([[bartlett / 400**2]]) * 40 / 39, SLACK, 39)


def test_a_hierarchical_model_gets_the_sandwich_of_its_marginal_likelihood():
    group, x, y = data = grouped_data()
    fit = mgp.Sandwich(random_intercepts, groups="group", num_samples=8000).run(KEY, *data)
    assert set(fit.posterior.data_vars) == {"mu", "slope"}
    whiten = np.kron(np.eye(60), np.linalg.inv(np.linalg.cholesky(np.eye(4) + 1)))
    robust = least_squares(whiten @ np.column_stack([x**0, x]), whiten @ y, group)[2]
    values = np.column_stack([draws(fit, "mu"), draws(fit, "slope")])
    # The posterior covariance enters twice, from about 3000 effective draws.
    assert_covariance(values, robust, Z * 2 * np.sqrt(2 / 3000), 10)


def test_refusals_and_warnings():
    def bounded(y):
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.HalfNormal(50))), obs=y)

    with pytest.raises(mgp.ModelError, match="rest on one"):
        mgp.Sandwich(regression).run(KEY, np.column_stack([X[:, 0], np.arange(400) < 1]), y=Y)
    with pytest.raises(mgp.ModelError, match="support"):
        mgp.Sandwich(bounded).run(KEY, np.abs(Y))
    with pytest.raises(mgp.ModelError, match="zero"):
        mgp.Sandwich(location).run(KEY, X)
    with pytest.warns(mgp.ReliabilityWarning, match="prior is strong for beta"):
        mgp.Sandwich(regression).run(KEY, X * [1, 0.005], y=Y)
