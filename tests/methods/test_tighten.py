import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from few_clusters import draw, peer, peer_intervals, working_regression
from helpers import KEY, Z, draws, least_squares, regression, regression_data
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer import NUTS
from scipy import optimize, stats
from synthetic import bagged_fit, compared, grouped_data, random_intercepts

import numpyro_mgp as mgp
from numpyro_mgp.engines import GaussianMean, Parametric, SparseRegression, SpikeSlab

X, Y = regression_data()
BMGP = mgp.MGP(Parametric(regression))
ENDS = [0.025, 0.975]


def interval(fit, name):
    return np.quantile(draws(fit, name), ENDS, 0)


def half_width(X, y, groups, contrast):
    """The wider of the classical interval and the jackknife's, by the rows' own hat matrix."""
    _, white, residuals = working_regression(X, y, "normal")
    se, df = peer(white, residuals, groups, contrast, 1)
    changes = [
        np.linalg.lstsq(X[groups != g], y[groups != g])[0] @ contrast for g in np.unique(groups)
    ] - np.linalg.lstsq(X, y)[0] @ contrast
    df = min(df, 2 * np.sum(changes**2) ** 2 / np.sum(changes**4))
    classical = (contrast @ np.linalg.pinv(white.T @ white) @ contrast) ** 0.5
    return max(stats.t.ppf(0.975, df) * se, 1.96 * classical)


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("design", "count", "treated"),
    [("even", 30, 0), ("even", 30, 3), ("even", 30, 15), ("uneven", 30, 0), ("leverage", 600, 0)],
)
def test_least_squares_gets_the_jackknife_of_real_refits(rng, design, count, treated):
    x, groups, _, y = draw(rng, design, count, treated=treated)
    X = np.column_stack([x**0, x])
    fit = mgp.tighten(mgp.bag(BMGP, groups=groups).run(KEY, X, y=y))
    expected = [half_width(X, y, groups, contrast) for contrast in np.eye(2)]
    # No Monte Carlo error enters, but observed information stands in for the expected.
    np.testing.assert_allclose(np.ptp(interval(fit, "beta"), 0) / 2, expected, 0.05)
    assert mgp.summary(fit).index[0] == ("tightened bMGP", "beta[0]")
    assert not fit.posterior.attrs["kept"]


def test_two_clusters_a_stratum_give_the_paired_t_interval(rng):
    _, groups, strata, y = draw(rng, "paired", 30)
    fit = mgp.bag(BMGP, groups=groups, strata=strata).run(KEY, np.ones((600, 1)), y=y + strata % 2)
    gaps = np.diff(y.reshape(15, 2, -1).mean(2))[:, 0]
    se = np.sqrt(np.sum(gaps**2)) / 30
    row = mgp.calibration(fit).loc["beta[0]"]
    assert row["sampling_sd"] == pytest.approx(se, rel=0.02) and row["df"] <= 15
    assert draws(fit, "beta").var() == pytest.approx(se**2 + row["model_sd"] ** 2, rel=Z * 0.07)


def test_contrasts_survive_a_covariate_in_years():
    design, y = np.column_stack([1000 * X[:, 0], 2000 + X[:, 1]]), Y - 2 * X[:, 1]
    middle = design.mean(0)
    fitted = draws(mgp.tighten(mgp.bag(BMGP).run(KEY, design, y=y)), "beta") @ middle
    _, classical, robust = least_squares(design, y)
    wider = max(middle @ classical @ middle, middle @ robust @ middle)
    assert 0.9 * wider < fitted.var() < 1.3 * wider


def odds(x, y):
    a, b = numpyro.sample("a", dist.Normal(0, 2.5)), numpyro.sample("b", dist.Normal(0, 2.5))
    numpyro.deterministic("ratio", jnp.exp(b))
    risks = numpyro.deterministic("curve", 1 / (1 + jnp.exp(-a - b * jnp.linspace(0, 1, 80))))
    numpyro.deterministic("risk_ratio", risks[-1] / risks[0])
    numpyro.deterministic("cubed", -(jnp.log(risks[-1] / risks[0]) ** 3))
    numpyro.deterministic("harmful", 1.0 * (b > 0))
    numpyro.sample("y", dist.Bernoulli(logits=a + b * x), obs=y)


def test_every_scale_gets_one_answer(rng):
    x, groups, _, y = draw(rng, "even", 30, "logistic", treated=8)
    bagged = mgp.bag(mgp.MGP(Parametric(odds)), groups=groups).run(KEY, x, y)
    fit = mgp.tighten(bagged)
    np.testing.assert_allclose(draws(fit, "ratio"), np.exp(draws(fit, "b")), 1e-3)
    other = np.exp(-np.cbrt(interval(fit, "cubed")[::-1]))
    np.testing.assert_allclose(interval(fit, "risk_ratio"), other, 0.01)
    curve = draws(fit, "curve")
    assert (curve > 0).all() and (curve < 1).all()
    np.testing.assert_allclose(curve[:, 0], 1 / (1 + np.exp(-draws(fit, "a"))), 1e-3)
    np.testing.assert_array_equal(draws(mgp.tighten(bagged, "ratio"), "ratio"), draws(fit, "ratio"))
    np.testing.assert_array_equal(draws(fit, "harmful"), draws(bagged, "harmful"))
    assert fit.posterior.attrs["kept"] == "harmful: it is discrete."
    jackknife = np.ptp(peer_intervals(x, groups, y, "logistic")["jackknife"])
    assert 0.9 < np.ptp(interval(fit, "b")) / jackknife < 1.15


def constrained(label, y):
    shares = numpyro.sample("shares", dist.Dirichlet(jnp.ones(3)))
    low = numpyro.sample("low", dist.Uniform(jnp.array([-5.0, -4]), 5))
    scale = numpyro.sample("scale", dist.HalfNormal(5))
    numpyro.deterministic("variance", scale**2)
    numpyro.sample("label", dist.Categorical(shares), obs=label)
    numpyro.sample("y", dist.Normal(low, scale).to_event(1), obs=y)


@pytest.mark.slow
def test_supports_hold_after_saving_and_loading(tmp_path):
    rng = np.random.default_rng(0)
    data = rng.choice(3, 300, p=[0.04, 0.16, 0.8]), rng.normal([0, -3.7], 1, (300, 2))
    mgp.bag(NUTS(constrained)).run(KEY, *data).to_netcdf(tmp_path / "fit.nc")
    bagged = az.from_netcdf(tmp_path / "fit.nc")
    fit = mgp.tighten(bagged)
    assert set(fit.posterior.data_vars) == {"shares", "low", "scale", "variance"}
    np.testing.assert_allclose(draws(fit, "shares").sum(1), 1, 1e-5)
    assert (draws(fit, "shares") > 0).all() and (draws(fit, "low") > [-5, -4]).all()
    ratio = draws(fit, "shares").var(0) / draws(bagged, "shares").var(0)
    np.testing.assert_allclose(ratio, 0.5, Z * np.sqrt(2 / 400))
    np.testing.assert_allclose(draws(fit, "variance"), draws(fit, "scale") ** 2, 1e-4)
    fit.to_netcdf(tmp_path / "tight.nc")


def test_a_linear_functional_stays_consistent():
    method = mgp.MGP(GaussianMean(), mgp.functionals.mean(name="again"))
    fit = mgp.tighten(mgp.bag(method).run(KEY, Y))
    np.testing.assert_allclose(draws(fit, "mean"), draws(fit, "again"))


@pytest.mark.slow
def test_local_sites_keep_their_bagged_draws():
    bagged = mgp.bag(NUTS(random_intercepts), 100, groups="group").run(KEY, *grouped_data())
    fit = mgp.tighten(bagged)
    assert fit.posterior.attrs["kept"] == "z, level: it belongs to one unit."
    np.testing.assert_array_equal(draws(fit, "level"), draws(bagged, "level"))
    assert draws(fit, "slope").std() < draws(bagged, "slope").std()
    assert list(mgp.calibration(bagged).index) == ["mu", "slope"]
    with pytest.raises(mgp.DataError, match="single groups"):
        mgp.calibration(bagged, "level")


@pytest.mark.slow
def test_a_redundant_intercept_affects_only_what_depends_on_it():
    level = np.arange(400) % 3
    design = np.column_stack([X, np.eye(3)[level]])
    bagged = mgp.bag(BMGP).run(KEY, design, y=Y)
    fit = mgp.tighten(bagged)
    kept = fit.posterior["beta"].attrs["kept"] > 0
    assert list(kept) == [True, False, True, True, True]
    np.testing.assert_array_equal(draws(fit, "beta")[:, kept], draws(bagged, "beta")[:, kept])
    expected = half_width(design[:, 1:], Y, np.arange(400), np.eye(4)[0])
    assert np.ptp(interval(fit, "beta")[:, 1]) / 2 == pytest.approx(expected, rel=0.05)
    notes = mgp.summary(fit, "beta")["note"]
    assert list(notes != "") == list(kept) and "prior is strong" in fit.posterior.attrs["kept"]


@pytest.mark.slow
def test_fixed_effects_leave_a_few_treated_clusters_their_jackknife(rng):
    groups, after = np.divmod(np.arange(200), 10)
    design = np.column_stack([(groups < 4) & (after > 4), after > 4, np.eye(20)[groups]])
    y = rng.normal(size=200) + rng.normal(size=20)[groups] * (after > 4)
    fit = mgp.tighten(mgp.bag(BMGP, groups=groups).run(KEY, design, y=y))
    within = design[:, :2] - design[:, :2].reshape(20, 10, 2).mean(1)[groups]
    centred = y - y.reshape(20, 10).mean(1)[groups]
    expected = half_width(within, centred, groups, np.array([1, 0]))
    assert np.ptp(interval(fit, "beta")[:, 0]) / 2 == pytest.approx(expected, rel=0.1)
    assert "rests on one unit" in fit.posterior.attrs["kept"]


def test_one_treated_cluster_is_withheld_among_fixed_effects(rng):
    groups, after = np.divmod(np.arange(200), 10)
    design = np.column_stack([(groups < 1) & (after > 4), after > 4, np.eye(20)[groups]])
    with pytest.warns(mgp.ReliabilityWarning, match=r"beta\[0\], beta\[2\] are NaN"):
        fit = mgp.tighten(mgp.bag(BMGP, groups=groups).run(KEY, design, y=rng.normal(size=200)))
    assert np.isfinite(draws(fit, "beta")[:, [1, *range(3, 22)]]).all()


@pytest.mark.slow
def test_a_loss_with_kinks_gets_the_spread_of_real_refits(rng):
    def model(X, y):
        beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]).to_event(1))
        numpyro.factor("loss", -3 * jnp.abs(y - X @ beta))

    def refit(rows):
        def loss(beta):
            return np.abs(Y[rows] - X[rows] @ beta).sum()

        return optimize.minimize(loss, [1, 2], method="Nelder-Mead").x[1]

    refits = np.array([refit(rows) for rows in rng.integers(400, size=(300, 400))])
    for fit in mgp.tighten(mgp.bag(model).run(KEY, X, Y)), mgp.Sandwich(model).run(KEY, X, Y):
        slopes = draws(fit, "beta")[:, 1]
        # Two SDs from about 300 resamples each, and a posterior that smooths the loss.
        assert slopes.std() == pytest.approx(refits.std(), rel=Z * np.sqrt(1 / 300))
        assert abs(slopes.mean() - refits.mean()) < refits.std() / 2


def test_one_treated_cluster_is_refused_and_spares_the_rest(rng):
    x, groups, _, y = draw(rng, "even", 30, treated=1)
    design = np.column_stack([x**0, x])
    with pytest.warns(mgp.ReliabilityWarning, match=r"beta\[1\] are NaN. They rest on one"):
        bagged = mgp.bag(BMGP, groups=groups).run(KEY, design, y=y)
    for fit in bagged, mgp.tighten(bagged):
        assert list(mgp.summary(fit)["lower"].isna()) == [False, True, False]
    assert mgp.calibration(bagged)["verdict"]["beta[1]"] == "one unit"
    with pytest.raises(mgp.DataError, match="rest on one"):
        mgp.predict(KEY, regression, bagged, design)
    for few in groups % 3, groups % 2:
        with pytest.raises(mgp.DataError, match="too few for any resampling"):
            mgp.bag(BMGP, groups=few).run(KEY, design[:, :1], y=y)


def test_the_result_of_compare_gains_two_fits():
    fits = mgp.tighten(compared())
    assert list(fits) == [*compared(), "tightened BayesBag", "tightened bMGP"]
    expected = half_width(X, Y, np.arange(400), np.array([0, 1]))
    for name in list(fits)[-2:]:
        assert np.ptp(interval(fits[name], "beta")[:, 1]) / 2 == pytest.approx(expected, rel=0.05)


def test_a_resample_of_another_size_gives_the_same_interval():
    fit = mgp.tighten(mgp.bag(BMGP, size=800).run(KEY, X, y=Y))
    expected = half_width(X, Y, np.arange(400), np.array([0, 1]))
    assert np.ptp(interval(fit, "beta")[:, 1]) / 2 == pytest.approx(expected, rel=0.05)


def test_an_engine_whose_prior_holds_it_keeps_its_draws():
    bagged = mgp.bag(mgp.MGP(SparseRegression(SpikeSlab())), 40).run(KEY, X, Y - X @ [1, 2])
    assert "prior is strong" in mgp.tighten(bagged).posterior.attrs["kept"]
