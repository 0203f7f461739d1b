"""Pupils in schools: what does tutoring add, when its effect differs between schools?

The data are simulated. The model gives each school its own level but one common
effect of tutoring, so it takes 600 pupils for 600 pieces of evidence about that
effect when there are only 30. Bagging whole schools repairs the interval.

Usage: python examples/clustered.py [figure.png]
"""

import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS

import numpyro_mgp as mgp

NUM_SCHOOLS, NUM_PUPILS, MEAN_EFFECT = 30, 600, 3.0


def simulate(rng):
    school = rng.integers(NUM_SCHOOLS, size=NUM_PUPILS)
    tutored = rng.integers(2, size=NUM_PUPILS)
    level, effect = rng.normal([[50], [MEAN_EFFECT]], [[4], [6]], (2, NUM_SCHOOLS))
    return school, tutored, rng.normal(level[school] + effect[school] * tutored, 5)


def model(school, tutored, score=None):
    mean = numpyro.sample("mean", dist.Normal(50, 20))
    spread = numpyro.sample("spread", dist.HalfNormal(10))
    with numpyro.plate("schools", NUM_SCHOOLS):
        level = numpyro.sample("level", dist.Normal(mean, spread))
    effect = numpyro.sample("effect", dist.Normal(0, 10))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    with numpyro.plate("pupils", len(school)):
        numpyro.sample("score", dist.Normal(level[school] + effect * tutored, sigma), obs=score)


def analyse(rng_key, school, tutored, score):
    bagged = mgp.bag(NUTS(model), groups="school")
    print(mgp.describe(bagged, school, tutored, score=score), end="\n\n")
    methods = {"Bayes": mgp.Bayes(model), "BayesBag": bagged}
    return {name: m.run(rng_key, school, tutored, score=score) for name, m in methods.items()}


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else "clustered.png"
    fits = analyse(jax.random.key(0), *simulate(np.random.default_rng(0)))
    names = ["effect", "mean", "spread", "sigma"]
    print(mgp.summary(fits, names).iloc[:, :7].round(2).to_string())
    mgp.plot_intervals(fits, names).savefig(path, dpi=110)
    print(f"Saved {path}")
