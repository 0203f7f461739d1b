"""A user's own finished ``MCMC``, as a fit and as a method."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import KEY, assert_moments, batches, draws, least_squares, regression, regression_data
from numpyro.infer import MCMC, NUTS

import numpyro_mgp as mgp

X, Y = regression_data()


@pytest.fixture(scope="module")
def mcmc():
    options = {"num_chains": 2, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(NUTS(regression), num_warmup=100, num_samples=150, **options)
    mcmc.run(KEY, X, y=Y)
    return mcmc


@pytest.mark.slow
def test_it_is_a_fit(mcmc):
    beta = np.asarray(mcmc.get_samples()["beta"])
    table = mgp.summary(mcmc, "beta", coords={"coefficient": 1})
    assert table.loc[("Bayes", "beta[1]"), "mean"] == pytest.approx(beta[:, 1].mean())
    assert len(mgp.plot_forest({"mine": mcmc}).get_yticks()) == 3
    plt.close("all")
    drawn = mgp.predict(KEY, regression, mcmc, X[:2])["predictions"]["y"].values
    assert drawn.shape == (2, 150, 2)
    assert_moments(drawn.reshape(300, 1, 2) - (beta @ X[:2].T)[:, None], 0)
    assert "posterior_predictive" in mgp.predict(KEY, mcmc, mcmc, X)
    with pytest.raises(mgp.DataError, match="Call its `run`"):
        mgp.summary(MCMC(NUTS(regression), num_warmup=1, num_samples=1))


@pytest.mark.slow
def test_compare_keeps_its_draws_and_bags_its_kernel(mcmc):
    def features(population):
        return {"at_one": population.expected(X=np.ones_like(X))["y"][0]}

    fits = mgp.compare(mcmc, functional=features, num_bags=200).run(KEY)
    np.testing.assert_array_equal(fits["Bayes"].posterior["sigma"], mcmc.get_samples(True)["sigma"])
    bayes = fits["Bayes"]
    np.testing.assert_allclose(draws(bayes, "at_one"), draws(bayes, "beta").sum(1), 1e-5)
    beta, classical, robust = least_squares(X, Y)
    assert_moments(batches(fits["BayesBag"], "beta"), beta, np.diag(classical + robust), 0.02)


@pytest.mark.slow
def test_draws_for_other_data_are_not_passed_off(mcmc):
    fit = mgp.Bayes(mcmc, num_samples=400).run(KEY, X, y=Y + 1)
    assert_moments(batches(fit, "beta"), least_squares(X, Y + 1)[0])
