"""Coverage, length and time of every method, on regressions that are right and wrong.

Usage: python examples/which_method.py FAMILY [rows=200] [replications=200] [METHOD ...]

FAMILY is linear, logistic, poisson or clustered.
"""

import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy.special import expit

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric

BETA = np.array([0.5, 0.5])
GROUP_SIZE = 4


def model(X, y, family):
    eta = X @ numpyro.sample("beta", dist.Normal(0, 10).expand([2]).to_event(1))
    if family == "logistic":
        outcome = dist.Binomial(5, logits=eta)
    elif family == "poisson":
        outcome = dist.Poisson(jax.numpy.exp(eta))
    else:
        outcome = dist.Normal(eta, numpyro.sample("sigma", dist.HalfNormal(10)))
    numpyro.sample("y", outcome, obs=y)


def draw(rng, family, n, wrong):
    """Each wrong design has the model's mean, so the target is `BETA`, but another variance."""
    size = GROUP_SIZE if family == "clustered" else 1
    x = np.repeat(rng.normal(size=n // size), size)
    eta = BETA[0] + BETA[1] * x
    if family == "logistic":  # beta-binomial
        y = rng.binomial(5, rng.beta(2 * expit(eta), 2 * expit(-eta)) if wrong else expit(eta))
    elif family == "poisson":  # negative binomial
        y = rng.poisson(np.exp(eta) * (rng.gamma(2, 0.5, n) if wrong else 1))
    elif family == "linear":
        y = eta + rng.normal(size=n) * (0.5 + np.abs(x) if wrong else 1)
    else:
        y = eta + rng.normal(size=n) + wrong * np.repeat(rng.normal(size=n // size), size)
    return np.column_stack([np.ones(n), x]), y


def methods(groups):
    plain = {"Bayes": mgp.Bayes(model), "MGP": mgp.MGP(Parametric(model))}
    bagged = {"BayesBag": mgp.bag(plain["Bayes"], groups=groups)}
    bagged["bMGP"] = mgp.bag(plain["MGP"], groups=groups)
    return {
        **plain,
        **bagged,
        **{f"tightened {name}": mgp.tighten(method) for name, method in bagged.items()},
        "Sandwich": mgp.Sandwich(model, groups=groups),
        "GPC": mgp.GPC(model, var_names="beta[1]", groups=groups),
    }


def study(rng_key, family, wrong, n=200, num_replications=200, names=()):
    """Scores for the slope."""

    def simulate(key):
        rng = np.random.default_rng(jax.random.key_data(key).tolist())
        return (*draw(rng, family, n, wrong), family), {}, {"beta": BETA}

    every = methods(np.arange(n) // GROUP_SIZE if family == "clustered" else None)
    chosen = {name: every[name] for name in names or every}
    return mgp.coverage(rng_key, chosen, simulate, num_replications).xs("beta[1]", level=1)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sizes, names = [*map(int, sys.argv[2:4])], sys.argv[4:]
    tables = {
        label: study(jax.random.key(0), sys.argv[1], wrong, *sizes, names=names)
        for wrong, label in enumerate(["right", "wrong"])
    }
    print(pd.concat(tables, names=["model"]).round(3).to_string())
