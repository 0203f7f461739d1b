"""Local latents: every copy of a group has its own."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, assert_same_law, batches, by_rows, draws, refit
from numpyro import sample
from numpyro.infer import NUTS
from numpyro.infer.reparam import LocScaleReparam
from scipy import special

import numpyro_mgp as mgp
from numpyro_mgp.engines import PosteriorPredictive

G, M = 16, 6
GROUP = np.repeat(np.arange(G), M)


def simulate(rng):
    x, level, slope = rng.normal(size=G * M), rng.normal(0, 1.5, G), rng.normal(1, 0.7, G)
    return x, level[GROUP] + slope[GROUP] * x + rng.normal(size=G * M)


X, Y = simulate(np.random.default_rng(0))


def hyperparameters():
    return sample("mu", dist.Normal(0, 5)), sample("tau", dist.LogNormal(0, 0.5))


def outcome(mean, x, y):
    slope, sigma = (sample("slope", dist.Normal(0, 5)), sample("sigma", dist.HalfNormal(2)))
    sample("y", dist.Normal(mean + slope * x, sigma), obs=y)


def centred(group, x, y):
    fn = dist.Normal(*hyperparameters())
    with numpyro.plate("groups", G):
        u = sample("u", fn)
    outcome(u[group], x, y)


def non_centred(group, x, y):
    mu, tau = hyperparameters()
    z = sample("z", dist.Normal().expand([G]).to_event(1))
    outcome(numpyro.deterministic("u", mu + tau * z)[group], x, y)


def resample_groups(rng):
    rows = (M * rng.integers(G, size=G)[:, None] + np.arange(M)).ravel()
    return GROUP, X[rows], Y[rows]


@pytest.fixture(scope="module")
def reference():
    return refit(centred, resample_groups, 300)


@pytest.mark.slow
@pytest.mark.parametrize("model", [centred, non_centred])
def test_matches_refits_in_which_a_repeated_group_is_a_new_group(model, reference):
    labels = np.array([f"school {g}" for g in GROUP])
    fit = mgp.bag(NUTS(model), groups=labels).run(KEY, GROUP, X, Y)
    for name in ("mu", "tau", "slope", "sigma"):
        assert_same_law(batches(fit, name), reference[name])

    # Given a draw's globals, a local latent adds the Bayesian bootstrap's variance of its group.
    mu, tau, slope, sigma = (draws(fit, name)[:, None] for name in ("mu", "tau", "slope", "sigma"))
    precision = 1 / tau**2 + M / sigma**2
    sums = (Y - slope * X).reshape(-1, G, M).sum(-1)
    standard = (draws(fit, "u") - (mu / tau**2 + sums / sigma**2) / precision) * np.sqrt(precision)
    extra = M**2 * (Y - slope * X).reshape(-1, G, M).var(-1) / (M + 1) / sigma**4 / precision
    assert_moments((standard / np.sqrt(1 + extra)).reshape(400, 5, G), 0, 1)


@pytest.mark.slow
def test_one_latent_for_each_row(rng):
    def meta_analysis(se, y):
        mu, tau = hyperparameters()
        with numpyro.plate("studies", len(y)):
            sample("y", dist.Normal(mu + tau * sample("z", dist.Normal()), se), obs=y)

    def summed_out(se, y):
        mu, tau = hyperparameters()
        sample("y", dist.Normal(mu, jnp.hypot(tau, se)), obs=y)

    se = rng.uniform(0.3, 1, 20)
    y = rng.normal(0, np.hypot(0.6, se))
    fit = mgp.bag(NUTS(meta_analysis)).run(KEY, se, y)
    for name, expected in refit(summed_out, by_rows(se, y), 300).items():
        assert_same_law(batches(fit, name), expected)


@pytest.mark.slow
def test_unequal_groups_with_unequal_numbers_of_latents(rng):
    """Classes within schools, all Gaussian, so that each bag's posterior is known."""
    school = np.repeat(np.arange(10), [1, 2, 3, 1, 4, 2, 1, 3, 2, 1])
    room = np.repeat(np.arange(len(school)), rng.integers(1, 5, len(school)))
    y = rng.normal(0, 2, 10)[school[room]] + rng.normal(size=len(room))

    def model(y):
        mu = sample("mu", dist.Normal(0, 10))
        a = sample("a", dist.Normal(mu, 1).expand([10]))
        b = sample("b", dist.Normal(a[school], 0.7))
        sample("y", dist.Normal(b[room], 1), obs=y)

    same = [np.equal.outer(x, x) for x in (school[room], room, np.arange(len(room)))]
    solved = np.linalg.solve(same[0] + 0.49 * same[1] + same[2], np.ones(len(room)))
    counts = rng.multinomial(15, np.ones(10) / 10, 100_000)
    precision = 0.01 + counts @ np.bincount(school[room], solved)
    means = counts @ np.bincount(school[room], solved * y) / precision

    method = mgp.bag(NUTS(model), size=15, groups=school[room])
    assert mgp.describe(method, y).local_sites == ("a", "b")
    fit = method.run(KEY, y)
    assert_moments(batches(fit, "mu"), means.mean(), means.var() + np.mean(1 / precision))


def correlated_slopes(group, x, y):
    mu, tau = hyperparameters()
    root = tau * sample("corr", dist.LKJCholesky(2))
    u = (root @ sample("z", dist.Normal().expand([2, G]))).T[group]
    outcome(mu + u[:, 0] + u[:, 1] * x, x, y)


def design_matrix(group, x, y):
    mu, tau = hyperparameters()
    Z = np.hstack([np.eye(G)[group], np.eye(G)[group] * x[:, None]])
    outcome(mu + Z @ sample("u", dist.Normal(0, tau).expand([2 * G])), x, y)


def wide(group, x, y):
    u = sample("u", dist.Normal(*hyperparameters()).expand([G]))
    outcome(u, x.reshape(G, M).T, y.reshape(G, M).T)


def looped(group, x, y):
    fn = dist.Normal(*hyperparameters())
    outcome(jnp.stack([sample(f"u{g}", fn) for g in range(G)])[group], x, y)


REPARAMETERISED = numpyro.handlers.reparam(centred, {"u": LocScaleReparam(0)})


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [centred, non_centred, REPARAMETERISED, correlated_slopes, design_matrix, wide, looped]
)
def test_random_effects_are_never_resampled_by_rows(model):
    found = mgp.describe(model, GROUP, X, Y)
    assert found.n == G
    assert found.local_sites
    assert {"mu", "tau", "slope", "sigma"} <= set(found.global_sites)


def test_fixed_effects_and_shrinkage_priors_are_global():
    def fixed(group, x, y):
        outcome(sample("u", dist.Normal().expand([G]))[group], x, y)

    def spline(group, x, y):
        basis = np.maximum(1 - np.abs(x[:, None] - np.linspace(-3, 3, 13)) * 2, 0)
        outcome(basis @ sample("u", dist.Normal(*hyperparameters()).expand([13])), x, y)

    for model in (fixed, spline, mgp.bag(NUTS(centred), global_sites=["u"])):
        found = mgp.describe(model, GROUP, X, Y)
        assert (found.unit, found.n, found.local_sites) == ("rows", G * M, ())


@pytest.mark.slow
def test_the_population_is_one_of_new_groups():
    method = mgp.MGP(PosteriorPredictive(centred), mgp.functionals.mean(), num_samples=400)
    fit = method.run(KEY, GROUP, 0 * X, Y)
    # Its mean is mu, whereas that of the fitted groups is known far more precisely.
    assert np.mean((draws(fit, "mean") - draws(fit, "mu")) ** 2) < 0.02 * draws(fit, "mu").var()


def crossed(group, x, y):
    fn = dist.Normal(*hyperparameters())
    outcome(
        sample("u", fn.expand([G]))[group] + sample("v", fn.expand([M]))[np.arange(G * M) % M], x, y
    )


def test_refusals_name_a_remedy_that_works():
    with pytest.raises(mgp.ModelError, match=r"crossed.*groups="):
        mgp.describe(crossed, GROUP, X, Y)
    found = mgp.describe(mgp.bag(NUTS(crossed), groups="group"), GROUP, X, Y)
    assert (found.n, found.local_sites) == (G, ("u",))
    with pytest.raises(mgp.ModelError, match="only 3 levels"):
        mgp.describe(centred, GROUP % 3, X, Y)
    with pytest.raises(mgp.ModelError, match="fractional weight"):
        mgp.bag(crossed, groups=["u", "v"], weights="dirichlet").run(KEY, GROUP, X, Y)


@pytest.mark.slow
def test_imputed_covariates_are_local_to_their_rows(rng):
    def model(x, y):
        missing = np.flatnonzero(np.isnan(x))
        filled = sample("filled", dist.Normal().expand([len(missing)]).mask(False))
        x = jnp.asarray(x).at[missing].set(filled)
        sample("x", dist.Normal(sample("centre", dist.Normal(0, 10)), 1), obs=x)
        sample("y", dist.Normal(x, 1), obs=y)

    x = np.where(rng.random(40) < 0.3, np.nan, 2 * X[:40])
    y = 2 * X[:40] + rng.normal(size=40)
    # Where x is missing, y ~ Normal(centre, 2) is all that the row says.
    value, weight = np.where(np.isnan(x), y, x), np.where(np.isnan(x), 0.5, 1)
    counts = rng.multinomial(40, np.ones(40) / 40, 100_000)
    precision = 0.01 + counts @ weight
    means = counts @ (weight * value) / precision
    fit = mgp.bag(NUTS(model)).run(KEY, x, y)
    assert_moments(batches(fit, "centre"), means.mean(), means.var() + np.mean(1 / precision))


@pytest.mark.slow
def test_a_centred_funnel_is_exact():
    """The eight schools (Rubin 1981), against quadrature with the effects summed out."""
    se, y = np.array([15, 10, 16, 11, 9, 11, 10, 18]), np.array([28, 8, -3, 7, -1, 1, 18, 12])

    def model(se, y):
        fn = dist.Normal(sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfNormal(5)))
        with numpyro.plate("schools", 8):
            sample("y", dist.Normal(sample("theta", fn), se), obs=y)

    tau = np.linspace(0.005, 30, 3000)
    variance = se[:, None] ** 2 + tau**2

    def exact(counts):
        precision, total = 1 / 25 + counts @ (1 / variance), counts @ (y[:, None] / variance)
        log_mass = total**2 / precision - np.log(precision) - tau**2 / 25
        log_mass -= counts @ (np.log(variance) + y[:, None] ** 2 / variance)
        mass = special.softmax(log_mass / 2, axis=-1).mean(0)
        return mass @ np.log(tau), mass @ np.log(tau) ** 2 - (mass @ np.log(tau)) ** 2

    fits = {"Bayes": mgp.Bayes(model).run(KEY, se, y), "BayesBag": mgp.bag(model).run(KEY, se, y)}
    resamples = np.random.default_rng(0).multinomial(8, np.ones(8) / 8, 4000)
    for method, counts in [("Bayes", np.ones((1, 8))), ("BayesBag", resamples)]:
        assert fits[method].posterior.attrs["decentred"] == "theta"
        assert_moments(np.log(batches(fits[method], "tau")), *exact(counts))
        shift = (draws(fits[method], "theta") - draws(fits[method], "mu")[:, None]).std()
        assert 3 < shift < 6  # about the root mean square of tau, so not standardised


@pytest.mark.slow
def test_a_shrunk_treatment_effect_gets_the_noise_of_its_own_arm(rng):
    arm = np.repeat(np.arange(7), 50)
    y = np.arange(7)[arm] + rng.normal(size=350) * np.where(arm == 6, 4, 1)

    def model(dummies, y):
        effects = sample("effects", dist.Normal(0, sample("tau", dist.HalfNormal(5))).expand([6]))
        mean = sample("control", dist.Normal(0, 5)) + dummies @ effects
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(5))), obs=y)

    fit = mgp.bag(model, 200).run(KEY, np.eye(7)[arm, 1:], y)
    sampling = (y[arm == 6].var() + y[arm == 0].var()) / 50
    assert draws(fit, "effects")[:, 5].var() > sampling > 2 * y[arm == 1].var() / 25


@pytest.mark.slow
def test_few_rows_with_varying_slopes_give_no_warning(rng):
    group, x = np.divmod(np.arange(12), 2)

    def model(y):
        root = sample("sd", dist.Exponential().expand([2]))[:, None] * sample(
            "corr", dist.LKJCholesky(2)
        )
        u = (
            sample("mean", dist.Normal().expand([2]))
            + (root @ sample("z", dist.Normal().expand([2, 6]))).T
        )
        sample("y", dist.Binomial(100, logits=u[group, 0] + u[group, 1] * x), obs=y)

    attrs = mgp.bag(model, 40).run(KEY, rng.binomial(100, rng.beta(8, 8, 12))).posterior.attrs
    assert (attrs["num_units"], attrs["weights_reason"]) == (
        6,
        "the sample, or a stratum, is small",
    )
