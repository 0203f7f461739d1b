import jax
import numpy as np
import pandas as pd
import polars as pl
import published
import pytest
from helpers import KEY, Z, assert_moments, assert_same_law, batches, draws
from scipy import special, stats

import numpyro_mgp as mgp
from numpyro_mgp.engines import Quantile, QuantileRegression

LEVELS = np.array([0.25, 0.5, 0.9])
N = 120


def storms():
    rng = np.random.default_rng(0)
    year = rng.integers(1981, 2007, N)
    # The second covariate is correlated with the first, which a transposed factor would miss.
    X = np.column_stack([year, year / 10 + rng.normal(size=N) / 2])
    return year, X, 0.4 * year + rng.gamma(2, 5, N)


YEAR, X, Y = storms()


def standardised(values):
    return (values - values.mean()) / values.std()


def limiting_variance(level, n, c):
    """Σ K_i(u, u)/(i + 1)², with the bivariate normal CDF on its diagonal by Owen's T."""
    i = np.arange(n + 1, 2_000_000)[:, None]
    r = 1 - c / np.sqrt(i)
    joint = level - 2 * special.owens_t(special.ndtri(level), np.sqrt((1 - r) / (1 + r)))
    return np.sum((joint - level**2) / (i + 1) ** 2, 0)


@pytest.mark.slow
@pytest.mark.parametrize("exact_steps", [0, 100])
def test_the_limit_has_the_full_variance_and_the_right_factor(exact_steps):
    engine = QuantileRegression(LEVELS, bandwidth=0.6, exact_steps=exact_steps)
    fit = mgp.MGP(engine, num_samples=20_000).run(KEY, X, Y)
    design = np.insert(X, 0, 1, 1)
    residual = np.var(Y - design @ np.linalg.lstsq(design, Y)[0])
    spread = 12 * residual * np.diag(np.linalg.inv(design.T @ design / N))
    assert_moments(
        batches(fit, "beta"), variance=np.outer(limiting_variance(LEVELS, N, 0.6), spread)
    )


@pytest.mark.slow
@pytest.mark.parametrize("columns", [0, 1])
def test_published_settings_have_the_published_law(columns):
    x, y, rng = standardised(YEAR), standardised(Y), np.random.default_rng(1)
    design = np.column_stack([np.ones(N), x])[:, : columns + 1]
    curve, a, c = published.quantile_fit(rng, design, y, 4000, [0.7])
    paths = np.asarray(published.quantile_paths(KEY, design, curve, a, c, 2000, 400))
    paths = paths if columns else np.sort(paths)
    reference = paths[..., np.round(200 * LEVELS).astype(int) - 1].swapaxes(1, 2)
    options = {"num_permutations": 4000, "bandwidth": 0.7}
    if columns:
        engine, data, name = (
            QuantileRegression(LEVELS, start="quartiles", **options),
            (x, y),
            "beta",
        )
    else:
        engine, data, name = Quantile(LEVELS, start="range", **options), (y,), "Q"
    fit = mgp.MGP(engine, horizon=400, tail=False).run(KEY, *data)
    assert_same_law(batches(fit, name), reference.reshape(100, 20, -1))


@pytest.mark.slow
def test_tuning_picks_the_published_bandwidth():
    y = standardised(Y)
    _, _, c = published.quantile_fit(np.random.default_rng(1), np.ones((N, 1)), y, 200)
    fit = mgp.MGP(Quantile(0.5, start="range", num_permutations=200), num_samples=4).run(KEY, y)
    # Other orderings can move the top of a flat score by a step of the grid.
    assert abs(fit.sample_stats["bandwidth"].values[0, 0] - c) < 0.051


def test_the_fit_does_not_depend_on_the_key():
    method = mgp.MGP(QuantileRegression(LEVELS))
    fits = np.array([draws(method.run(jax.random.key(i), X, Y), "beta") for i in range(12)])
    assert (fits.mean(1).std(0, ddof=1) < fits.std(1).mean(0) / 4).all()


def test_the_fit_does_not_follow_the_maximum():
    moved = np.where(Y.max() == Y, Y.max() + 3 * Y.std(), Y)
    before, after = (draws(mgp.MGP(Quantile(0.75)).run(KEY, y), "Q") for y in (Y, moved))
    assert abs(after.mean() - before.mean()) < before.std() / 2


@pytest.mark.slow
def test_large_samples_find_the_true_quantile_lines():
    rng = np.random.default_rng(2)
    x = rng.uniform(0, 4, 4000)
    fit = mgp.bag(mgp.MGP(QuantileRegression(LEVELS)), 24).run(
        KEY, x, (1 + x) * rng.gamma(2, 1, len(x))
    )
    beta = draws(fit, "beta")
    assert (np.abs(beta.mean(0) - stats.gamma(2).ppf(LEVELS)[:, None]) < Z * beta.std(0)).all()


def test_units_and_containers_change_nothing():
    method = mgp.MGP(QuantileRegression(LEVELS))
    raw = draws(method.run(KEY, X, Y), "beta")
    columns = {"year": YEAR.tolist(), "other": X[:, 1]}
    for frame in (pd.DataFrame(columns), pl.DataFrame(columns)):
        fit = method.run(KEY, frame, pd.Series(Y))
        assert list(fit.posterior["coefficient"]) == ["intercept", "year", "other"]
        np.testing.assert_allclose(draws(fit, "beta"), raw)
    scaled = draws(method.run(KEY, (X - X.mean(0)) / X.std(0), Y / 1e6), "beta")
    gap = scaled[..., 1:] * 1e6 / X.std(0) - raw[..., 1:]
    assert (np.abs(gap) < 0.01 * raw[..., 1:].std(0)).all()


def test_predicted_quantiles_never_cross():
    fit = mgp.MGP(QuantileRegression(LEVELS)).run(KEY, X, Y)
    rows = np.array([X.mean(0), [2500, 0]])
    lines = np.insert(rows, 0, 1, 1) @ fit.posterior["beta"].values.swapaxes(-1, -2)
    predicted = QuantileRegression.predict(fit, rows).values
    assert (np.diff(lines) < 0).any() and (np.diff(predicted) >= 0).all()
    np.testing.assert_allclose(predicted[:, :, 0], lines[:, :, 0])


@pytest.mark.slow
def test_a_functional_sees_the_same_curve():
    fit = mgp.MGP(Quantile(0.5), mgp.functionals.quantile(0.5)).run(KEY, Y)
    assert np.mean((draws(fit, "Q")[:, 0] - draws(fit, "quantile")) ** 2) < 0.02 * np.var(
        draws(fit, "Q")
    )


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: Quantile([0.5, 1]), "levels"),
        (lambda: Quantile(0.5, start="mean"), "start"),
        (lambda: mgp.MGP(QuantileRegression(0.5)).run(KEY, np.insert(X, 0, 1, 1), Y), "constant"),
        (lambda: mgp.MGP(QuantileRegression(0.5)).run(KEY, X[:3], Y[:3]), "more rows"),
        (lambda: mgp.MGP(QuantileRegression(0.5)).run(KEY, X, X[:, 0]), "exactly"),
    ],
)
def test_bad_input(run, message):
    with pytest.raises(mgp.DataError, match=message):
        run()
