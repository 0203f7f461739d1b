import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    KEY,
    assert_moments,
    assert_same_fit,
    assert_same_law,
    batches,
    draws,
    regression,
    regression_data,
)
from numpyro.infer import NUTS
from scipy import optimize, special, stats

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric


def run(model, *args, num_samples=20_000, **options):
    return mgp.MGP(Parametric(model), num_samples=num_samples, **options).run(KEY, *args)


def flat(name, shape=()):
    return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, shape, ()))


@pytest.mark.slow
def test_a_conjugate_model_gives_the_conjugate_posterior():
    def model(X, y):
        beta = numpyro.sample("beta", dist.Normal(1, 0.5).expand([3]))
        numpyro.sample("y", dist.Normal(X @ beta, 2), obs=y)

    rng = np.random.default_rng(0)
    X, y = rng.normal(1, 1, (10, 3)), rng.normal(size=10)
    covariance = np.linalg.inv(X.T @ X / 4 + 4 * np.eye(3))
    mean = covariance @ (X.T @ y / 4 + 4)
    beta = batches(run(model, X, y), "beta")
    assert_moments(beta, mean, np.diag(covariance))
    assert_moments(beta.sum(-1, keepdims=True), mean.sum(), covariance.sum())

    precision = 10 + 1 / 4  # and its bagged version, for a mean

    def location(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 2)), 1), obs=y)

    bagged = mgp.bag(mgp.MGP(Parametric(location)), 2000, weights="multinomial").run(KEY, 3 * y)
    variance = 1 / precision + 10 * np.var(3 * y) / precision**2
    assert_moments(batches(bagged, "mu"), 3 * y.sum() / precision, variance)
    stopped = run(location, y, horizon=5, tail=False)
    assert_moments(batches(stopped, "mu"), variance=1 / precision - 1 / (precision + 5))


def test_small_sample_paths_match_a_transcription_and_are_skewed():
    def model(y):
        numpyro.sample("y", dist.Poisson(jnp.exp(numpyro.sample("a", dist.Normal(0, 2)))), obs=y)

    y, rng = np.array([0, 1, 0, 2, 1, 0, 0, 1]), np.random.default_rng(0)
    mode = optimize.brentq(lambda a: y.sum() - 8 * np.exp(a) - a / 4, -5, 5)
    a, precision = np.full(20_000, mode), 8 * np.exp(mode) + 1 / 4
    for _ in range(100):
        rate = np.exp(a)
        a = a + (rng.poisson(rate) - rate) / np.sqrt(precision * (precision + rate))
        precision = precision + rate
    a += rng.normal(size=a.shape) / np.sqrt(precision)

    ours = run(model, y)
    assert_same_law(batches(ours, "a"), a.reshape(100, -1, 1))
    error = np.sqrt(6 / len(a))
    assert abs(stats.skew(a)) > 8 * error  # so a Laplace approximation would fail
    assert abs(stats.skew(draws(ours, "a")) - stats.skew(a)) < 4 * np.sqrt(2) * 1.5 * error


X = np.linspace(-1, 1, 25)


def mixture(t, x):
    components = dist.Normal(jnp.stack([t[0] + 0 * x, t[1] + x], -1), 1)
    return dist.MixtureSameFamily(dist.Categorical(jnp.array([0.4, 0.6])), components)


def mixture_log_pdf(t, x, y):
    return np.logaddexp(
        np.log(0.4) + stats.norm.logpdf(y, t[0]), np.log(0.6) + stats.norm.logpdf(y, t[1] + x)
    )


REAL, POSITIVE, COUNTS = (
    np.linspace(-60, 60, 60_001),
    np.arange(0.0005, 60, 0.001),
    np.arange(600.0),
)
# A NumPyro likelihood, SciPy's version of it, a grid for outcomes, and a simulator.
FAMILIES = {
    "Student-t": (
        lambda t, x: dist.StudentT(2 + jnp.exp(t[2]), t[0] * x, jnp.exp(t[1])),
        lambda t, x, y: stats.t.logpdf(y, 2 + np.exp(t[2]), t[0] * x, np.exp(t[1])),
        REAL,
        lambda rng: X + rng.standard_t(3, 25),
    ),
    "Laplace": (
        lambda t, x: dist.Laplace(t[0] + t[1] * x, jnp.exp(t[2])),
        lambda t, x, y: stats.laplace.logpdf(y, t[0] + t[1] * x, np.exp(t[2])),
        REAL + 1e-4,
        lambda rng: X + rng.laplace(size=25),
    ),
    "Gamma, non-linear mean": (
        lambda t, x: dist.Gamma(jnp.exp(t[2]), jnp.exp(t[2] - t[0]) * (1 + jnp.exp(t[1] * x))),
        lambda t, x, y: stats.gamma.logpdf(
            y, np.exp(t[2]), scale=np.exp(t[0] - t[2]) / (1 + np.exp(t[1] * x))
        ),
        POSITIVE,
        lambda rng: rng.gamma(3, 0.3, 25),
    ),
    "negative binomial": (
        lambda t, x: dist.NegativeBinomial2(jnp.exp(t[0] + t[1] * x), jnp.exp(t[2])),
        lambda t, x, y: stats.nbinom.logpmf(y, np.exp(t[2]), special.expit(t[2] - t[0] - t[1] * x)),
        COUNTS,
        lambda rng: rng.negative_binomial(1.5, 0.1, 25),
    ),
    "categorical": (
        lambda t, x: dist.Categorical(logits=jnp.stack([0 * x, t[0] + t[1] * x, t[2] * x], -1)),
        lambda t, x, y: np.choose(
            y.astype(int), special.log_softmax([0 * x, t[0] + t[1] * x, t[2] * x], 0)
        ),
        np.arange(3.0),
        lambda rng: rng.integers(3, size=25),
    ),
    "mixture, by simulation": (
        mixture,
        mixture_log_pdf,
        REAL,
        lambda rng: np.where(rng.random(25) < 0.4, -2, 2 + X) + rng.normal(size=25),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_starts_at_the_mode_with_the_expected_information(family):
    likelihood, log_pdf, grid, simulate = FAMILIES[family]
    y = simulate(np.random.default_rng(0))
    centre = np.array([-0.5, 0.5, 0.5])

    def model(x, y):
        numpyro.sample("y", likelihood(numpyro.sample("t", dist.Normal(centre, 1.5)), x), obs=y)

    def loss(t):
        return -log_pdf(t, X, y).sum() + np.sum((t - centre) ** 2) / 4.5

    mode = centre
    for _ in range(3):
        mode = optimize.minimize(loss, mode, method="Nelder-Mead", tol=1e-9).x
    precision = np.eye(3) / 2.25
    for x in X:
        scores = [
            (log_pdf(mode + h, x, grid) - log_pdf(mode - h, x, grid)) / 2e-6
            for h in 1e-6 * np.eye(3)
        ]
        precision += (scores * special.softmax(log_pdf(mode, x, grid))) @ np.transpose(scores)
    variance = np.diag(np.linalg.inv(precision))

    # The start is good to 1% in SD, and the mode to a tenth of one.
    start = batches(run(model, X, y, horizon=1, num_samples=100_000), "t")
    assert_moments(start, variance=variance, slack=0.02)
    assert_moments(start, mode, slack=0.1)
    if family in ("Student-t", "categorical", "mixture, by simulation"):
        paths = batches(run(model, X, y, num_samples=4000), "t")
        assert_moments(paths, start.mean((0, 1)), slack=0.02)  # they are martingales


def uniform(y):
    numpyro.sample("y", dist.Uniform(0, numpyro.sample("theta", dist.HalfNormal(5))), obs=y)


def separated(y):
    numpyro.sample("y", dist.Bernoulli(logits=flat("b") * X), obs=X > 0)


def collapsing(y):
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    beta = numpyro.sample("beta", dist.Normal(0, tau).expand([4]))
    numpyro.sample("y", dist.Normal(np.vander(X, 4) @ beta, 100), obs=y)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (uniform, "support of site 'y'"),
        (separated, "no finite mode"),
        (collapsing, "no finite mode"),
    ],
)
def test_irregular_models_are_refused(model, cause):
    with pytest.raises(mgp.ModelError, match=cause):
        run(model, np.random.default_rng(0).uniform(0.1, 1, 25))


@pytest.mark.slow
def test_a_joint_mode_that_misleads_is_not_a_default():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 20)), rng.normal(size=30)
    with pytest.raises(mgp.ModelError, match="21 parameters for 30 outcomes"):
        mgp.MGP(Parametric(regression)).run(KEY, X, y)
    attrs = mgp.compare(regression, num_bags=8).run(KEY, X, y)["bMGP"].posterior.attrs
    assert (attrs["engine"], attrs["weights"]) == ("PosteriorPredictive", "dirichlet")


@pytest.mark.slow
def test_a_kernel_stands_for_its_model_and_an_engine_for_its_method():
    data = regression_data(50)
    expected = mgp.bag(mgp.MGP(Parametric(regression)), 8).run(KEY, *data)
    assert_same_fit(mgp.bag(Parametric(NUTS(regression)), 8).run(KEY, *data), expected)
