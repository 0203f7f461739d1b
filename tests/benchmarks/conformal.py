"""Time conformal prediction beside add-one-in as one jitted JAX function.

Usage: python tests/benchmarks/conformal.py

There are 400 fitted rows, 10 columns, 2000 draws and 200 new rows. The baseline has a grid of
100 points. Its "mean" is the size of the sets.
"""

import harness
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_mgp as mgp

RNG = np.random.default_rng(0)
X = RNG.normal(size=(101_000, 10))
Y = X.sum(1) / 3 + RNG.normal(size=len(X))
FITTED, HELD_OUT, NEW = slice(400), slice(400, 1000), slice(1000, 1200)


def model(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 1).expand([10]).to_event(1))
    numpyro.sample("y", dist.Normal(X @ beta, numpyro.sample("sigma", dist.HalfNormal(5))), obs=y)


def fitted():
    return mgp.Bayes(model, progress_bar=False).run(jax.random.key(0), X[FITTED], Y[FITTED])


def baseline():
    posterior = fitted().posterior
    beta, sigma = (posterior[k].values.reshape(2000, -1) for k in ("beta", "sigma"))
    grid = np.linspace(Y[FITTED].min() - 2 * Y.std(), Y[FITTED].max() + 2 * Y.std(), 100)

    @jax.jit
    def sizes(beta, sigma, X, y, new):
        densities = jax.scipy.stats.norm.pdf(y, beta @ X.T, sigma)

        def one(x):
            terms = jax.scipy.stats.norm.logpdf(grid[:, None], beta @ x, sigma[:, 0])
            weights = jax.nn.softmax(terms, 1)
            own = jnp.sum(weights * jnp.exp(terms), 1, keepdims=True)
            return jnp.sum(1 + jnp.sum(weights @ densities <= own, 1) > 0.1 * (len(y) + 1))

        return jax.lax.map(one, new, batch_size=10) * (grid[1] - grid[0])

    return lambda seed: sizes(beta, sigma, X[FITTED], Y[FITTED], X[NEW])


def ours(kind, rows, new):
    def prepare():
        method = kind(model, fitted())
        return lambda seed: method.calibrate(X[rows], Y[rows]).predict(X[new]).size

    return prepare


JOBS = {
    "add-one-in": (baseline, 5),
    "FullConformal": (ours(mgp.FullConformal, FITTED, NEW), 5),
    "SplitConformal": (ours(mgp.SplitConformal, HELD_OUT, NEW), 5),
    "the same, 100,000 rows": (ours(mgp.SplitConformal, HELD_OUT, slice(1000, None)), 1),
}

if __name__ == "__main__":
    for call, times in zip(("first", "repeat"), harness.run(JOBS), strict=True):
        harness.ratio(f"FullConformal, {call}", times["add-one-in"], times["FullConformal"])
