"""Coverage and size of 90% conformal sets, over data sets: under label shift, and without.

Usage: python tests/benchmarks/conformal_coverage.py [replications=60]
"""

import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric

BETA = 0.6
WEIGHT = mgp.ExponentialTilt(BETA)
# Columns, training rows, prior variance and the tilt of the training rows.
DESIGNS = [(5, 200, 1, 0), (5, 200, 1, BETA), (100, 50, 0.1, 0), (100, 50, 0.01, 0)]


def linear(variance):
    def model(X, y=None):
        prior = dist.Normal(0, variance**0.5).expand([X.shape[1]]).to_event(1)
        numpyro.sample("y", dist.Normal(X @ numpyro.sample("theta", prior), 1), obs=y)

    return model


def draw(rng, n, size, tilt=0):
    theta = np.full(size, size**-0.5)
    X = rng.normal(tilt * theta, size=(n, size))
    return X, X @ theta + tilt + rng.normal(size=n)


def score(method, calibration, X, y):
    sets = method.calibrate(*calibration).predict(X)
    return sets.contains(y).mean(), sets.size.mean()


def shifted(seed, size, n, variance, tilt):
    rng, model = np.random.default_rng([seed, size]), linear(variance)
    training, calibration, test = (
        draw(rng, n, size, tilt),
        draw(rng, 300, size),
        draw(rng, 200, size, BETA),
    )
    # With no steps, this engine draws from the conjugate posterior.
    fit, fit_b = (
        mgp.MGP(Parametric(m), horizon=0, num_samples=500).run(jax.random.key(seed), *training)
        for m in (model, mgp.tilt(model, WEIGHT))
    )
    methods = {
        "unweighted": mgp.SplitConformal(model, fit),
        "exact": mgp.SplitConformal(model, fit, 0.9, WEIGHT),
        "plug-in": mgp.SplitConformal(model, fit, 0.9, WEIGHT, plug_in=True),
        "A": mgp.SplitConformal(model, fit, 0.9, WEIGHT, plug_in=True, tilt_predictive=True),
        "B": mgp.SplitConformal(mgp.tilt(model, WEIGHT), fit_b, 0.9, WEIGHT, plug_in=True),
    }
    if (size, tilt) == (5, 0):
        weight = (
            mgp.LabelShift(model, fit)
            .calibrate(*draw(rng, 300, size))
            .estimate(draw(rng, 300, size, BETA)[0])
        )
        methods["estimated"] = mgp.SplitConformal(model, fit, 0.9, weight, plug_in=True)
    return {name: score(method, calibration, *test) for name, method in methods.items()}


def unshifted(seed, is_wrong):
    rng, model = np.random.default_rng(seed), linear(1)
    training, calibration, (X, y) = (
        (X, y + is_wrong * X[:, 0] * rng.standard_t(3, len(y)))
        for X, y in (draw(rng, n, 5) for n in (99, 199, 200))
    )
    fit = mgp.Bayes(model).run(jax.random.key(seed), *training)
    drawn = mgp.predict(jax.random.key(seed), model, fit, X)["predictions"]["y"].values
    low, high = np.quantile(drawn, [0.05, 0.95], (0, 1))
    return {
        "Bayes": (np.mean((low < y) & (y < high)), np.mean(high - low)),
        "split": score(mgp.SplitConformal(model, fit), calibration, X, y),
        "full": score(mgp.FullConformal(model, fit), training, X, y),
    }


def main(count=60):
    for study, design in [(unshifted, (0,)), (unshifted, (1,)), *((shifted, x) for x in DESIGNS)]:
        tables = [
            pd.DataFrame(study(seed, *design), ["coverage", "size"]).T for seed in range(count)
        ]
        table = pd.concat(tables).groupby(level=0, sort=False).agg(["mean", "sem"])
        print(study.__name__, design, "\n", table.round(3), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
