"""Prediction sets for a model that is wrong, before and after the outcomes shift.

Usage: python examples/conformal.py
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_mgp as mgp


def model(X, y=None):
    """It claims noise of SD 0.6, and the truth is 1."""
    beta = numpyro.sample("beta", dist.Normal(0, 1).expand([X.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(X @ beta, 0.6), obs=y)


def draw(rng, n, shift=0.0):
    """Rows whose outcome has its density multiplied by exp(shift × y)."""
    theta = np.full(4, 0.5)
    X = rng.normal(shift * theta, size=(n, 4))
    return X, X @ theta + shift + rng.normal(size=n)


def analyse(rng_key, rng):
    training, held_out, spare = draw(rng, 300), draw(rng, 1000), draw(rng, 1000)
    source, target = draw(rng, 2000), draw(rng, 2000, shift=0.6)
    fit = mgp.Bayes(model).run(rng_key, *training)
    weight = mgp.LabelShift(model, fit).calibrate(*spare).estimate(target[0])
    shifted = mgp.SplitConformal(model, fit, 0.9, weight, plug_in=True, tilt_predictive=True)
    methods = {
        "split": mgp.SplitConformal(model, fit).calibrate(*held_out),
        "full": mgp.FullConformal(model, fit).calibrate(*training),
        "split, for the target": shifted.calibrate(*held_out),
    }
    scores = {}
    for population, (X, y) in {"source": source, "target": target}.items():
        drawn = mgp.predict(rng_key, model, fit, X)["predictions"]["y"]
        low, high = drawn.quantile([0.05, 0.95], ["chain", "draw"]).values
        scores[population, "Bayes"] = np.mean((low < y) & (y < high)), np.mean(high - low)
        for name, method in methods.items():
            sets = method.predict(X)
            scores[population, name] = sets.contains(y).mean(), sets.size.mean()
    return weight, pd.DataFrame(scores, ["coverage of 90% sets", "size"]).T


if __name__ == "__main__":
    weight, table = analyse(jax.random.key(0), np.random.default_rng(0))
    print(f"Estimated tilt: {weight.beta:.2f}", table.round(3), sep="\n")
