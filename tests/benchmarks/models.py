"""Models and simulated data for the benchmarks. Most are mildly wrong, as real ones are.

Each has a scalar site ``target``, by which a job's answer is set beside its baseline's.
"""

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import sample
from scipy.special import expit


class ByHand(NamedTuple):
    """A model as an expert would write it for score steps."""

    linearise: Callable  # beta, X -> the mean, the variance over the scale, and the slopes
    draw: Callable  # key, mean, scale -> an outcome
    prior: tuple  # beta's mean and SD
    has_scale: bool = False


class Problem(NamedTuple):
    model: Callable
    X: np.ndarray
    y: np.ndarray  # its first axis holds the units
    by_hand: ByHand | None = None


def _vector(name, scale, *shape):
    return sample(name, dist.Normal(0, scale).expand(shape).to_event(len(shape)))


def design(n, p):
    """Correlated columns and an intercept, with a linear predictor of about unit variance."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p), np.float32)
    X += 0.5 * rng.standard_normal((n, 1), np.float32)
    X[:, 0] = 1
    return rng, X, X @ (np.cos(np.arange(p)) / np.sqrt(p)).astype(np.float32)


def predictor(X):
    beta = _vector("beta", 2.5, X.shape[1])
    numpyro.deterministic("target", beta[1])
    return X @ beta


def _normal(key, mean, scale):
    return mean + jnp.sqrt(scale) * jax.random.normal(key)


def logistic(n, p):
    def model(X, y=None):
        sample("y", dist.Bernoulli(logits=predictor(X)), obs=y)

    def linearise(beta, X):
        mean = jax.nn.sigmoid(X @ beta)
        return mean, mean * (1 - mean), X

    rng, X, eta = design(n, p)
    form = ByHand(
        linearise, lambda key, mean, _: jax.random.bernoulli(key, mean), (np.zeros(p), 2.5)
    )
    return Problem(model, X, rng.binomial(1, 0.05 + 0.9 * expit(eta)), form)


def poisson(n, p):
    def model(X, y=None):
        sample("y", dist.Poisson(jnp.exp(predictor(X))), obs=y)

    def linearise(beta, X):
        return jnp.exp(X @ beta), jnp.exp(X @ beta), X

    rng, X, eta = design(n, p)
    form = ByHand(linearise, lambda key, mean, _: jax.random.poisson(key, mean), (np.zeros(p), 2.5))
    return Problem(model, X, rng.poisson(np.exp(eta) * rng.gamma(3, 1 / 3, n)), form)


def linear(n, p):
    def model(X, y=None):
        sample("y", dist.Normal(predictor(X), sample("sigma", dist.HalfNormal(5))), obs=y)

    rng, X, eta = design(n, p)
    form = ByHand(lambda b, X: (X @ b, jnp.ones(len(X)), X), _normal, (np.zeros(p), 2.5), True)
    return Problem(model, X, eta + rng.normal(size=n) * (0.5 + np.abs(X[:, 1])), form)


def dose_response(n):
    def model(X, y=None):
        base, top = sample("base", dist.Normal(0, 5)), sample("top", dist.Normal(0, 10))
        half, hill = sample("half", dist.LogNormal(3, 1)), sample("hill", dist.LogNormal(0, 0.5))
        numpyro.deterministic("target", top)
        mean = base + top / (1 + (half / X) ** hill)
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(2))), obs=y)

    def curve(beta, X):
        return beta[0] + beta[1] * jax.nn.sigmoid(jnp.exp(beta[3]) * (jnp.log(X) - beta[2]))

    def linearise(beta, X):
        return curve(beta, X), jnp.ones(len(X)), jax.jacfwd(curve)(beta, X)

    form = ByHand(linearise, _normal, (np.array([0, 0, 3, 0]), np.array([5, 10, 1, 0.5])), True)
    rng = np.random.default_rng(0)
    dose = np.exp(rng.uniform(0, 6, n))
    return Problem(model, dose, 1 + 5 / (1 + (20 / dose) ** 1.5) + rng.standard_t(5, n) / 2, form)


def hierarchical(num_groups, size):
    def model(X, y=None):
        mean, slope = sample("mean", dist.Normal(0, 5)), sample("slope", dist.Normal(0, 5))
        tau, sigma = sample("tau", dist.HalfNormal(2)), sample("sigma", dist.HalfNormal(2))
        numpyro.deterministic("target", slope)
        with numpyro.plate("group", len(X)):
            level = sample("level", dist.Normal(mean, tau))
            sample("y", dist.Normal(level[:, None] + slope * X, sigma).to_event(1), obs=y)

    rng = np.random.default_rng(0)
    X, (level, slope) = rng.normal(size=(num_groups, size)), rng.normal(size=(2, num_groups, 1))
    return Problem(model, X, level + (1 + slope / 2) * X + rng.normal(size=X.shape))


def mixture(n):
    def model(X, y=None):
        low, gap = sample("low", dist.Normal(0, 5)), sample("gap", dist.LogNormal(1, 0.5))
        numpyro.deterministic("target", gap)
        shares = dist.Categorical(sample("shares", dist.Dirichlet(jnp.full(2, 5.0))))
        parts = dist.Normal(low + gap * jnp.arange(2), sample("sigma", dist.LogNormal(0, 0.5)))
        with numpyro.plate("row", len(X)):
            sample("y", dist.MixtureSameFamily(shares, parts), obs=y)

    rng = np.random.default_rng(0)
    return Problem(model, np.zeros(n), 4 * rng.binomial(1, 0.4, n) + rng.standard_t(8, n))


def network(n, width):
    def model(X, y=None):
        first, second = _vector("first", 1, X.shape[1], width), _vector("second", 1, width)
        numpyro.deterministic("target", jnp.tanh(first.sum(0) / 2) @ second)
        mean = jnp.tanh(X @ first) @ second
        sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(1))), obs=y)

    rng, X, _ = design(n, 3)
    return Problem(model, X, np.sin(X[:, 1]) + 0.3 * X[:, 2] ** 2 + rng.normal(size=n) / 2)


def trial():
    """The Student-t regression of ACTG175, whose target is the effect of arm 2."""

    def model(X, y=None):
        beta = _vector("beta", 10, X.shape[1])
        numpyro.deterministic("target", beta[-2])
        sample("y", dist.StudentT(5, X @ beta, sample("tau", dist.HalfCauchy(5))), obs=y)

    covariates, arm, y, _ = example("actg175.py")["load"]()
    X = np.column_stack([np.ones(len(arm)), covariates, np.eye(4)[arm, 1:]])
    return Problem(model, X, y.to_numpy())


def example(path):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / path))


PROBLEMS = {
    "ACTG175": trial,
    "logistic 100x2": partial(logistic, 100, 2),
    "logistic 10000x50": partial(logistic, 10_000, 50),
    "Poisson 1000x10": partial(poisson, 1000, 10),
    "Poisson 100000x10": partial(poisson, 100_000, 10),
    "linear 1000000x20": partial(linear, 1_000_000, 20),
    "linear 5000x1000": partial(linear, 5000, 1000),
    "non-linear 500": partial(dose_response, 500),
    "hierarchical 1000x8": partial(hierarchical, 1000, 8),
    "mixture 1000": partial(mixture, 1000),
    "network 200x5": partial(network, 200, 5),
}
