"""Tables 2–3 of Wang, Fong and Frazier (2026): 250 rows and nearly as many coefficients.

Usage: python examples/paper/sparse_regression.py [columns=200] [replications=80]
"""

import sys
from itertools import product

import jax
import numpy as np
import pandas as pd

import numpyro_mgp as mgp
from numpyro_mgp.engines import Ridge, SparseRegression, SpikeSlab

N = 250
NUM_ACTIVE = {"linear": 50, "t": 5}


def simulator(errors, m, p):
    """The noise variance is 1 + m where one covariate is large. Active columns come first."""

    def simulate(key):
        rng, k = np.random.default_rng(jax.random.key_data(key).tolist()), NUM_ACTIVE[errors]
        X, beta = rng.normal(size=(N, p)), np.zeros(p)
        if errors == "linear":
            X += rng.choice([-1, 1], (N, 1))
            beta[:k], noise, driver = rng.normal(0, 3, k), rng.normal(size=N), rng.integers(p)
        else:
            beta[:k], noise, driver = rng.choice([-2, 2], k), rng.standard_t(4, N), 0
        X = (X - X.mean(0)) / X.std(0, ddof=1)
        y = X @ beta + noise * np.sqrt(1 + m * (np.abs(X[:, driver]) > 1))
        return (X, y), {}, {"beta": beta}

    return simulate


def methods(errors, prior, p):
    if errors == "linear":
        slab, options, horizon = SpikeSlab(9, 0.0005, 0.25), {"future_scale": 1}, 5000
    else:
        slab, options, horizon = SpikeSlab(1, 0.0005, 0.1), {"df": 4, "future_scale": 10}, p + 100
    engine = SparseRegression(Ridge(1) if prior == "ridge" else slab, **options)
    method = mgp.MGP(engine, horizon=horizon, tail=False, num_samples=1000)
    found = {
        "MGP": method,
        "bMGP": mgp.bag(method, 50, 20, weights="multinomial"),
        "bMGP, Dirichlet": mgp.bag(method, 50, 20, weights="dirichlet"),
    }
    if (errors, prior) == ("linear", "ridge"):
        # In the limit this engine draws from the conjugate posterior, exactly.
        found["Bayes"] = mgp.MGP(engine, num_samples=1000)
        found["BayesBag"] = mgp.bag(found["Bayes"], 50, 20, weights="multinomial")
    return found


def study(rng_key, errors, prior, m, p=200, num_replications=80):
    """Average over the active and the inactive coefficients, then over replications."""
    chosen, simulate = methods(errors, prior, p), simulator(errors, m, p)
    scores = mgp.coverage(rng_key, chosen, simulate, num_replications, by_replication=True)
    active = scores.index.isin([f"beta[{j}]" for j in range(NUM_ACTIVE[errors])], "parameter")
    scores["set"] = np.where(active, "active", "inactive")
    means = scores.groupby(["method", "set", "replication"], sort=False).mean()
    groups = means[["coverage", "length"]].groupby(["method", "set"], sort=False)
    return groups.mean().join(groups.sem(), rsuffix="_se").unstack("set", sort=False)


if __name__ == "__main__":
    cells = product(["linear", "t"], ["ridge", "spike"], [0, 4])
    tables = {cell: study(jax.random.key(0), *cell, *map(int, sys.argv[1:])) for cell in cells}
    print(pd.concat(tables, names=["errors", "prior", "m"]).round(3).to_string())
