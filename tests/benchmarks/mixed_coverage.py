"""The coverage of MGP and bMGP for mixed models whose variance structure is wrong.

Usage: python tests/benchmarks/mixed_coverage.py normal|binary [replications=100]

The model has a random intercept, and the data have random slopes too. The target is the slope
that the model converges to: the mean slope for Normal outcomes, and for binary ones the maximum of
the expected marginal likelihood, which is computed here over all eight outcomes of a group.
"""

import sys
from functools import partial
from itertools import product

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import optimize, special

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric

GROUPS = {"normal": 100, "binary": 200}
TIMES = {"normal": np.linspace(-1, 1, 6), "binary": np.array([-1.0, 0, 1])}
MEANS, SDS = np.array([-0.5, 1.0]), np.array([2.0, 1.5])  # of the intercepts and the slopes


def model(family, y):
    intercept, slope = (numpyro.sample(k, dist.Normal(0, 10)) for k in ("intercept", "slope"))
    z = numpyro.sample("z", dist.Normal().expand([len(y), 1]))
    mean = intercept + numpyro.sample("tau", dist.HalfNormal(5)) * z + slope * TIMES[family]
    if family == "binary":
        numpyro.sample("y", dist.Bernoulli(logits=mean), obs=y)
    else:
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.HalfNormal(5))), obs=y)


def binary_target():
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    signs = np.array(list(product([-1, 1], repeat=3)))[:, None, None]

    def chances(means, sds):
        levels, slopes = means[:, None] + sds[:, None] * nodes
        logits = levels[:, None, None] + slopes[:, None] * TIMES["binary"]
        return special.expit(signs * logits).prod(-1) @ weights @ weights

    truth = chances(MEANS, SDS)
    return optimize.minimize(
        lambda x: -truth @ np.log(chances(x[:2], np.array([x[2], 0]))), [0, 1, 1]
    ).x[1]


def simulate(family, target, key):
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    level, slope = rng.normal(MEANS, SDS, (GROUPS[family], 2)).T[..., None]
    mean = level + slope * TIMES[family]
    y = 1 * (rng.logistic(mean) > 0) if family == "binary" else rng.normal(mean, 0.5)
    return (family, y), {}, {"slope": target}


def main(family, count=100):
    engine = Parametric(model)
    methods = {"MGP": mgp.MGP(engine, num_samples=400), "bMGP": mgp.bag(engine, 100)}
    target = binary_target() if family == "binary" else MEANS[1]
    table = mgp.coverage(jax.random.key(0), methods, partial(simulate, family, target), int(count))
    print(f"The target is {target:.3f}\n{table.round(3).to_string()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
