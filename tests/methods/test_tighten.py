import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, Z, draws, least_squares, regression, regression_data
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer import NUTS
from synthetic import bagged_fit, grouped_data, random_intercepts

import numpyro_mgp as mgp
from numpyro_mgp.engines import GaussianMean, Parametric, SparseRegression, SpikeSlab
from numpyro_mgp.fits.attributes import Attributes

X, Y = regression_data()
BMGP = mgp.bag(mgp.MGP(Parametric(regression)))


@given(st.integers(0, 2**32), st.lists(st.floats(0.05, 20), min_size=1, max_size=4))
def test_every_direction_gets_the_larger_variance(seed, eigenvalues):
    rng, size = np.random.default_rng(seed), len(eigenvalues)
    root = 10.0 ** rng.uniform(-3, 3, (size, 1)) * np.linalg.qr(rng.normal(size=(size, size)))[0]
    fit = bagged_fit(root @ root.T, root * eigenvalues @ root.T, 4000, 5)
    white = np.linalg.solve(root, draws(mgp.tighten(fit), "theta").T)
    white /= np.sqrt(np.maximum(eigenvalues, 1))[:, None]
    # Between-bag variances err by about √(4/B), and a matrix's norm by √size times that.
    bound = Z * np.sqrt(4 * size / 4000)
    assert np.linalg.norm(np.atleast_2d(np.cov(white)) - np.eye(size), 2) < bound


def test_least_squares_gets_the_wider_of_its_two_errors():
    fit = mgp.tighten(mgp.bag(mgp.MGP(Parametric(regression)), 4000).run(KEY, X, y=Y))
    beta, classical, robust = least_squares(X, Y)
    wider = np.maximum(np.diag(classical), Attributes.of(fit).cautious_inflation * np.diag(robust))
    np.testing.assert_allclose(draws(fit, "beta").var(0), wider, Z * np.sqrt(4 / 4000))
    np.testing.assert_array_less(abs(draws(fit, "beta").mean(0) - beta), Z * np.sqrt(wider / 2000))
    assert mgp.summary(fit).index[0] == ("tightened bMGP", "beta[0]")


def constrained(label, y):
    shares = numpyro.sample("shares", dist.Dirichlet(jnp.ones(3)))
    low = numpyro.sample("low", dist.Uniform(jnp.array([-5.0, -4]), 5))
    scale = numpyro.sample("scale", dist.HalfNormal(5))
    numpyro.deterministic("variance", scale**2)
    numpyro.sample("label", dist.Categorical(shares), obs=label)
    numpyro.sample("y", dist.Normal(low, scale).to_event(1), obs=y)


def test_supports_hold_after_saving_and_loading(tmp_path):
    rng = np.random.default_rng(0)
    data = rng.choice(3, 300, p=[0.04, 0.16, 0.8]), rng.normal([0, -3.7], 1, (300, 2))
    mgp.bag(NUTS(constrained)).run(KEY, *data).to_netcdf(tmp_path / "fit.nc")
    bagged = az.from_netcdf(tmp_path / "fit.nc")
    fit = mgp.tighten(bagged)
    assert set(fit.posterior.data_vars) == {"shares", "low", "scale"}
    np.testing.assert_allclose(draws(fit, "shares").sum(1), 1, 1e-5)
    assert (draws(fit, "shares") > 0).all() and (draws(fit, "low") > [-5, -4]).all()
    ratio = draws(fit, "shares").var(0) / draws(bagged, "shares").var(0)
    np.testing.assert_allclose(ratio, 0.5, Z * np.sqrt(2 / 400))
    assert list(mgp.tighten(bagged, "variance").posterior.data_vars) == ["variance"]
    with pytest.raises(mgp.DataError, match="not both"):
        mgp.tighten(bagged, ["variance", "scale"])
    fit.to_netcdf(tmp_path / "tight.nc")


def test_a_linear_functional_stays_consistent():
    method = mgp.MGP(GaussianMean(), mgp.functionals.mean(name="again"))
    fit = mgp.tighten(mgp.bag(method).run(KEY, Y))
    np.testing.assert_allclose(draws(fit, "mean"), draws(fit, "again"))


def test_local_sites_are_left_out():
    bagged = mgp.bag(NUTS(random_intercepts), 100, groups="group").run(KEY, *grouped_data())
    assert set(mgp.tighten(bagged).posterior.data_vars) == {"mu", "slope"}
    assert list(mgp.calibration(bagged).index) == ["mu", "slope"]
    with pytest.raises(mgp.DataError, match="single groups"):
        mgp.calibration(bagged, "level")


def test_the_priors_pull_is_measured():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 0.1)), 1), obs=y)

    fit = mgp.bag(NUTS(model)).run(KEY, Y[:100])
    attrs = fit.posterior.attrs
    assert attrs["prior_share"] == pytest.approx(0.5, rel=Z * np.sqrt(2 / 1600))
    assert attrs["prior_shift"] == pytest.approx(Y[:100].mean() * 50 / 200**0.5, rel=0.2)
    with pytest.raises(mgp.ModelError, match="prior is strong for 'mu'"):
        mgp.tighten(fit)


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda: mgp.bag(BMGP.method, groups=np.arange(400) % 8).run(KEY, X, y=Y), "8 groups"),
        (lambda: BMGP.run(KEY, X[:25], y=Y[:25]), "25 rows for 3 parameters"),
        (lambda: mgp.bag(BMGP.method, size=800).run(KEY, X, y=Y), "size"),
        (lambda: mgp.bag(BMGP.method, 24).run(KEY, X, y=Y), "num_bags=30"),
        (
            lambda: mgp.bag(mgp.MGP(SparseRegression(SpikeSlab())), 40).run(KEY, X, Y - X @ [1, 2]),
            "prior is strong",
        ),
    ],
)
def test_refusals(fit, message):
    with pytest.raises(ValueError, match=message):
        mgp.tighten(fit())
