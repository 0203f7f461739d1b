"""Measure `tighten` against the wider of the classical and the sandwich interval.

Usage: python tests/benchmarks/tighten.py [rows=200] [replications=200]

Both references come from each data set's maximum likelihood fit. Lengths are compared along
the eigenvectors of one covariance against the other, and coverage is that of both coefficients.
"""

import runpy
import sys
from itertools import product
from pathlib import Path

import jax
import numpy as np
from scipy import linalg, special

import numpyro_mgp as mgp

STUDY = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "which_method.py"))


def references(X, y, family, size):
    beta = STUDY["BETA"].copy()
    for _ in range(20):
        eta = X @ beta
        mean, slope = {
            "logistic": (5 * special.expit(eta), 5 * special.expit(eta) * special.expit(-eta)),
            "poisson": (np.exp(eta), np.exp(eta)),
        }.get(family, (eta, np.ones(len(y))))
        bread = np.linalg.inv(X.T * slope @ X)
        beta += bread @ X.T @ (y - mean)
    scores = (X * (y - mean)[:, None]).reshape(-1, size, 2).sum(1) @ bread
    return bread * (np.var(y - mean) if family in ("linear", "clustered") else 1), scores.T @ scores


def replicate(seed, family, n, wrong):
    X, y = STUDY["draw"](np.random.default_rng([seed, n, wrong]), family, n, wrong)
    size = STUDY["GROUP_SIZE"] if family == "clustered" else 1
    method = STUDY["methods"](np.arange(n) // size)["bMGP"]
    fit = mgp.tighten(method.run(jax.random.key(seed), X, y, family))
    draws = fit.posterior["beta"].values.reshape(-1, 2)
    low, high = np.quantile(draws, [0.025, 0.975], 0)
    ratios, directions = linalg.eigh(*references(X, y, family, size)[::-1])
    lengths = np.diff(np.quantile(draws @ directions, [0.025, 0.975], 0), axis=0)[0]
    covered = (low < STUDY["BETA"]) & (STUDY["BETA"] < high)
    return *covered, *lengths / (2 * 1.96 * np.sqrt(np.maximum(ratios, 1)))


def main(n=200, count=200):
    print("family     model  coverage (± SE)               length ratios")
    for family, wrong in product(["linear", "logistic", "poisson", "clustered"], [0, 1]):
        rows = np.array([replicate(seed, family, n, wrong) for seed in range(count)])
        mean, error = rows.mean(0), rows.std(0, ddof=1) / count**0.5
        shares = "  ".join(f"{m:.3f} ± {e:.3f}" for m, e in zip(mean[:2], error, strict=False))
        print(f"{family:11}{['right', 'wrong'][wrong]:7}{shares}  {mean[2:].round(3)}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
