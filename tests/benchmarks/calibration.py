"""Methods and tables that calibrate, beside their published algorithms where they have any.

The loss is a heteroskedastic regression's squared error, with 500 rows and 5 coefficients.
All use 200 resamples and calibrate the joint 95% ellipsoid. The published search has 2000
draws for each resample and round, by NUTS or by a random walk that is given its best proposal.
Their answer is the learning rate.
"""

from functools import partial

import experts
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from harness import Case
from models import PROBLEMS
from posteriors import COUNTS, METHODS, baseline, job

import numpyro_mgp as mgp

N, SIZE, BAGS = 500, 5, 200
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, SIZE))
Y = X.sum(1) + RNG.normal(size=N) * np.sqrt(np.sum(X**2, 1))


def model(X, y):
    beta = numpyro.sample("beta", dist.Normal(0, 100).expand([SIZE]).to_event(1))
    numpyro.factor("loss", -0.5 * (y - X @ beta) ** 2)


def published(sampler):
    import blackjax  # see `experts`

    estimate = np.linalg.lstsq(X, Y)[0].astype(np.float32)

    @jax.jit
    def covered(keys, counts, rate):
        def one(key, counts):
            def log_density(beta):
                return -0.5 * rate * counts @ (Y - X @ beta) ** 2 - 0.5 * beta @ beta / 100**2

            scale = jnp.ones(SIZE) / jnp.sqrt(rate * N)
            if sampler == "NUTS":
                kernel = blackjax.nuts(log_density, 0.8, scale**2)
            else:
                kernel = blackjax.normal_random_walk(log_density, 2.38 * scale / SIZE**0.5)

            def step(state, key):
                state = kernel.step(key, state)[0]
                return state, state.position

            draws = jax.lax.scan(step, kernel.init(estimate), jax.random.split(key, 2100))[1][100:]
            gaps = jnp.vstack([estimate, draws]) - draws.mean(0)
            distances = jnp.sum(gaps @ jnp.linalg.inv(jnp.cov(draws.T)) * gaps, 1)
            return jnp.mean(distances[1:] < distances[0]) <= 0.95

        # Whichever is faster: NUTS trajectories differ in length, and a walk's steps do not.
        batch = None if sampler == "NUTS" else BAGS
        return jax.lax.map(lambda x: one(*x), (keys, counts), batch_size=batch).mean()

    def call(seed):
        counts = np.random.default_rng(seed).multinomial(N, np.ones(N) / N, BAGS).astype(np.float32)
        rate = 0.5
        for t, keys in enumerate(jax.random.split(jax.random.key(seed), (17, BAGS)), 1):
            gap = float(covered(keys, counts, rate)) - 0.95
            if abs(gap) <= 0.01:
                break
            rate = max(rate + (1 + t) ** -0.51 * gap, 0.05)
        return rate

    return call


def ours():
    method = mgp.GPC(model, num_bags=BAGS, progress_bar=False)
    return lambda seed: method.run(jax.random.key(seed), X, Y).posterior.attrs["learning_rate"]


def stretched(nuts, positions):
    """A Poisson regression's draws, given the sandwich covariance."""
    (X, y), centre = map(np.asarray, nuts.data), positions.mean((0, 1))
    mean = np.exp(X @ centre)
    bread = np.linalg.cholesky(np.linalg.inv(X.T * mean @ X))
    meat = np.linalg.cholesky(bread.T @ (X.T * (y - mean) ** 2 @ X) @ bread)
    return (centre + (positions - centre) @ (bread @ meat @ np.linalg.inv(bread)).T)[..., 1]


def on_a_fit(fn):
    def prepare():
        model, X, y, _ = PROBLEMS[COUNTS]()
        fit = mgp.bag(METHODS["MGP"](model), log_likelihood=True).run(jax.random.key(0), X, y)
        return lambda seed: fn(fit) is None

    return prepare


def large_summary():
    def with_rows(x, y):
        mean = numpyro.deterministic("each", x * numpyro.sample("slope", dist.Normal(0, 10)))
        numpyro.sample("y", dist.Normal(mean, 1), obs=y)

    fit = mgp.bag(with_rows).run(
        jax.random.key(0), *np.random.default_rng(0).normal(size=(2, 10_000))
    )
    return lambda seed: len(mgp.summary(fit, "each"))


def study(name):
    model, X, y, _ = PROBLEMS["logistic 100x2"]()
    methods, simulate = {name: METHODS[name](model)}, lambda key: ((X, y), {}, {"target": 0})
    return lambda seed: mgp.coverage(jax.random.key(seed), methods, simulate, 20)["length"].item()


TABLES = {
    "summary": mgp.summary,
    "calibration": mgp.calibration,
    "joint_calibration": lambda fit: mgp.joint_calibration(fit, "beta"),
    "tighten": mgp.tighten,
    "oob_score": lambda fit: mgp.oob_score({"model": fit}),
}
CASES = [
    Case("GPC, loss 500x5", ours, lambda: published("NUTS"), "Published, by NUTS", 1),
    Case("GPC, loss 500x5", ours, lambda: published("walk"), "Published, by random walk"),
    Case(
        f"Sandwich, {COUNTS}",
        job(COUNTS, mgp.Sandwich),
        baseline(COUNTS, experts.bayes, stretched),
        "BlackJAX",
    ),
    Case(f"Gibbs, {COUNTS}", job(COUNTS, lambda model: mgp.Gibbs(model, 0.5))),
    *(Case(f"{name}, {COUNTS}", on_a_fit(fn)) for name, fn in TABLES.items()),
    Case("summary, 10,000 values", large_summary),
    *(
        Case(f"coverage, 20 {name} fits of logistic 100x2", partial(study, name), repeats=1)
        for name in ("bMGP", "BayesBag")
    ),
]
