"""`Parametric` refuses where a correct model's posterior is far from Gaussian, and only there."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, batches, draws, least_squares, regression
from hypothesis import given
from hypothesis import strategies as st
from numpyro import sample
from scipy import special, stats

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric
from numpyro_mgp.engines.parametric import profiles

slow = pytest.mark.slow


def events(count, rows):
    return (np.arange(rows) < count).astype(int)


def two_arms(treated, y):
    a, b = sample("a", dist.Normal(0, 10)), sample("b", dist.Normal(0, 10))
    sample("y", dist.Bernoulli(logits=a + b * treated), obs=y)


def trial(count):
    return np.repeat([0.0, 1.0], 100), np.append(events(12, 100), events(count, 100))


def jeffreys(y):
    sample("y", dist.Bernoulli(sample("b", dist.Beta(0.5, 0.5))), obs=y)


def zero_inflated(y):
    gate, rate = sample("b", dist.Beta(1, 1)), sample("rate", dist.Gamma(1, 0.1))
    sample("y", dist.ZeroInflatedPoisson(gate, rate), obs=y)


def unidentified(prior):
    def model(y):
        logits = sample("a", dist.Normal(0, 1)) + 2 * sample("b", prior)
        sample("y", dist.Bernoulli(logits=logits), obs=y)

    return model


def positive_mean(y):
    sample("y", dist.Normal(sample("b", dist.HalfNormal(1)), 1), obs=y)


def product(y):
    sample(
        "y", dist.Normal(sample("a", dist.Normal(1, 0.5)) * sample("b", dist.Normal(1, 0.5))), obs=y
    )


def arm(y, logits):
    return y.sum() * logits - len(y) * np.logaddexp(0, logits)


def zero_inflated_density(rate, gate, y):
    zeros = np.sum(y == 0)
    positive = (len(y) - zeros) * (np.log1p(-gate) - rate) + y.sum() * np.log(rate)
    return zeros * np.log(gate + (1 - gate) * np.exp(-rate)) + positive - rate / 10


COUNTS = np.random.default_rng(0).poisson(4, 200)
NOISE = stats.norm.ppf((np.arange(200) + 0.5) / 200)
# A model, its data and, for some, grids for a nuisance and for b, and the log posterior on them.
IRREGULAR = {
    "no events in an arm": (
        two_arms,
        trial(0),
        np.linspace(-4, 0, 200),
        np.linspace(-50, 5, 2000),
        lambda a, b: arm(events(12, 100), a) + arm(events(0, 100), a + b) - (a**2 + b**2) / 200,
    ),
    "no events": (
        jeffreys,
        (events(0, 200),),
        np.zeros(1),
        np.linspace(1e-4, 0.3, 3000) ** 2,
        lambda a, b: a + 199.5 * np.log1p(-b),  # the grid's spacing cancels b^-½
    ),
    "no inflation": (
        zero_inflated,
        (COUNTS,),
        np.linspace(3, 5, 200),
        np.linspace(1e-5, 0.2, 2000),
        lambda rate, gate: zero_inflated_density(rate, gate, COUNTS),
    ),
    "only a prior": (
        unidentified(dist.HalfNormal(0.5)),
        (events(20, 200),),
        np.linspace(-7, 0, 700),
        np.linspace(1e-4, 2, 1000),
        lambda a, b: arm(events(20, 200), a + 2 * b) - a**2 / 2 - 2 * b**2,
    ),
    "one event in an arm": (two_arms, trial(1)),
    "a boundary": (positive_mean, (NOISE,)),
    "a curved ridge": (product, (1 + NOISE,)),
    "only a skewed prior": (unidentified(dist.LogNormal(0, 0.5)), (events(100, 200),)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [pytest.param(k, marks=() if "event" in k else slow) for k in IRREGULAR]
)
def test_irregular_posteriors_are_refused(case):
    model, data, *_ = IRREGULAR[case]
    method = mgp.MGP(Parametric(model))
    for each in (method, mgp.bag(method)):
        with pytest.raises(mgp.ModelError, match="too far from Gaussian"):
            each.run(KEY, *data)


@slow
@pytest.mark.parametrize("case", list(IRREGULAR)[:4])
def test_compare_then_gives_the_posterior_interval(case):
    model, data, nuisance, grid, log_density = IRREGULAR[case]
    fit = mgp.compare(model, num_bags=20, draws_per_bag=100).run(KEY, *data)["MGP"]
    assert fit.posterior.attrs["engine"] == "PosteriorPredictive"
    assert "too far from Gaussian" in fit.posterior.attrs["engine_reason"]
    mass = np.cumsum(special.softmax(log_density(nuisance[:, None], grid)).sum(0))
    ends = np.interp([0.025, 0.975], mass, grid)
    below = batches(fit, "b").reshape(20, -1, 1) < ends
    assert_moments(1.0 * below, [0.025, 0.975])


def test_a_lenient_engine_warns_instead():
    with pytest.warns(mgp.ReliabilityWarning, match="site 'b' is too far from Gaussian"):
        mgp.MGP(Parametric(two_arms, strict=False), horizon=0).run(KEY, *trial(0))


def test_bags_that_lose_the_events_are_refused_and_the_remedy_works():
    """Twenty events are plenty, but two clusters hold them all."""
    treated, y = trial(20)
    groups = np.append(np.arange(100) % 10, 10 + np.arange(100) // 10)
    method = mgp.MGP(Parametric(two_arms), horizon=0)
    method.run(KEY, treated, y)
    with pytest.raises(mgp.ModelError, match="site 'b' is too far from Gaussian in some bags"):
        mgp.bag(method, groups=groups, weights="multinomial").run(KEY, treated, y)
    fit = mgp.bag(method, strata=2 * treated + y).run(KEY, treated, y)
    # Those strata fix each arm's events, so every bag has Woolf's variance.
    assert_moments(batches(fit, "b"), variance=1 / 12 + 1 / 88 + 1 / 20 + 1 / 80, slack=0.01)


def glm(family):
    def model(X, y):
        sample("y", family(X @ sample("beta", dist.Normal(0, 5).expand([3]))), obs=y)

    return model


def spread(X):
    return 0.3 + np.abs(X[:, 1])


# A model, its rows and a simulator. All but the first two models are wrong.
REGULAR = {
    "a small regression": (regression, 15, lambda rng, X: rng.normal(X[:, 1])),
    "logistic": (
        glm(lambda eta: dist.Bernoulli(logits=eta)),
        80,
        lambda rng, X: (rng.logistic(size=len(X)) < X[:, 1]).astype(int),
    ),
    "heteroskedastic": (regression, 50, lambda rng, X: rng.standard_t(3, len(X)) * spread(X)),
    "overdispersed": (
        glm(lambda eta: dist.Poisson(jnp.exp(eta))),
        60,
        lambda rng, X: rng.negative_binomial(0.7, 0.2, len(X)),
    ),
    # The observed information is about a quarter of the expected.
    "a scale too small": (
        glm(lambda eta: dist.StudentT(4, eta, 1)),
        300,
        lambda rng, X: 4 * rng.normal(size=len(X)),
    ),
    "kinks": (
        glm(lambda eta: dist.Laplace(eta, 1)),
        400,
        lambda rng, X: rng.normal(size=len(X)) * spread(X),
    ),
}


@pytest.mark.parametrize(
    "case", [pytest.param(k, marks=() if k == "a scale too small" else slow) for k in REGULAR]
)
def test_regular_models_pass_whether_right_or_wrong(case):
    model, n, simulate = REGULAR[case]
    for seed in range(5):
        rng = np.random.default_rng(seed)
        X = np.column_stack([np.ones(n), rng.normal(size=(n, 2))])
        method = mgp.bag(mgp.MGP(Parametric(model), horizon=0), 200)
        assert np.isfinite(draws(method.run(KEY, X, simulate(rng, X)), "beta")).all()


def test_a_scale_that_many_coefficients_share_is_not_shrunk():
    (n, p), rng = (400, 60), np.random.default_rng(0)
    X, y = rng.normal(size=(n, p)), rng.normal(size=n)
    squares = np.sum((y - X @ least_squares(X, y)[0]) ** 2)
    # With flat priors squares / σ² is χ² with n − p − 1 degrees of freedom. The joint mode
    # is two SDs below this, and the correction is of first order in p / n.
    mean = (np.log(squares / 2) - special.digamma((n - p - 1) / 2)) / 2
    fit = mgp.MGP(Parametric(regression), horizon=0).run(KEY, X, y)
    variance = special.polygamma(1, (n - p - 1) / 2) / 4
    assert_moments(np.log(batches(fit, "sigma")), mean, variance, slack=p / n)


@slow
def test_each_bag_of_a_crowded_model_is_centred_as_its_posterior_is():
    def model(X, y):
        beta = sample("beta", dist.Normal(0, 5).expand([X.shape[1]]))
        sample("y", dist.Bernoulli(logits=X @ beta), obs=y)

    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 40))
    y = (rng.logistic(size=400) < 2 * X[:, 0]).astype(int)
    fits = mgp.compare(model).run(KEY, X, y)
    for ours, reference in (("MGP", "Bayes"), ("bMGP", "BayesBag")):
        assert fits[ours].posterior.attrs["engine"] == "Parametric"
        a, b = (batches(fits[name], "beta")[..., :1] for name in (ours, reference))
        # The joint mode is over an SD away, and the correction is of first order in p / n.
        assert_moments((a - b) / 2**0.5, 0, slack=40 / 400)


@given(st.floats(-0.3, 2).map(lambda x: 10**x), st.floats(0.3, 3))
def test_a_line_gives_the_quantiles_of_a_log_gamma_law(shape, width):
    u = np.multiply.outer([-1, 1], profiles._RADII) / (width * shape**0.5)
    roots = np.sqrt(2 * shape * (np.expm1(u) - u)).clip(0, 1e3)
    exact = np.log(stats.gamma.ppf(profiles.LEVELS, shape) / shape) * shape**0.5
    # Interpolating between the radii is good to a tenth of the tolerance.
    np.testing.assert_allclose(profiles._quantiles(roots, False) / width, exact, atol=0.075)
    if shape < 1.5 or shape > 4:  # whatever the width, the shape alone decides
        is_refused = profiles.errors(profiles._quantiles(roots, True)) > profiles.TOLERANCE
        assert is_refused == (shape < 1.5)
