"""Time the library beside NumPyro and BlackJAX on ACTG175's Student-t model.

Usage: python tests/benchmarks/actg175.py
"""

import runpy
from pathlib import Path

import blackjax
import harness
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import potential_energy

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric, PosteriorPredictive

BAGS, DRAWS = 400, 5
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "actg175.py"))
covariates, arm, outcome, _ = EXAMPLE["load"]()
X = np.column_stack([np.ones(len(arm)), covariates, np.eye(4)[arm, 1:]])
Y = outcome.to_numpy()


def model(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([X.shape[1]]).to_event(1))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("patient", len(X)):
        numpyro.sample("y", dist.StudentT(5, X @ beta, tau), obs=y)


def resamples(seed, count):
    rng = np.random.default_rng(seed)
    return [(X[rows], Y[rows]) for rows in rng.integers(len(Y), size=(count, len(Y)))]


def nuts():
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=False)

    def call(seed):
        mcmc.run(jax.random.key(seed), X, y=Y)
        return mcmc.get_samples()["beta"][:, -2]

    return call


def mcmc_loop():
    """One bag a call. The report scales the repeat calls up to all the bags."""
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=DRAWS, progress_bar=False)

    def call(seed):
        mcmc.run(jax.random.key(seed), *resamples(seed, 1)[0])
        return mcmc.get_samples()["beta"][:, -2]

    return call


def blackjax_bags():
    @jax.jit
    def one_bag(rng_key, start, X, y):
        def log_density(position):
            return -potential_energy(model, (X, y), {}, position)

        warmup_key, sample_key = jax.random.split(rng_key)
        warmup = blackjax.window_adaptation(blackjax.nuts, log_density)
        (state, parameters), _ = warmup.run(warmup_key, start, num_steps=500)
        step = blackjax.nuts(log_density, **parameters).step

        def draw(state, key):
            state, _ = step(key, state)
            return state, state.position["beta"][-2]

        return jax.lax.scan(draw, state, jax.random.split(sample_key, DRAWS))[1]

    def call(seed):
        keys = jax.random.split(jax.random.key(seed), BAGS)
        start = {"beta": jnp.zeros(X.shape[1]), "tau": jnp.zeros(())}
        bags = zip(keys, resamples(seed, BAGS), strict=True)
        return np.concatenate([one_bag(key, start, *data) for key, data in bags])

    return call


def ours(method):
    def call(seed):
        fit = method.run(jax.random.key(seed), X, y=Y)
        fit = fit["bMGP"] if isinstance(fit, dict) else fit
        return fit.posterior["beta"][..., -2]

    return lambda: call


def in_arm(k):
    return {"X": np.column_stack([X[:, :-3], np.tile(np.eye(4)[k, 1:], (len(X), 1))])}


EFFECT = mgp.functionals.average_effect(in_arm(2), in_arm(0))
QUIET = {"progress_bar": False}
JOBS = {
    "NUTS": (nuts, 3),
    "MCMC.run, one bag": (mcmc_loop, 5),
    "BlackJAX BayesBag": (blackjax_bags, 1),
    "Bayes": (ours(mgp.Bayes(model, **QUIET)), 3),
    "BayesBag": (ours(mgp.bag(NUTS(model), **QUIET)), 3),
    "MGP": (ours(mgp.MGP(Parametric(model), **QUIET)), 3),
    "bMGP": (ours(mgp.bag(mgp.MGP(Parametric(model)), **QUIET)), 3),
    "BTPE effect": (ours(mgp.MGP(PosteriorPredictive(model), EFFECT, **QUIET)), 3),
    "compare": (ours(mgp.compare(model, **QUIET)), 3),
}

if __name__ == "__main__":
    first, repeat = harness.run(JOBS)
    loop = first["MCMC.run, one bag"] + (BAGS - 1) * repeat["MCMC.run, one bag"]
    for label, baseline, time_taken in [
        ("BayesBag, first, against the MCMC.run loop", loop, first["BayesBag"]),
        ("BayesBag, first, against BlackJAX", first["BlackJAX BayesBag"], first["BayesBag"]),
        ("BayesBag, repeat, against BlackJAX", repeat["BlackJAX BayesBag"], repeat["BayesBag"]),
        ("bMGP, repeat, against NUTS", repeat["NUTS"], repeat["bMGP"]),
        ("BTPE effect, first, against NUTS", first["NUTS"], first["BTPE effect"]),
        ("BTPE effect, repeat, against NUTS", repeat["NUTS"], repeat["BTPE effect"]),
        ("compare, first, against NUTS", first["NUTS"], first["compare"]),
    ]:
        harness.ratio(label, baseline, time_taken)
