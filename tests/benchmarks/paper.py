"""Time the paper's engines beside plain transcriptions of the published algorithms.

Usage: python tests/benchmarks/paper.py CYCLONE_FILE
"""

import runpy
import sys
from pathlib import Path

import harness
import jax
import numpy as np
from threadpoolctl import threadpool_limits

import numpyro_mgp as mgp
from numpyro_mgp.engines import QuantileRegression

TESTS = Path(__file__).parents[1]
PUBLISHED = runpy.run_path(str(TESTS / "published.py"))
SPARSE, CYCLONES = (
    runpy.run_path(str(TESTS.parent / "examples" / "paper" / f"{name}.py"))
    for name in ("sparse_regression", "cyclones")
)
(X, Y), _, _ = SPARSE["simulator"]("linear", 0, 200)(np.uint32([0, 0]))
YEAR, WIND = (np.ravel(column) for column in CYCLONES["load"](sys.argv[1]))
LADDER = [1, 0.5, 0.1, 0.05, 0.01, 0.005, 0.001, 0.0005]


def spike_slab(with_paths):
    def one_bag(rng):
        rows = rng.integers(len(Y), size=len(Y))
        mode = PUBLISHED["spike_slab_mode"](X[rows], Y[rows], 9, 0.25, LADDER)
        if not with_paths:
            return mode[:1]
        curvature = PUBLISHED["spike_slab_curvature"](mode, 9, 0.0005, 0.25)
        future = rng.normal(size=(5000, X.shape[1]))
        return PUBLISHED["regression_paths"](rng, X[rows], mode, curvature, future, 20)[:, 0]

    def call(seed):
        with threadpool_limits(1):
            return [one_bag(rng) for rng in np.random.default_rng(seed).spawn(50)]

    return lambda: call


def our_spike_slab():
    method = SPARSE["methods"]("linear", "spike", 200)["bMGP"]
    return lambda seed: method.run(jax.random.key(seed), X, Y).posterior["beta"][..., 0]


def published_cyclones(num_bags, num_paths):
    """The slope of the median, whose law the few orderings disturb least."""
    design = np.column_stack([np.ones(len(YEAR)), (YEAR - YEAR.mean()) / YEAR.std()])
    y = (WIND - WIND.mean()) / WIND.std()

    def one_bag(rng):
        rows = rng.integers(len(y), size=len(y)) if num_bags > 1 else slice(None)
        fit = PUBLISHED["quantile_fit"](rng, design[rows], y[rows])
        key = jax.random.key(rng.integers(2**31))
        paths = PUBLISHED["quantile_paths"](key, design[rows], *fit, num_paths, 5000)
        return np.asarray(paths)[:, 1, 99] * WIND.std() / YEAR.std()

    return lambda: lambda seed: [one_bag(r) for r in np.random.default_rng(seed).spawn(num_bags)]


def our_cyclones(method):
    def call(seed):
        return method.run(jax.random.key(seed), YEAR, WIND).posterior["beta"][..., 0, 1]

    return lambda: call


OPTIONS = {"num_samples": 10_000, "progress_bar": False}
ENGINE = QuantileRegression(CYCLONES["LEVELS"], start="quartiles", num_permutations=10)
SAME_LAW = mgp.MGP(ENGINE, horizon=5000, tail=False, **OPTIONS)
DEFAULT = mgp.MGP(QuantileRegression(CYCLONES["LEVELS"]), **OPTIONS)
JOBS = {
    "published spike-slab": (spike_slab(True), 1),
    "its EM starts": (spike_slab(False), 3),
    "spike-slab": (our_spike_slab, 3),
    "published QMP": (published_cyclones(1, 10_000), 1),
    "QMP": (our_cyclones(SAME_LAW), 3),
    "default QMP": (our_cyclones(DEFAULT), 3),
    "published bagged QMP": (published_cyclones(50, 20), 1),
    "bagged QMP": (our_cyclones(mgp.bag(SAME_LAW, 50, 20)), 3),
    "default bagged QMP": (our_cyclones(mgp.bag(DEFAULT, 50, 20)), 3),
}

if __name__ == "__main__":
    first, repeat = harness.run(JOBS)
    for baseline in ("its EM starts", "published spike-slab"):
        harness.ratio(
            f"Spike-slab, repeat, against {baseline}", repeat[baseline], repeat["spike-slab"]
        )
    for job in ("QMP", "default QMP", "bagged QMP", "default bagged QMP"):
        baseline = f"published {job.removeprefix('default ')}"
        harness.ratio(f"{job}, first", first[baseline], first[job])
        harness.ratio(f"{job}, repeat", repeat[baseline], repeat[job])
