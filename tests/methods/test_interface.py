"""What users call, on every supported ArviZ."""

import dataclasses

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from helpers import KEY, assert_moments, batches, draws, least_squares, regression, regression_data
from numpyro.infer import NUTS
from synthetic import compared

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric

X, Y = regression_data()


def test_the_four_posteriors_have_their_limiting_variances():
    fits = compared()
    beta, classical, sandwich = least_squares(X, Y)
    assert list(fits) == ["Bayes", "BayesBag", "MGP", "bMGP"]
    for name, fit in fits.items():
        variance = classical + (name in ("BayesBag", "bMGP")) * sandwich
        assert_moments(batches(fit, "beta"), beta, np.diag(variance), slack=0.02)
    assert fits["bMGP"].posterior.attrs["engine"] == "Parametric"


def test_chains_hold_whole_bags():
    fits = mgp.compare(regression, num_bags=50, draws_per_bag=3).run(KEY, X, y=Y)
    assert {fit.posterior["sigma"].shape for fit in fits.values()} == {(2, 75)}


SMALL = mgp.compare(regression, num_bags=8)


def assert_identical(fits, others):
    for name, fit in fits.items():
        np.testing.assert_array_equal(draws(fit, "beta"), draws(others[name], "beta"))


def test_the_same_key_gives_the_same_draws_and_new_data_compiles_nothing(compilations):
    first = SMALL.run(KEY, X, y=Y)
    assert_identical(first, SMALL.run(jax.random.PRNGKey(0), X, y=Y))
    new_key = jax.random.key(1)
    compilations.clear()
    other = mgp.compare(regression, num_bags=12).run(new_key, X, y=Y + 10)
    assert not compilations
    for name, fit in other.items():
        assert (
            abs(draws(fit, "beta")[:, 0].mean() - draws(first[name], "beta")[:, 0].mean() - 10)
            < 0.3
        )


def test_data_in_a_closure_is_never_stale():
    data = {"y": Y}
    method = mgp.compare(lambda: regression(X, data["y"]), num_bags=8)
    assert_identical(method.run(KEY), SMALL.run(KEY, X, y=Y))
    data["y"] = -Y
    assert_identical(method.run(KEY), SMALL.run(KEY, X, y=-Y))


@pytest.mark.slow
def test_data_as_users_hold_it_gives_the_same_draws():
    whole, y = np.round(3 * X), np.round(3 * Y)
    expected = SMALL.run(KEY, whole, y=y)
    index = np.arange(len(y))[::-1]
    for X_, y_ in [
        (whole.tolist(), y.tolist()),
        (whole.astype(int), y.astype(int)),
        (pd.DataFrame(whole, index), pd.Series(y, dtype="Int64")),
        (pl.DataFrame(whole), pl.Series(y)),
        (jax.numpy.asarray(whole), jax.numpy.asarray(y)),
    ]:
        assert_identical(SMALL.run(KEY, X_, y=y_), expected)


def test_methods_are_immutable_and_show_progress(capsys):
    with pytest.raises(dataclasses.FrozenInstanceError):
        mgp.Bayes(regression).num_samples = 1
    mgp.bag(NUTS(regression), 8, progress_bar=True).run(KEY, X, y=Y)
    assert "8/8" in capsys.readouterr().err
    mgp.bag(mgp.MGP(Parametric(regression)), 8, progress_bar=False).run(KEY, X, y=Y)
    assert not capsys.readouterr().err


def test_scoped_float64_is_used_and_left_alone():
    def offset(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(1e7, 1e3)), 1), obs=y)

    moved = mgp.Bayes(offset).run(KEY, Y + 1e7)
    assert moved.posterior.attrs["precision"] == "float64"
    assert_moments(batches(moved, "mu"), 1e7 + Y.mean(), 1 / len(Y))
    with jax.enable_x64():
        fit = mgp.bag(NUTS(offset)).run(KEY, Y + 1e7)
    assert_moments(batches(fit, "mu"), 1e7 + Y.mean(), (1 + Y.var()) / len(Y))
    assert not jax.config.jax_enable_x64
