"""How often a 95% interval holds the true average effect, when the outcome model is wrong.

Usage: python tests/benchmarks/effect_coverage.py [replications] [design ...]
"""

import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import integrate, special, stats

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric
from numpyro_mgp.functionals import average_effect

N = 500
ARMS = {"arm": 1}, {"arm": 0}


def linear(x, arm):
    b = numpyro.sample("b", dist.Normal(0, 10).expand([3]))
    return b[0] + b[1] * x + b[2] * arm


def student(x, arm, y):
    scale = numpyro.sample("scale", dist.HalfNormal(10))
    numpyro.sample("y", dist.StudentT(4, linear(x, arm), scale), obs=y)


def poisson(x, arm, y):
    numpyro.sample("y", dist.Poisson(jax.numpy.exp(linear(x, arm))), obs=y)


def normal(x, arm, y):
    scale = numpyro.sample("scale", dist.HalfNormal(10))
    numpyro.sample("y", dist.Normal(linear(x, arm), scale), obs=y)


def rate(x, arm):
    return 10 * special.expit(x + 3 * arm * (x + 1) - 1)


def mean_of(fn):
    return integrate.quad(lambda x: fn(x) * stats.norm.pdf(x), -9, 9)[0]


def skewed(rng, x, arm):
    return 2 * x + rng.exponential(1 + arm)


def interaction(rng, x, arm):
    return 3 * x + arm * (x + 1) ** 2 / 2 + rng.normal(size=N)


def saturating(rng, x, arm):
    return rng.poisson(rate(x, arm))


# The model, the outcome, each row's chance of treatment, and the true effect.
DESIGNS = {
    "skewed": (student, skewed, lambda x: 0.5, 1),
    "interaction": (student, interaction, lambda x: 0.5, 1),
    "link": (poisson, saturating, lambda x: 0.5, mean_of(lambda x: rate(x, 1) - rate(x, 0))),
    "confounded": (normal, interaction, lambda x: special.expit(0.8 * x - 1), 1),
}


def replicate(design, index):
    """Each interval's ends, less the truth."""
    model, outcome, chance, truth = DESIGNS[design]
    rng = np.random.default_rng(index)
    p = chance(x := rng.normal(size=N))
    arm = (rng.random(N) < p).astype(int)
    y = outcome(rng, x, arm)
    known = {"propensity": p} if np.ndim(p) else {"randomised": True}
    wanted = [average_effect(*ARMS, name="model"), average_effect(*ARMS, name="corrected", **known)]
    method = mgp.MGP(Parametric(model), wanted, num_samples=1000, progress_bar=False)
    posterior = method.run(jax.random.key(index), x, arm, y).posterior
    ends = {k: np.quantile(posterior[k], [0.025, 0.975]) for k in ("model", "corrected")}
    ends["Welch"] = stats.ttest_ind(y[arm == 1], y[arm == 0], equal_var=False).confidence_interval()
    return [(design, name, low - truth, high - truth) for name, (low, high) in ends.items()]


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 250
    for design in sys.argv[2:] or DESIGNS:
        found = [row for index in range(count) for row in replicate(design, index)]
        table = pd.DataFrame(found, columns=["design", "interval", "low", "high"])
        table = table.eval(
            "coverage = low < 0 < high\nlength = high - low\nbias = (low + high) / 2"
        )
        means = table.groupby(["design", "interval"], sort=False).mean()
        print(means[["coverage", "length", "bias"]].round(3), flush=True)
