"""Tables 4–5 of Wang, Fong and Frazier (2026), beside the library's default quantile engine.

Usage: python examples/paper/quantiles.py [replications=200] [sample sizes=100 200 500]
"""

import sys
from itertools import product
from math import ceil

import jax
import numpy as np
import pandas as pd
from scipy import stats

import numpyro_mgp as mgp
from numpyro_mgp.engines import Quantile

LEVELS = [0.5, 0.75]
LAWS = {"normal": stats.norm(), "gamma": stats.gamma(2, scale=1 / 2)}
PUBLISHED = {"start": "range", "num_permutations": 10}
# The paper's target is its own estimate from 20,000 rows. It is known to us only for the
# Gamma law's upper quartile, whose true value is 1.346.
PAPER_TARGETS = {"normal": LAWS["normal"].ppf(LEVELS), "gamma": [LAWS["gamma"].median(), 1.40]}


def methods(n):
    exact = Quantile(LEVELS, **PUBLISHED)
    shortcut = Quantile(LEVELS, **PUBLISHED, exact_steps=0, frozen_tail=True)
    plain = {
        "QMP": mgp.MGP(exact, horizon=ceil(n**1.5), tail=False, num_samples=1000),
        "QMP-GP": mgp.MGP(shortcut, horizon=0, num_samples=1000),
        "default": mgp.MGP(Quantile(LEVELS), num_samples=1000),
    }
    return plain | {f"bagged {name}": mgp.bag(method, 50, 20) for name, method in plain.items()}


def study(rng_key, law, n, num_replications=200, names=None):
    """Coverage of the population's quantiles, and of the paper's targets."""

    def simulate(key):
        rng = np.random.default_rng(jax.random.key_data(key).tolist())
        return (LAWS[law].rvs(n, random_state=rng),), {}, {"Q": LAWS[law].ppf(LEVELS)}

    chosen = {name: x for name, x in methods(n).items() if names is None or name in names}
    scores = mgp.coverage(rng_key, chosen, simulate, num_replications, by_replication=True)
    target = np.resize(PAPER_TARGETS[law], len(scores))
    scores["paper_target"] = (scores["lower"] <= target) & (target <= scores["upper"])
    groups = scores.groupby(["parameter", "method"])[["coverage", "paper_target", "length", "bias"]]
    return groups.mean().join(groups.sem(), rsuffix="_se")


if __name__ == "__main__":
    replications, *sizes = map(int, sys.argv[1:] or [200])
    cells = product(LAWS, sizes or [100, 200, 500])
    tables = {cell: study(jax.random.key(cell[1]), *cell, replications) for cell in cells}
    print(pd.concat(tables, names=["law", "n"]).round(3).to_string())
