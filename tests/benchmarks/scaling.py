"""Measure how time and memory grow with rows, bags and successive runs.

Usage: python tests/benchmarks/scaling.py
"""

import gc

import harness
import jax
import models
import psutil

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric


def bagged(num_rows, num_bags):
    model, X, y, _ = models.linear(num_rows, 20)
    method = mgp.bag(mgp.MGP(Parametric(model)), num_bags, progress_bar=False)
    return lambda seed: method.run(jax.random.key(seed), X, y).posterior["target"]


def successive():
    model, X, y, _ = models.poisson(200, 3)
    method = mgp.compare(model, num_bags=8, progress_bar=False)

    def call(_):
        sizes = []
        for seed in range(210):
            method.run(jax.random.key(seed), X + seed / 1000, y)
            if seed % 100 == 9:
                gc.collect()
                sizes.append(psutil.Process().memory_info().rss / 1e6)
        return sizes

    return call


if __name__ == "__main__":
    for size in (10_000, 400), (10_000, 4000), (100_000, 400), (1_000_000, 400):
        timing = harness.measure(lambda size=size: bagged(*size), 1 if size[0] < 1e6 else 0)
        print("{:,} rows, {} bags: {:.1f} s, then {:.1f} s, {:.2f} GB".format(*size, *timing[:3]))
    print("MB after 10, 110 and 210 runs:", harness.measure(successive, 0).answers[0].draws.round())
