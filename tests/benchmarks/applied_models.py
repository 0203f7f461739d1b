"""Further models that applied work meets, which are timed with no baseline."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from models import Problem, design, predictor
from numpyro import sample
from numpyro.contrib.hsgp.approximation import hsgp_squared_exponential


def gamma(n, p):
    def model(X, y=None):
        shape = sample("shape", dist.LogNormal(0, 2))
        sample("y", dist.Gamma(shape, shape * jnp.exp(-predictor(X))), obs=y)

    rng, X, eta = design(n, p)
    return Problem(model, X, np.exp(eta + rng.normal(size=n) / 2))


def ordinal(n, p):
    def model(X, y=None):
        ordered = dist.transforms.OrderedTransform()
        cuts = sample("cuts", dist.TransformedDistribution(dist.Normal(0, 2).expand([4]), ordered))
        sample("y", dist.OrderedLogistic(predictor(X), cuts), obs=y)

    rng, X, eta = design(n, p + 1)
    return Problem(model, X[:, 1:], np.digitize(eta + 1.7 * rng.normal(size=n), [-2, -0.5, 0.5, 2]))


def beta_binomial(n):
    def model(X, y=None):
        share, size = sample("share", dist.Beta(1, 1)), sample("size", dist.LogNormal(2, 1.5))
        numpyro.deterministic("target", share)
        sample("y", dist.BetaBinomial(share * size, (1 - share) * size, X), obs=y)

    rng = np.random.default_rng(0)
    trials = rng.integers(50, 800, n)
    return Problem(model, trials, rng.binomial(trials, rng.beta(3, 27, n)))


def fixed_effects(n, levels):
    level = np.arange(n) % levels

    def model(X, y=None):
        effects = sample("effects", dist.Normal(0, 10).expand([levels]))
        mean = effects[level] + predictor(X)
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(5))), obs=y)

    rng, X, eta = design(n, 4)
    return Problem(model, X[:, 1:], eta + rng.normal(size=levels)[level] + rng.standard_t(5, n))


def gaussian_process(n):
    def model(X, y=None):
        height, length = sample("height", dist.HalfNormal(2)), sample("length", dist.LogNormal())
        mean = hsgp_squared_exponential(X, height, length, ell=4.5, m=20)
        numpyro.deterministic("target", mean[0])
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(1))), obs=y)

    rng = np.random.default_rng(0)
    X = rng.uniform(-3, 3, n)
    return Problem(model, X, np.sin(2 * X) + rng.standard_t(5, n) / 3)


def growth_curve(n):
    def model(X, y=None):
        rate, top = sample("rate", dist.LogNormal()), sample("top", dist.LogNormal(2, 1))
        numpyro.deterministic("target", rate)
        path = odeint(lambda x, _: rate * x * (1 - x / top), 1.0, jnp.append(0, X), rtol=1e-6)
        sample("y", dist.Normal(path[1:], sample("sigma", dist.HalfNormal(1))), obs=y)

    times = np.linspace(0.1, 8, n)
    noise = np.random.default_rng(0).standard_t(8, n) / 2
    return Problem(model, times, 10 / (1 + 9 * np.exp(-0.8 * times)) + noise)


APPLIED = {
    "Gamma 300000x12": partial(gamma, 300_000, 12),
    "ordinal 5000x10": partial(ordinal, 5000, 10),
    "beta-binomial 12": partial(beta_binomial, 12),
    "300 fixed effects, 6000": partial(fixed_effects, 6000, 300),
    "HSGP 500": partial(gaussian_process, 500),
    "ODE 60": partial(growth_curve, 60),
}
