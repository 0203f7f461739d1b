"""Table 1 of Wang, Fong and Frazier (2026): an engine with half the right variance.

Usage: python examples/paper/gaussian_mean.py
"""

from itertools import product
from math import ceil

import jax
import numpy as np
import pandas as pd

import numpyro_mgp as mgp
from numpyro_mgp.engines import GaussianMean


def study(rng_key, law, n, num_replications=200):
    def simulate(key):
        rng = np.random.default_rng(jax.random.key_data(key).tolist())
        if law == "normal":
            return (rng.normal(size=n),), {}, {"mean": 0}
        return (rng.gamma(2, 1 / 2, n),), {}, {"mean": 1}

    method = mgp.MGP(GaussianMean(kappa=0.5), horizon=ceil(n**1.5), tail=False, num_samples=1000)
    methods = {"MGP": method, "bMGP": mgp.bag(method, 50, 20)}
    return mgp.coverage(rng_key, methods, simulate, num_replications).droplevel("parameter")


if __name__ == "__main__":
    cells = list(product(["normal", "gamma"], [100, 200, 500]))
    tables = {cell: study(jax.random.key(i), *cell) for i, cell in enumerate(cells)}
    print(pd.concat(tables, names=["law", "n"]).round(3).to_string())
