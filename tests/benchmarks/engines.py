"""The engines with no NumPyro model, beside plain transcriptions of the published algorithms."""

import runpy
import time
from pathlib import Path

import jax
import numpy as np
from harness import Answer, Case, by_batch
from models import example
from threadpoolctl import threadpool_limits

import numpyro_mgp as mgp
from numpyro_mgp.engines import BayesianBootstrap, GaussianMean, Quantile, QuantileRegression

PUBLISHED = runpy.run_path(str(Path(__file__).parents[1] / "published.py"))
SPARSE = example("paper/sparse_regression.py")
LADDER = [1, 0.5, 0.1, 0.05, 0.01, 0.005, 0.001, 0.0005]
RNG = np.random.default_rng(0)
SKEWED = RNG.gamma(2, size=10_000)
YEAR = RNG.normal(size=300)
WIND = 3 + 0.3 * YEAR + RNG.gamma(3, 0.5, 300)


def job(method, data, name, *index):
    def prepare():
        args = data()
        return lambda seed: by_batch(method.run(jax.random.key(seed), *args), name, *index)

    return prepare


def over_bags(one_bag, count, data):
    """The first bag may compile, so the others set the time of those that are left out."""

    def prepare():
        args = data()

        def call(seed):
            first, *others = np.random.default_rng(seed).spawn(count)
            with threadpool_limits(1):
                draws, start = [one_bag(first, *args)], time.perf_counter()
                draws += [one_bag(rng, *args) for rng in others]
            return Answer(draws, (time.perf_counter() - start) * count / (count - 1))

        return call

    return prepare


def sparse_data():
    return SPARSE["simulator"]("linear", 0, 200)(np.uint32([0, 0]))[0]


def spike_slab(rng, X, y):
    """EM as published, and then the closed form of the steps, as an expert would derive it."""
    rows = rng.integers(len(y), size=len(y))
    mode = PUBLISHED["spike_slab_mode"](X[rows], y[rows], 9, 0.25, LADDER)
    precision = X[rows].T @ X[rows] + np.diag(
        PUBLISHED["spike_slab_curvature"](mode, 9, 5e-4, 0.25)
    )
    future = rng.normal(size=(5000, X.shape[1]))
    fall = np.linalg.inv(precision) - np.linalg.inv(precision + future.T @ future)
    return rng.normal(mode[0], np.sqrt(abs(fall[0, 0])), 20)


def gaussian_mean(rng, y):
    bag = rng.choice(y, len(y))
    return rng.normal(bag.mean(), bag.std(ddof=1) / np.sqrt(len(y)), 5)


def bayesian_bootstrap(rng, y):
    weights = rng.standard_exponential((100, len(y)))
    return weights @ y / weights.sum(1)


def quantiles(rng, *data):
    """The median, or its slope, whose law the few orderings disturb least."""
    *columns, y = data
    rows = rng.integers(len(y), size=len(y))
    design = np.column_stack(
        [np.ones(len(y)), *((x - x[rows].mean()) / x[rows].std() for x in columns)]
    )
    fit = PUBLISHED["quantile_fit"](rng, design[rows], y[rows])
    key = jax.random.key(rng.integers(2**31))
    curves = np.asarray(PUBLISHED["quantile_paths"](key, design[rows], *fit, 20, 5000))
    return curves[:, 1, 99] / columns[0][rows].std() if columns else np.sort(curves)[:, 0, 99]


def published_law(engine, start):
    method = mgp.MGP(engine([0.5], start=start, num_permutations=10), horizon=5000, tail=False)
    return mgp.bag(method, 50, 20)


def one_column():
    return (SKEWED,)


CASES = [
    Case(
        "GaussianMean, bagged, 10000",
        job(mgp.bag(mgp.MGP(GaussianMean())), one_column, "mean"),
        over_bags(gaussian_mean, 400, one_column),
        "NumPy",
    ),
    Case(
        "BayesianBootstrap mean, 10000",
        job(mgp.MGP(BayesianBootstrap(), mgp.functionals.mean()), one_column, "mean"),
        over_bags(bayesian_bootstrap, 20, one_column),
        "NumPy",
    ),
    Case(
        "SparseRegression, 50 bags, 250x200",
        job(SPARSE["methods"]("linear", "spike", 200)["bMGP"], sparse_data, "beta", 0),
        over_bags(spike_slab, 25, sparse_data),
        "SciPy",
    ),
    Case(
        "Quantile, 50 bags, 300",
        job(published_law(Quantile, "range"), lambda: (WIND,), "Q", 0),
        over_bags(quantiles, 8, lambda: (WIND,)),
        "Published, in JAX",
        1,
    ),
    Case(
        "QuantileRegression, 50 bags, 300x2",
        job(published_law(QuantileRegression, "quartiles"), lambda: (YEAR, WIND), "beta", 0, 1),
        over_bags(quantiles, 10, lambda: (YEAR, WIND)),
        "Published, in JAX",
        1,
    ),
]
