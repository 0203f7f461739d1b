"""A longitudinal trial with dropout: does the drug slow the decline of a score?

The data are simulated. The model gives each patient a level of their own, but one rate of decline
for each arm. Patients differ in that rate too, so the posterior is too sure of the drug's effect.
All four posteriors come from the one model, and the bagged ones resample whole patients.

Usage: python examples/longitudinal.py [figure.png]
"""

import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_mgp as mgp

NUM_PATIENTS, MONTHS, EFFECT = 200, np.arange(0.0, 13, 2), 0.4


def simulate(rng):
    patient, visit = np.divmod(np.arange(NUM_PATIENTS * len(MONTHS)), len(MONTHS))
    stayed = visit < rng.geometric(0.07, NUM_PATIENTS)[patient]
    patient, month = patient[stayed], MONTHS[visit[stayed]]
    level, rate = rng.normal([[70], [-1]], [[8], [0.9]], (2, NUM_PATIENTS))
    drug = patient % 2
    score = rng.normal(level[patient] + (rate[patient] + EFFECT * drug) * month, 2)
    return patient, drug, month, score


def model(patient, drug, month, score=None):
    baseline = numpyro.sample("baseline", dist.Normal(70, 30))
    spread = numpyro.sample("spread", dist.HalfNormal(20))
    with numpyro.plate("patients", NUM_PATIENTS):
        level = numpyro.sample("level", dist.Normal(baseline, spread))
    rate = numpyro.sample("rate", dist.Normal(0, 5))
    effect = numpyro.sample("effect", dist.Normal(0, 5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    with numpyro.plate("visits", len(patient)):
        mean = level[patient] + (rate + effect * drug) * month
        numpyro.sample("score", dist.Normal(mean, sigma), obs=score)


def analyse(rng_key, patient, drug, month, score):
    method = mgp.compare(model, strata="drug", log_likelihood=True)
    return method.run(rng_key, patient, drug, month, score=score)


if __name__ == "__main__":
    import arviz as az

    path = sys.argv[1] if len(sys.argv) > 1 else "longitudinal.png"
    fits = analyse(jax.random.key(0), *simulate(np.random.default_rng(0)))
    names = ["effect", "rate", "spread", "sigma"]
    print(mgp.summary(fits, names).iloc[:, :7].round(3).to_string())
    print(az.loo(fits["Bayes"]))  # leaves out one patient at a time
    mgp.plot_intervals(fits, names).savefig(path, dpi=110)
    print(f"Saved {path}")
