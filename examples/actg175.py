"""ACTG175: how much do three HIV regimens raise the CD4 count over zidovudine alone?

The trial (Hammer et al. 1996, New England Journal of Medicine 335) randomised 2139
patients to four arms. The outcome is skewed and its spread varies between patients,
so neither regression below is right, and bagging says what that costs.

Usage: python examples/actg175.py [figure.png]
"""

import sys
from importlib.resources import files

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpyro
import numpyro.distributions as dist
import pandas as pd

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric, PosteriorPredictive

MEASURED = ["age", "wtkg", "karnof", "cd40", "cd80"]
BINARY = ["gender", "race", "homo", "symptom", "hemo", "drugs", "str2"]
# Arm 0, the control, is zidovudine (ZDV) alone.
ARMS = ["ZDV + ddI", "ZDV + ddC", "ddI"]


def load():
    """The covariates, the arms, the standardised outcome and its SD in cells/mm³."""
    trial = pd.read_csv(files("lifelines") / "datasets" / "ACTG175.csv")
    covariates = trial[MEASURED + BINARY].astype(float)
    covariates[MEASURED] = (trial[MEASURED] - trial[MEASURED].mean()) / trial[MEASURED].std()
    cd4 = trial["cd420"]
    return (covariates, trial["arms"], (cd4 - cd4.mean()) / cd4.std(ddof=0), cd4.std(ddof=0))


def linear_predictor(X, arm):
    intercept = numpyro.sample("intercept", dist.Normal(0, 10))
    with numpyro.plate("covariate", X.shape[1]):
        slope = numpyro.sample("slope", dist.Normal(0, 10))
    with numpyro.plate("arm", len(ARMS)):
        beta = numpyro.sample("beta", dist.Normal(0, 10))
    return intercept + X @ slope + jnp.append(0, beta)[arm]


def normal_model(X, arm, y=None):
    mean = linear_predictor(X, arm)
    sigma = numpyro.sample("sigma", dist.HalfCauchy(5))
    with numpyro.plate("patient", len(arm)):
        numpyro.sample("y", dist.Normal(mean, sigma), obs=y)


def student_model(X, arm, y=None):
    mean = linear_predictor(X, arm)
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("patient", len(arm)):
        numpyro.sample("y", dist.StudentT(5, mean, tau), obs=y)


ENGINES = {
    "GPE": Parametric(normal_model),
    "TPE": Parametric(student_model),
    "BTPE": PosteriorPredictive(student_model),
}


def analyse(rng_key):
    """Each engine's martingale posterior, with and without bagging."""
    X, arm, y, cells = load()

    def effect_in_cells(population):
        """The change in the mean CD4 count if everyone moved from the control arm."""
        control = population.expected(arm=0)["y"]
        gains = jnp.stack([population.expected(arm=k)["y"] - control for k in (1, 2, 3)])
        return {"effect": cells * gains @ population.row_weights}

    labels = {"coords": {"arm": ARMS, "covariate": X.columns}, "dims": {"effect": ["arm"]}}
    fits = {}
    for name, engine in ENGINES.items():
        method = mgp.MGP(engine, functional=effect_in_cells, **labels)
        fits[name] = method.run(rng_key, X, arm, y=y)
        fits[f"bagged {name}"] = mgp.bag(method).run(rng_key, X, arm, y=y)
    return fits


def table(fits):
    """Coefficients and effects, with each bagged width beside its engine's own."""
    pairs = [{key: fits[key] for key in (name, f"bagged {name}")} for name in ENGINES]
    tables = [
        mgp.summary(pair, ["beta", "effect"], reference=name)
        for name, pair in zip(ENGINES, pairs, strict=True)
    ]
    return pd.concat(tables)[["mean", "sd", "lower", "upper", "width_ratio", "mcse_mean"]]


def calibration(rng_key):
    """Was bagging needed for the Normal model?"""
    X, arm, y, _ = load()
    method = mgp.bag(mgp.MGP(ENGINES["GPE"]), coords={"arm": ARMS})
    return mgp.calibration(method.run(rng_key, X, arm, y=y), ["beta", "sigma"])


def figure(fits):
    """Joint regions for the coefficients of arms 2 and 3, a panel for each engine."""
    fig, axes = plt.subplots(1, 3, figsize=(13, 4.8), layout="constrained")
    for ax, name in zip(axes, ENGINES, strict=True):
        pair = {key: fits[key] for key in (name, f"bagged {name}")}
        mgp.plot_regions(pair, "beta", coords={"arm": ARMS[1:]}, ax=ax)
        ax.set(xlim=(0.03, 0.47), ylim=(0.06, 0.54))
    fig.suptitle("ACTG175: effects on the CD4 count at 20 weeks, in standard deviations")
    return fig


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else "actg175.png"
    fits = analyse(jax.random.key(0))
    print(table(fits).round(3).to_string())
    print("\nThe Normal model's unbagged 95% intervals")
    print(calibration(jax.random.key(1)).round(3).to_string())
    figure(fits).savefig(path, dpi=110)
    print(f"Saved {path}")
