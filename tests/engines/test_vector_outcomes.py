"""Families whose outcome is a vector, against their Fisher information."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, batches
from numpyro import sample
from scipy import optimize, special, stats

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric

N = 60
TRIALS = 4 + np.arange(N) % 2 * 6
FACTOR = np.array([[1.0], [0.5], [-1.0]])


def logits(t, xp=np):
    return xp.append(t, 0.0)


def tables(trials):
    return np.array(
        [(a, b, trials - a - b) for a in range(trials + 1) for b in range(trials + 1 - a)]
    )


def multinomial_log_pmf(t, y):
    return stats.multinomial.logpmf(y, y.sum(-1), special.softmax(logits(t)))


COUNTS = {
    "logits": (lambda x: dist.Multinomial(TRIALS, logits=x), multinomial_log_pmf),
    "probs": (lambda x: dist.Multinomial(TRIALS, jax.nn.softmax(x)), multinomial_log_pmf),
    "Dirichlet": (
        lambda x: dist.DirichletMultinomial(3 * jnp.exp(x), TRIALS),
        lambda t, y: stats.dirichlet_multinomial.logpmf(y, 3 * np.exp(logits(t)), y.sum(-1)),
    ),
}


def fit_of(family, y):
    def model(y):
        sample("y", family(logits(sample("t", dist.Normal(0, 1).expand([2])), jnp)), obs=y)

    return batches(mgp.MGP(Parametric(model)).run(KEY, y), "t")


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ["probs", *(pytest.param(k, marks=pytest.mark.slow) for k in ("logits", "Dirichlet"))]
)
def test_tables_of_counts(form):
    family, log_pmf = COUNTS[form]
    rng = np.random.default_rng(0)
    y = rng.multinomial(TRIALS, rng.dirichlet([5, 2, 3], N))
    mode = optimize.minimize(lambda t: t @ t / 2 - log_pmf(t, y).sum(), np.zeros(2)).x
    precision = np.eye(2)
    for table in map(tables, TRIALS):
        scores = [log_pmf(mode + h, table) - log_pmf(mode - h, table) for h in 1e-5 * np.eye(2)]
        precision += scores * np.exp(log_pmf(mode, table)) @ np.transpose(scores) / 4e-10
    assert_moments(fit_of(family, y), mode, np.diag(np.linalg.inv(precision)), slack=0.03)


@pytest.mark.slow
def test_a_low_rank_normal():
    covariance = FACTOR @ FACTOR.T + np.eye(3)
    y = np.random.default_rng(0).multivariate_normal([1, -1, 0], covariance, N)
    inverse = np.linalg.inv(covariance)
    posterior = np.linalg.inv(N * inverse[:2, :2] + np.eye(2))
    t = fit_of(lambda x: dist.LowRankMultivariateNormal(x, FACTOR, np.ones(3)), y)
    assert_moments(t, posterior @ (inverse @ y.sum(0))[:2], np.diag(posterior), slack=0.03)
