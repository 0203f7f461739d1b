"""The Gaussian mean and the Bayesian bootstrap, whose laws are known exactly."""

import matplotlib.pyplot as plt
import numpy as np
import published
import pytest
import xarray as xr
from helpers import KEY, assert_moments, assert_same_law, batches, least_squares, regression_data
from scipy.special import polygamma
from scipy.stats import binom

import numpyro_mgp as mgp
from numpyro_mgp import functionals
from numpyro_mgp.engines import BayesianBootstrap, GaussianMean

Y = np.random.default_rng(0).gamma(2, 0.5, 30)
N, MANY = len(Y), {"num_samples": 40_000}


@pytest.mark.parametrize(("horizon", "tail"), [(None, True), (20, False)])
def test_gaussian_mean_has_its_exact_variance(horizon, tail):
    fit = mgp.MGP(GaussianMean(0.5), horizon=horizon, tail=tail, **MANY).run(KEY, Y)
    steps = polygamma(1, N + 1) - (0 if tail else polygamma(1, N + horizon + 1))
    assert_moments(batches(fit, "mean"), Y.mean(), 0.5 * Y.var(ddof=1) * steps)


def test_bagged_gaussian_mean_has_the_published_law():
    method = mgp.MGP(GaussianMean(0.5), horizon=50, tail=False)
    rng = np.random.default_rng(1)
    reference = [published.gaussian_mean(rng, rng.choice(Y, N), 0.5, 5, 50) for _ in range(2000)]
    ours = batches(mgp.bag(method, 2000).run(KEY, list(Y)), "mean")
    assert_same_law(ours, np.array(reference)[..., None])


def test_recorded_paths_spread_as_the_martingale_does(tmp_path):
    method = mgp.MGP(GaussianMean(), horizon=200, tail=False, record_paths=True)
    fit = method.run(KEY, Y)
    paths = fit["paths"]["mean"]
    assert paths.dims == ("chain", "draw", "step")
    np.testing.assert_allclose(paths.sel(step=0), Y.mean())
    np.testing.assert_allclose(paths.sel(step=200), fit.posterior["mean"])
    variances = Y.var(ddof=1) * (polygamma(1, N + 1) - polygamma(1, N + 1 + paths.step.values))
    assert_moments(paths.values.reshape(100, 20, -1)[..., 1:], Y.mean(), variances[1:])
    fit.to_netcdf(tmp_path / "fit.nc")
    assert len(mgp.plot_paths(xr.load_datatree(tmp_path / "fit.nc")).axes[0].lines) == 30
    plt.close("all")
    with pytest.raises(mgp.DataError, match="record_paths"):
        mgp.plot_paths(mgp.MGP(GaussianMean()).run(KEY, Y))


@pytest.mark.parametrize("horizon", [None, 15])
def test_bayesian_bootstrap_of_a_mean(horizon):
    options = {"horizon": horizon, "tail": horizon is None, **MANY}
    fit = mgp.MGP(BayesianBootstrap(), functionals.mean(), **options).run(KEY, Y)
    kept = 1 if horizon is None else horizon / (N + horizon)
    assert_moments(batches(fit, "mean"), Y.mean(), Y.var() / (N + 1) * kept)


def test_bayesian_bootstrap_of_a_quantile_is_binomial():
    fit = mgp.MGP(BayesianBootstrap(), functionals.quantile(0.75), **MANY).run(KEY, Y)
    ranks = np.searchsorted(np.sort(Y), batches(fit, "quantile") - 1e-9)
    law = binom(N - 1, 0.75)
    assert_moments(ranks, law.mean(), law.var())


def test_bayesian_bootstrap_of_least_squares_in_raw_units():
    X, y = regression_data()
    X[:, 1] = 2000 + 10 * X[:, 1]
    loss = functionals.minimizer(lambda b, y, x: (y - x @ b) ** 2, np.zeros(2), "X")
    fit = mgp.MGP(BayesianBootstrap(), [functionals.least_squares(), loss]).run(KEY, X, y)
    beta, _, robust = least_squares(X, y)
    # The sandwich is this posterior's variance to within O(kurtosis / n).
    assert_moments(batches(fit, "least_squares"), beta, np.diag(robust), slack=0.05)
    gap = (batches(fit, "minimizer") - batches(fit, "least_squares")) / np.sqrt(np.diag(robust))
    assert np.abs(gap).max() < 0.05  # the optimiser's stated tolerance


def test_functionals_read_an_engines_predictive():
    wanted = [functionals.mean(name="average"), functionals.quantile(0.8413447)]
    posterior = mgp.MGP(GaussianMean(), wanted).run(KEY, Y).posterior
    np.testing.assert_allclose(posterior["average"], posterior["mean"])
    one_sd = (posterior["quantile"] - posterior["mean"]).values.reshape(100, -1, 1)
    assert_moments(one_sd, Y.std(ddof=1), slack=0.2)
    assert one_sd.var() < 0.02 * posterior["quantile"].var()


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: GaussianMean(0), "kappa"),
        (lambda: mgp.MGP(GaussianMean()).run(KEY, [1.0, np.nan, 2]), "row 1"),
        (lambda: mgp.MGP(GaussianMean()).run(KEY, [3, 3, 3]), "constant"),
        (lambda: mgp.MGP(GaussianMean()).run(KEY, [3]), "two rows"),
        (lambda: mgp.MGP(GaussianMean()).run(KEY, ["a", "b"]), "numbers"),
        (lambda: mgp.MGP(GaussianMean(), tail=False).run(KEY, Y), "horizon"),
        (lambda: mgp.MGP(BayesianBootstrap()).run(KEY, Y), "functional"),
    ],
)
def test_bad_input(run, message):
    with pytest.raises(mgp.DataError, match=message):
        run()
