"""Prediction, beside NumPyro's `Predictive` and add-one-in as one jitted JAX function.

There are 400 fitted rows, 10 columns, 2000 draws and 200 new rows. The baseline has a grid of
100 points. The answer is the mean size of the sets.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from harness import Case
from models import PROBLEMS
from numpyro.infer import Predictive

import numpyro_mgp as mgp

RNG = np.random.default_rng(0)
X = RNG.normal(size=(101_000, 10))
Y = X.sum(1) / 3 + RNG.normal(size=len(X))
FITTED, HELD_OUT, NEW = slice(400), slice(400, 1000), slice(1000, 1200)
MANY, REST = slice(1000, 6000), slice(1000, None)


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

    return lambda seed: sizes(beta, sigma, X[FITTED], Y[FITTED], X[NEW]).mean()


def ours(kind, rows, new):
    def prepare():
        method = kind(model, fitted())
        return lambda seed: method.calibrate(X[rows], Y[rows]).predict(X[new]).size.mean()

    return prepare


def predictive():
    posterior = fitted().posterior
    draws = {name: np.concatenate(posterior[name].values) for name in ("beta", "sigma")}
    simulate = jax.jit(lambda key, draws, X: Predictive(model, draws)(key, X)["y"])
    return lambda seed: simulate(jax.random.key(seed), draws, X[MANY])[:, 0].reshape(4, -1)


def our_predictive():
    fit = fitted()
    return lambda seed: mgp.predict(jax.random.key(seed), model, fit, X[MANY]).predictions.y[..., 0]


def label_shift():
    method, target = mgp.LabelShift(model, fitted()), X[MANY][Y[MANY] > -1]
    return lambda seed: method.calibrate(X[HELD_OUT], Y[HELD_OUT]).estimate(target)(1.0)


def new_groups():
    model, X, y, _ = PROBLEMS["hierarchical 1000x8"]()
    method = mgp.NewGroups(model, mgp.Bayes(model).run(jax.random.key(0), X[:50], y[:50]), "group")
    early = np.where(np.arange(8) < 3, y[-100:], np.nan)
    return lambda seed: len(mgp.bands(method.predict(jax.random.key(seed), X[-100:], early)))


CASES = [
    Case("predict, 5000 rows", our_predictive, predictive, "`Predictive`, jitted"),
    Case("FullConformal, 200 rows", ours(mgp.FullConformal, FITTED, NEW), baseline, "JAX by hand"),
    Case("SplitConformal, 200 rows", ours(mgp.SplitConformal, HELD_OUT, NEW)),
    Case("SplitConformal, 100,000 rows", ours(mgp.SplitConformal, HELD_OUT, REST), repeats=1),
    Case("LabelShift", label_shift),
    Case("NewGroups and bands, 100 groups", new_groups),
]
