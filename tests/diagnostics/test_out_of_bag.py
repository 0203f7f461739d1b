import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, Z, regression, regression_data
from numpyro.infer import NUTS
from scipy import special, stats
from synthetic import grouped_data, random_intercepts

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric

X, Y = regression_data()


def scored(**options):
    return mgp.bag(mgp.MGP(Parametric(regression)), log_likelihood=True, **options)


@pytest.mark.slow
def test_scores_equal_those_of_conjugate_refits():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 10)), 2), obs=y)

    y, rng = Y[:12], np.random.default_rng(0)
    counts = rng.multinomial(12, np.ones(12) / 12, 200_000)
    variance = 1 / (12 / 4 + 0.01)
    density = stats.norm.pdf(y, (counts @ y / 4 * variance)[:, None], np.sqrt(4 + variance))
    exact = np.log(np.mean(density, 0, where=counts == 0))
    scores = mgp.bag(NUTS(model), 2000, log_likelihood=True).run(KEY, y)["out_of_bag"]
    # A mean of weights has this relative variance, and a bag's five draws may act as one.
    error = np.sqrt(5 * (1 / scores["ess"].values - 1 / (10_000 * 0.4)))
    np.testing.assert_array_less(np.abs(scores["elpd"].values - exact), Z * error)


@pytest.mark.slow
def test_a_new_groups_latent_is_integrated_out():
    _, x, y = data = grouped_data()
    fit = mgp.bag(NUTS(random_intercepts), groups="group", log_likelihood=True).run(KEY, *data)
    rng, inverse = np.random.default_rng(1), np.linalg.inv(np.eye(4) + 1)
    design, outcomes = np.stack([x**0, x], 1).reshape(60, 4, 2), y.reshape(60, 4)
    counts = rng.multinomial(60, np.ones(60) / 60, 20_000)
    gram = np.einsum("bg,gij->bij", counts, design.swapaxes(1, 2) @ inverse @ design)
    covariance = np.linalg.inv(gram + 0.01 * np.eye(2))
    moment = counts @ np.einsum("gri,rs,gs->gi", design, inverse, outcomes)
    beta = covariance @ moment[..., None] + np.linalg.cholesky(covariance) @ rng.normal(
        size=(20_000, 2, 1)
    )
    residuals = outcomes - np.einsum("gri,bi->bgr", design, beta[..., 0])
    density = stats.multivariate_normal(cov=np.eye(4) + 1).logpdf(residuals)
    exact = special.logsumexp(density, 0, (counts == 0) / (counts == 0).sum(0))
    error = np.sqrt(5 / fit["out_of_bag"]["ess"].values)
    np.testing.assert_array_less(np.abs(fit["out_of_bag"]["elpd"].values - exact), Z * error)


def test_the_better_model_ranks_first(tmp_path):
    fits = {"flat": scored().run(KEY, X * [1, 0], y=Y), "slope": scored().run(KEY, X, y=Y)}
    fits["slope"].to_netcdf(tmp_path / "fit.nc")
    table = mgp.oob_score(fits | {"slope": az.from_netcdf(tmp_path / "fit.nc")})
    assert list(table.index) == ["slope", "flat"]
    residuals = Y - X @ least(X), Y - Y.mean()
    better, worse = (stats.norm.logpdf(r, 0, r.std()) for r in residuals)
    # Leaving rows out costs about two for each parameter, or more under heavy tails.
    assert 0 < better.sum() - table["elpd"]["slope"] < 15
    assert table["dse"]["flat"] == pytest.approx(20 * (better - worse).std(), rel=0.1)


def least(design):
    return np.linalg.lstsq(design, Y)[0]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: mgp.bag(mgp.MGP(Parametric(regression))).run(KEY, X, y=Y), "log_likelihood"),
        (lambda: scored(weights="dirichlet").run(KEY, X, y=Y), "multinomial"),
        (lambda: scored(groups=np.arange(400) // 2).run(KEY, X, y=Y), "different units"),
        (lambda: scored().run(KEY, X, y=Y / 2), "different values"),
        (lambda: scored(num_bags=4).run(KEY, X, y=Y), "every bag"),
    ],
)
def test_fits_that_cannot_be_compared_are_refused(other, message):
    with pytest.raises(mgp.DataError, match=message):
        mgp.oob_score({"one": scored().run(KEY, X, y=Y), "other": other()})
