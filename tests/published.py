"""The algorithms of Wang, Fong and Frazier (2026), transcribed plainly and apart from ours."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from scipy import linalg, special, stats

U = np.arange(1, 200, dtype=np.float32) / 200
BANDWIDTHS = np.arange(1, 20) / 20


def gaussian_mean(rng, y, kappa, num_paths, horizon):
    mean, sd = np.full(num_paths, y.mean()), np.sqrt(kappa * y.var(ddof=1))
    for i in range(len(y) + 1, len(y) + horizon + 1):
        mean += (rng.normal(mean, sd) - mean) / i
    return mean


def slab_share(beta, v1, v0, w):
    log_odds = stats.norm.logpdf(beta, 0, v1**0.5) - stats.norm.logpdf(beta, 0, v0**0.5)
    return special.expit(special.logit(w) + log_odds)


def spike_slab_mode(X, y, v1, w, ladder, df=None):
    beta, gram, moment = np.zeros(X.shape[1]), X.T @ X, X.T @ y
    for v0 in ladder:
        offset = np.log(w / (1 - w)) + np.log(v0 / v1) / 2
        for _ in range(500):
            gamma = special.expit(offset + beta**2 * (1 / v0 - 1 / v1) / 2)
            if df is not None:
                weighted = X.T * (df + 1) / (df + (y - X @ beta) ** 2)
                gram, moment = weighted @ X, weighted @ y
            factor = linalg.cho_factor(
                gram + np.diag(gamma / v1 + (1 - gamma) / v0), True, True, False
            )
            old, beta = beta, linalg.cho_solve(factor, moment, check_finite=False)
            if np.linalg.norm(beta - old) < 1e-6:
                break
    return beta


def spike_slab_curvature(beta, v1, v0, w):
    gamma = slab_share(beta, v1, v0, w)
    return gamma / v1 + (1 - gamma) / v0 - beta**2 * (1 / v0 - 1 / v1) ** 2 * gamma * (1 - gamma)


def regression_paths(rng, X, beta, curvature, future, num_paths, df=None):
    J = 1 if df is None else (df + 1) / (df + 3)
    Sigma, beta = np.linalg.inv(J * X.T @ X + np.diag(curvature)), np.tile(beta, (num_paths, 1))
    for x in future:
        k = Sigma @ x
        r = 1 + J * x @ k
        e = rng.normal(size=num_paths) if df is None else rng.standard_t(df, num_paths)
        beta += np.outer(e if df is None else (df + 1) * e / (df + e**2), k / np.sqrt(r))
        Sigma -= J * np.outer(k, k) / r
    return beta


def _copula_step(beta, x, v, a, c, i):
    rho = jnp.sqrt(1 - c / jnp.sqrt(i))
    H = ndtr((ndtri(U) - rho * ndtri(jnp.clip(v, 1e-6, 1 - 1e-6))) / jnp.sqrt(1 - rho**2))
    return beta + a / (i + 1) * jnp.outer(x, U - jnp.clip(H, 1e-6, 1 - 1e-6))


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, None, None, None))
def _quantile_pass(X, y, start, a, c):
    def step(beta, row):
        x, y, i = row
        curve = jnp.sort(x @ beta)
        v = jnp.mean(curve <= y)
        beta = _copula_step(beta, x, v, a, c, i)
        score = -jnp.log(jnp.interp(v, U[1:], 200 * jnp.diff(curve)))
        return jnp.sort(beta) if len(beta) == 1 else beta, score

    beta, scores = jax.lax.scan(step, start, (X, y, jnp.arange(1.0, len(y) + 1)))
    return beta, scores.mean()


def quantile_fit(rng, X, y, num_permutations=10, bandwidths=BANDWIDTHS):
    """The curve, a and c, for a design with an intercept. One column means `Quantile`."""
    n, d = X.shape
    a, start = 12**0.5 * np.std(y - X @ np.linalg.lstsq(X, y)[0]), np.zeros((d, len(U)))
    if d == 1:
        start[0] = y.min() + U * np.ptp(y)
    else:
        a /= np.linalg.det(X.T @ X / n) ** (1 / (d - 1))
        low, high = np.quantile(y, [0.25, 0.75])
        start[0] = low + 2 * (high - low) * (U - 0.25)
    rows = np.array([rng.permutation(n) for _ in range(num_permutations)])
    fits = [_quantile_pass(X[rows], y[rows], start, a, c) for c in bandwidths]
    best = np.nanargmax([np.mean(scores) for _, scores in fits])
    return np.mean(fits[best][0], 0), a, bandwidths[best]


@partial(jax.jit, static_argnames=("num_paths", "horizon"))
def quantile_paths(rng_key, X, beta, a, c, num_paths, horizon):
    n = len(X)

    def path(key):
        first, second, third = jax.random.split(key, 3)
        rows = jax.random.choice(second, n, (horizon,), p=jax.random.dirichlet(first, jnp.ones(n)))
        steps = X[rows], jax.random.uniform(third, (horizon,)), jnp.arange(n + 1.0, n + horizon + 1)
        return jax.lax.scan(
            lambda b, s: (_copula_step(b, s[0], s[1], a, c, s[2]), None), beta, steps
        )[0]

    return jax.vmap(path)(jax.random.split(rng_key, num_paths))
