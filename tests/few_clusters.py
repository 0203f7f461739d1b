"""Designs with few or uneven units, and the peers that serve them, in NumPy."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

SIZE, CORRELATION = 20, 0.3


def regression(x, family, group=None, y=None):
    """With independent rows, unless the family is "mixed"."""
    wide = 10 if family in ("normal", "mixed") else 2.5
    eta = numpyro.sample("a", dist.Normal(0, wide)) + numpyro.sample("b", dist.Normal(0, wide)) * x
    if family == "mixed":
        tau = numpyro.sample("tau", dist.HalfNormal(2))
        with numpyro.plate("cluster", group.max() + 1):
            eta += tau * numpyro.sample("z", dist.Normal())[group]
    if family == "logistic":
        outcome = dist.Bernoulli(logits=eta)
    elif family == "poisson":
        outcome = dist.Poisson(jnp.exp(eta))
    else:
        outcome = dist.Normal(eta, numpyro.sample("sigma", dist.HalfNormal(10)))
    numpyro.sample("y", outcome, obs=y)


def draw(rng, design, count, family="normal", treated=0):
    """The covariate, each row's cluster and stratum, and outcomes on which it has no effect."""
    group, stratum = np.repeat(np.arange(count), SIZE), None
    x = (np.arange(count) < treated) * 1.0 if treated else rng.normal(size=count)
    if design == "uneven":  # one total, so that all data sets share a compiled program
        shares = special.softmax(rng.normal(size=count))
        group = np.repeat(np.arange(count), 2 + rng.multinomial(count * (SIZE - 2), shares))
    elif design == "paired":
        stratum = group // 2
    elif design in ("leverage", "overdispersed"):
        group = np.arange(count)
        x = rng.lognormal(size=count) if design == "leverage" else x
    shared, x = rng.normal(size=count)[group], x[group]
    if design == "overdispersed":  # where the true slope is 0.5
        y = rng.poisson(np.exp(1 + 0.5 * x) * rng.gamma(2, 0.5, count))
    elif design == "leverage" and family == "poisson":  # whose dispersion grows with x
        y = rng.poisson(3 * rng.gamma(4 / x, x / 4))
    elif design == "leverage":
        y = x * shared if family == "normal" else rng.binomial(1, 0.5, count)
    elif family == "logistic":
        y = rng.binomial(1, special.expit(shared))
    elif family == "poisson":
        y = rng.poisson(np.exp(1 + 0.4 * shared))
    else:
        y = CORRELATION**0.5 * shared + (1 - CORRELATION) ** 0.5 * rng.normal(size=len(x))
    return x, group, stratum, y


def working_regression(X, y, family):
    """The maximum likelihood estimate, with the design and residuals in units of the noise."""
    beta = np.linalg.lstsq(X, y)[0]
    if family in ("normal", "mixed"):
        sd = np.std(y - X @ beta, ddof=X.shape[1])
        return beta, X / sd, (y - X @ beta) / sd
    beta = np.zeros(X.shape[1])
    beta[0] = np.log(y.mean()) * (family == "poisson")
    for _ in range(15):
        eta = np.clip(X @ beta, -12, 12)
        mean = special.expit(eta) if family == "logistic" else np.exp(eta)
        variance = mean * (1 - mean) if family == "logistic" else mean
        beta += np.linalg.lstsq(X.T * variance @ X, X.T @ (y - mean))[0]
    return beta, X * variance[:, None] ** 0.5, (y - mean) / variance**0.5


def peer(X, residuals, group, contrast, power):
    """A standard error and its Satterthwaite degrees of freedom, from the rows' hat matrix.

    Each cluster's residuals are multiplied by (I − H)^−power: 0.5 is CR2, and 1 the jackknife.
    """
    bread = np.linalg.pinv(X.T @ X)
    maker, weights = np.eye(len(X)) - X @ bread @ X.T, X @ bread @ contrast
    adjusted = np.zeros((group.max() + 1, len(X)))
    for g, row in enumerate(adjusted):
        own = np.flatnonzero(group == g)
        values, vectors = np.linalg.eigh(maker[np.ix_(own, own)])
        scales = np.where(values > 1e-9, values.clip(1e-9) ** -power, 0)
        row[own] = vectors * scales @ vectors.T @ weights[own]
    b = adjusted @ maker @ adjusted.T
    variance = np.sum((adjusted @ residuals) ** 2) * (contrast @ bread @ contrast) / np.trace(b)
    return variance**0.5, np.trace(b) ** 2 / np.sum(b**2)


def peer_intervals(x, group, y, family="normal"):
    """For the slope: the model's own interval, CR1 with t, CR2 and the jackknife."""
    beta, X, residuals = working_regression(np.column_stack([np.ones(len(x)), x]), y, family)
    count, bread = group.max() + 1, np.linalg.pinv(X.T @ X)
    scores = np.bincount(group, X @ bread[1] * residuals)
    cr1 = np.sum(scores**2) * count / (count - 1) * (len(y) - 1) / (len(y) - 2)
    errors = {"own": (bread[1, 1] ** 0.5, np.inf), "CR1": (cr1**0.5, count - 1)}
    for name, power in ("CR2", 0.5), ("jackknife", 1):
        errors[name] = peer(X, residuals, group, np.array([0, 1]), power)
    return {k: stats.t.interval(0.95, df, beta[1], se) for k, (se, df) in errors.items()}
