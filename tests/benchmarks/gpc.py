"""Time `GPC` beside the algorithm of Syring and Martin (2019), compiled once in JAX.

Usage: python tests/benchmarks/gpc.py

The loss is a heteroskedastic regression's squared error, with 500 rows and 5 coefficients.
All use 200 resamples and calibrate the joint 95% ellipsoid. The published search has 2000
draws for each resample and round, by NUTS or by a random walk that is given its best proposal.
Its "mean" is the learning rate that it found.
"""

import blackjax
import harness
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_mgp as mgp

N, SIZE, BAGS = 500, 5, 200
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, SIZE))
Y = X.sum(1) + RNG.normal(size=N) * np.sqrt(np.sum(X**2, 1))


def model(X, y):
    beta = numpyro.sample("beta", dist.Normal(0, 100).expand([SIZE]).to_event(1))
    numpyro.factor("loss", -0.5 * (y - X @ beta) ** 2)


def published(sampler):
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
        return [rate]

    return lambda: call


def ours():
    method = mgp.GPC(model, num_bags=BAGS, progress_bar=False)
    return lambda seed: [method.run(jax.random.key(seed), X, Y).posterior.attrs["learning_rate"]]


JOBS = {"NUTS": (published("NUTS"), 1), "random walk": (published("walk"), 5), "GPC": (ours, 5)}

if __name__ == "__main__":
    first, repeat = harness.run(JOBS)
    for name in ("NUTS", "random walk"):
        harness.ratio(f"GPC, first, against the search by {name}", first[name], first["GPC"])
        harness.ratio(f"GPC, repeat, against the search by {name}", repeat[name], repeat["GPC"])
