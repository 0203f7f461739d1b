"""Baselines for a NumPyro model: BlackJAX or hand-written JAX, compiled once, on every core."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from harness import Answer
from jax import lax
from jax.flatten_util import ravel_pytree
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import init_to_median
from numpyro.infer.util import constrain_fn, initialize_model, potential_energy

CORES = len(os.sched_getaffinity(0))
WARMUP, BURN_IN, DRAWS_PER_BAG, HORIZON = 500, 100, 5, 100


def timed_map(fn, items):
    start = time.perf_counter()
    with ThreadPoolExecutor(CORES) as pool:
        results = list(pool.map(lambda item: jax.block_until_ready(fn(item)), items))
    return results, time.perf_counter() - start


class Nuts:
    """Window adaptation, with a dense metric up to 100 parameters."""

    def __init__(self, problem, blackjax):
        model, self.data = problem.model, jax.device_put((problem.X, problem.y))
        start = initialize_model(
            jax.random.key(0), model, model_args=self.data, init_strategy=init_to_median
        ).param_info.z
        start, unravel = ravel_pytree(start)

        def density(data):
            return lambda z: -potential_energy(model, data, {}, unravel(z))

        def adapt(key, data):
            warmup = blackjax.window_adaptation(blackjax.nuts, density(data), len(start) > 100)
            state, tuning = warmup.run(key, start, num_steps=WARMUP)[0]
            return state.position, tuning

        def sample(key, data, position, tuning, skip, thinning, count):
            kernel = blackjax.nuts(density(data), **tuning)

            def step(i, carry):
                state = kernel.step(jax.random.fold_in(key, i), carry[0])[0]
                return state, carry[1].at[jnp.maximum(i - skip, 0) // thinning].set(state.position)

            first = kernel.init(position), jnp.zeros((1000, len(position)))
            draws = lax.fori_loop(0, skip + thinning * count, step, first)[1]
            values = jax.vmap(lambda z: constrain_fn(model, data, {}, unravel(z), True)["target"])
            return values(draws), draws

        self.adapt, self.sample = jax.jit(adapt), jax.jit(sample)

    def tuned(self, keys):
        # Tracing a NumPyro model is not thread-safe, so it is done before threads start.
        self.adapt.lower(keys[0], self.data).compile()
        tunings = timed_map(lambda key: self.adapt(key, self.data), keys)[0]
        self.sample.lower(keys[0], self.data, *tunings[0], 0, 1, 1).compile()
        return tunings

    def chains(self, seed):
        """By chain: the targets and the positions. Then the seconds that sampling took."""
        keys = jax.random.split(jax.random.key(seed), (2, CORES))
        items = list(zip(keys[1], self.tuned(keys[0]), strict=True))
        results, seconds = timed_map(
            lambda x: self.sample(x[0], self.data, *x[1], 0, 1, 1000), items
        )
        return *map(np.stack, zip(*results, strict=True)), seconds


def _lazily(problem):
    """Set-up belongs to the first call, as it does for the library."""
    import blackjax  # not at the top, since it starts JAX's threads and the harness forks

    return cache(lambda: Nuts(problem, blackjax))


def bayes(problem, then=None):
    nuts = _lazily(problem)

    def call(seed):
        targets, positions, seconds = nuts().chains(seed)
        return Answer(then(nuts(), positions) if then else targets, seconds, is_chain=True)

    return call


def bayes_bag(problem, num_bags):
    """One warm-up for all bags. Each has a burn-in, and is thinned as the full fit suggests."""
    made = _lazily(problem)

    def call(seed):
        nuts, keys = made(), jax.random.split(jax.random.key(seed), num_bags + 2)
        ((position, tuning),) = nuts.tuned(keys[-1:])
        pilot = np.asarray(nuts.sample(keys[-2], nuts.data, position, tuning, 0, 1, 250)[0])
        thinning = int(np.clip(250 / effective_sample_size(pilot[None, :250]), 1, 10))

        def one(bag):
            rows = np.random.default_rng([seed, bag]).integers(len(problem.y), size=len(problem.y))
            data = problem.X[rows], problem.y[rows]
            plan = BURN_IN, thinning, DRAWS_PER_BAG
            targets = nuts.sample(keys[bag], jax.device_put(data), position, tuning, *plan)[0]
            return np.asarray(targets)[:DRAWS_PER_BAG]

        return Answer(*timed_map(one, range(num_bags)))

    return call


def martingale(problem, num_bags, num_paths):
    """Fisher scoring, then Sherman–Morrison steps, with the model's scores derived by hand."""
    form, (n, *_) = problem.by_hand, problem.y.shape
    X, y = jax.device_put((problem.X, problem.y.astype(np.float32)))
    prior_mean, prior_sd = np.broadcast_arrays(*form.prior)

    @jax.jit
    def fit(X, y, weights, beta):
        def step(carry):
            beta, _, _, _, count = carry
            mean, variance, slopes = form.linearise(beta, X)
            scale = weights @ (y - mean) ** 2 / n if form.has_scale else 1.0
            precision = slopes.T * (weights * variance / scale) @ slopes + jnp.diag(prior_sd**-2.0)
            score = (weights * (y - mean)) @ slopes / scale - (beta - prior_mean) / prior_sd**2
            move = jax.scipy.linalg.solve(precision, score, assume_a="pos")
            return beta + move, scale, precision, move @ score, count + 1

        first = beta, 1.0, jnp.eye(len(beta)), jnp.inf, 0
        beta, scale, precision, *_ = lax.while_loop(
            lambda c: (c[3] > 0.002) & (c[4] < 50), step, first
        )
        return beta, scale, jnp.linalg.inv(precision)

    @jax.jit
    def paths(key, X, rows, beta, scale, covariance):
        def step(carry, inputs):
            (beta, scale, covariance, count), (key, row) = carry, inputs
            mean, variance, slopes = (x[0] for x in form.linearise(beta, X[row][None]))
            error = form.draw(key, mean, scale) - mean
            gain = covariance @ slopes
            spread = scale + variance * slopes @ gain
            covariance -= jnp.outer(gain, gain * variance / spread)
            beta += gain * error / jnp.sqrt(scale * spread)
            scale *= jnp.exp((error**2 / scale - 1) / count) if form.has_scale else 1
            return (beta, scale, covariance, count + 1), None

        def one(key, rows):
            keys = jax.random.split(key, HORIZON + 1)
            last = lax.scan(step, (beta, scale, covariance, n + 1.0), (keys[1:], rows))[0]
            noise = jax.random.normal(keys[0], beta.shape)
            return (last[0] + jnp.linalg.cholesky(last[2]) @ noise)[1]

        return jax.vmap(one)(jax.random.split(key, len(rows)), rows)

    def call(seed):
        centre = fit(X, y, np.ones(n, np.float32), prior_mean.astype(np.float32))
        keys = jax.random.split(jax.random.key(seed), num_bags or 20)

        def one(index):
            rng, start = np.random.default_rng([seed, index]), centre
            # Rows come from the bag alone: a Pólya urn would not change the parameters' law.
            rows = rng.integers(n, size=n) if num_bags else np.arange(n)
            if num_bags:
                start = fit(X, y, np.bincount(rows, minlength=n).astype(np.float32), centre[0])
            return paths(keys[index], X, rng.choice(rows, (num_paths, HORIZON)), *start)

        paths.lower(keys[0], X, np.zeros((num_paths, HORIZON), int), *centre).compile()
        return Answer(*timed_map(one, range(len(keys))))

    return call
