import numpy as np
import pandas as pd
import polars as pl
import published
import pytest
from helpers import KEY, assert_moments, assert_same_law, batches, draws

import numpyro_mgp as mgp
from numpyro_mgp.engines import Ridge, SparseRegression, SpikeSlab

LADDER = [0.5, 0.1, 0.05, 0.01, 0.005, 0.001, 0.0005]


def data(n, p):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, X[:, :2] @ [2.0, -2.0] + rng.standard_t(4, n)


def conjugate(X, y, variance, noise):
    covariance = np.linalg.inv(X.T @ X / noise**2 + np.eye(X.shape[1]) / variance)
    return covariance @ X.T @ y / noise**2, covariance


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(40, 5), (8, 20)])
def test_the_ridge_limit_is_the_conjugate_posterior(shape):
    X, y = data(*shape)
    fit = mgp.MGP(SparseRegression(Ridge(3), noise_scale=2), num_samples=20_000).run(KEY, X, y)
    mean, covariance = conjugate(X, y, 3, 2)
    white = (batches(fit, "beta") - mean) @ np.linalg.cholesky(np.linalg.inv(covariance))
    assert_moments(white, 0, 1)


def test_bagged_ridge_equals_refits_on_copied_rows():
    X, y = data(25, 3)
    rng = np.random.default_rng(1)
    refits = [conjugate(X[i], y[i], 1, 1) for i in rng.integers(25, size=(2000, 25))]
    reference = np.array([rng.multivariate_normal(*refit, 5) for refit in refits])
    method = mgp.bag(mgp.MGP(SparseRegression(Ridge(1))), 2000, weights="multinomial")
    assert_same_law(batches(method.run(KEY, X, y), "beta"), reference)


def test_the_ladders_are_the_published_ones():
    np.testing.assert_allclose(SpikeSlab(1, 0.0005, 0.1).ladder, LADDER)
    np.testing.assert_allclose(SpikeSlab(9, 0.0005, 0.25).ladder, [1, *LADDER])


@pytest.mark.slow
@pytest.mark.parametrize(("df", "shape"), [(None, (30, 6)), (4, (30, 6)), (4, (20, 32))])
def test_spike_and_slab_has_the_published_law(df, shape):
    X, y = data(*shape)
    mode = published.spike_slab_mode(X, y, 1, 0.1, LADDER, df)
    curvature = published.spike_slab_curvature(mode, 1, 0.0005, 0.1)
    rng = np.random.default_rng(1)
    futures = 2 * rng.normal(size=(100, 15, shape[1]))
    reference = [published.regression_paths(rng, X, mode, curvature, x, 40, df) for x in futures]
    engine = SparseRegression(SpikeSlab(1, 0.0005, 0.1), df, future_scale=2)
    # A start's paths share their future covariates, so each run is one batch.
    method = mgp.MGP(engine, horizon=15, tail=False, num_samples=40)
    ours = [draws(method.run(np.uint32([0, i]), X, y), "beta") for i in range(30)]
    assert_same_law(np.array(ours)[..., :4], np.array(reference)[..., :4])


@pytest.mark.parametrize("df", [None, 4])
def test_the_default_loses_no_variance(df):
    X, y = data(30, 6)
    mode = published.spike_slab_mode(X, y, 1, 0.1, LADDER, df)
    curvature = published.spike_slab_curvature(mode, 1, 0.0005, 0.1)
    covariance = np.linalg.inv((5 / 7 if df else 1) * X.T @ X + np.diag(curvature))
    engine = SparseRegression(SpikeSlab(1, 0.0005, 0.1), df)
    fit = mgp.MGP(engine, num_samples=20_000).run(KEY, X, y)
    assert_moments(batches(fit, "beta"), mode, np.diag(covariance))


def test_frames_name_the_coefficients_and_change_no_draw():
    X, y = data(40, 5)
    method, names = mgp.MGP(SparseRegression(Ridge())), list("abcde")
    expected = draws(method.run(KEY, X, y), "beta")
    for frame in (pd.DataFrame(X, columns=names), pl.DataFrame(X, names)):
        fit = method.run(KEY, frame, y=list(y))
        assert list(fit.posterior["coefficient"]) == names
        np.testing.assert_allclose(draws(fit, "beta"), expected)


@pytest.mark.parametrize(
    ("prior", "shape", "weights"),
    [
        (Ridge(), (40, 5), "bootknife"),
        (Ridge(), (20, 32), "dirichlet"),
        (SpikeSlab(), (20, 32), "bootknife"),
    ],
)
def test_auto_weights_keep_every_row_when_free_coefficients_near_n(prior, shape, weights):
    fit = mgp.bag(mgp.MGP(SparseRegression(prior)), 8).run(KEY, *data(*shape))
    assert fit.posterior.attrs["weights"] == weights


def test_bad_input():
    X, y = data(40, 5)
    with pytest.raises(mgp.DataError, match="one length"):
        mgp.MGP(SparseRegression(Ridge())).run(KEY, X, y[1:])
    with pytest.raises(mgp.DataError, match="below `slab_variance`"):
        SpikeSlab(0.1, 1, 0.5)
    with pytest.raises(mgp.DataError, match="prior"):
        SparseRegression("ridge")
