"""ACTG175 as a paper would report it: corrected effects, hazard ratios and survival curves.

The endpoints are the CD4 count at 20 weeks, and the time to a halved count, AIDS or death
(Hammer et al. 1996). Each estimate is printed beside one from NumPy or lifelines.

Usage: python examples/actg175_effects.py [figure.png]
"""

import sys
from importlib.resources import files

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from actg175 import ARMS, linear_predictor, load, student_model
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.utils import restricted_mean_survival_time

import numpyro_mgp as mgp
from numpyro_mgp.functionals import average_effect, restricted_mean, survival

HORIZON = 1000  # days
DAYS = np.linspace(0, HORIZON, 41)
X, ARM, CD4, CELLS = load()
TRIAL = pd.read_csv(files("lifelines") / "datasets" / "ACTG175.csv")


def weibull_model(X, arm, censored, days=None):
    log_hazard = linear_predictor(X, arm)
    shape = numpyro.sample("shape", dist.LogNormal(0, 1))
    law = dist.Weibull(HORIZON * jnp.exp(-log_hazard / shape), shape)
    with numpyro.plate("patient", len(arm)):
        numpyro.sample("days", dist.RightCensoredDistribution(law, censored), obs=days)


def effects(**options):
    """Each regimen against zidovudine alone."""
    return [
        average_effect({"arm": k}, {"arm": 0}, name=x, **options) for k, x in enumerate(ARMS, 1)
    ]


def cd4_fits(rng_key):
    """The Student-t model's own effects, and the same corrected by each arm's residuals."""
    engine, fits = mgp.engines.Parametric(student_model), {}
    for name, randomised in ("Student-t model", False), ("Corrected", True):
        method = mgp.MGP(engine, effects(scale=CELLS, randomised=randomised))
        fits[name] = method.run(rng_key, X, ARM, y=CD4)
    return fits


def cd4_table(fits):
    found = mgp.summary(fits, ARMS)[["mean", "sd"]]
    table = pd.concat({name: found.loc[name] for name in fits}, axis=1)
    design = np.column_stack([np.ones(len(X)), X, np.eye(4)[ARM, 1:]])
    table["Least squares", "mean"] = CELLS * np.linalg.lstsq(design, CD4)[0][-3:]
    return table


def survival_fit(rng_key):
    def curve(arm, name):
        return lambda population: survival(DAYS, name=name)(population.under(arm=arm))

    gain = average_effect({"arm": 1}, {"arm": 0}, of=survival(DAYS), randomised=True, name="gain")
    wanted = [curve(0, "on ZDV"), curve(1, f"on {ARMS[0]}"), gain]
    wanted += effects(of=restricted_mean(HORIZON), randomised=True)
    method = mgp.Bayes(weibull_model, functional=wanted, coords={"arm": ARMS})
    fit = mgp.bag(method).run(rng_key, X, ARM, TRIAL["cens"] == 0, days=TRIAL["days"])
    fit.posterior["hazard_ratio"] = np.exp(fit.posterior["beta"])
    return fit


def kaplan_meier(arm):
    own = TRIAL[arm == ARM]
    return KaplanMeierFitter().fit(own["days"], own["cens"])


def survival_table(fit):
    """Hazard ratios beside Cox's, and days gained beside Kaplan-Meier's, which are unadjusted."""
    arms = pd.DataFrame(np.eye(4)[ARM, 1:], columns=ARMS)
    cox = CoxPHFitter().fit(pd.concat([X, arms, TRIAL[["days", "cens"]]], axis=1), "days", "cens")
    areas = [restricted_mean_survival_time(kaplan_meier(arm), HORIZON) for arm in range(4)]
    table = mgp.summary(fit, ["hazard_ratio", *ARMS]).droplevel("method")
    table["lifelines"] = [*cox.hazard_ratios_[ARMS], *np.subtract(areas[1:], areas[0])]
    table = table.rename({name: f"days_gained[{name}]" for name in ARMS})
    return table[["mean", "sd", "lower", "upper", "lifelines"]]


def figure(cd4, fit):
    fig, axes = plt.subplots(2, 2, figsize=(11, 7), layout="constrained", height_ratios=[2, 3])
    mgp.plot_forest(cd4, ARMS, ax=axes[0, 0]).set(xlabel="Gain in CD4 count (cells/mm³)")
    mgp.plot_forest(fit, "hazard_ratio", log=True, ax=axes[0, 1]).set(xlabel="Hazard ratio")
    mgp.plot_bands(mgp.bands(fit, ["on ZDV", f"on {ARMS[0]}"], prob=0.95), ax=axes[1, 0])
    mgp.plot_bands(mgp.bands(fit, "gain", prob=0.95), ax=axes[1, 1])
    control, treated = (kaplan_meier(arm).predict(DAYS) for arm in (0, 1))
    for ax, curves in zip(axes[1], ([control, treated], [treated - control]), strict=True):
        ax.plot(DAYS, np.transpose(curves), color="black", linewidth=0.7)
        ax.set_xlabel("Days (black: Kaplan-Meier)")
        ax.spines[["top", "right"]].set_visible(False)
    axes[1, 0].set_ylabel("Share free of events, Weibull model")
    axes[1, 1].set_ylabel(f"Corrected gain from {ARMS[0]}")
    return fig


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else "actg175_effects.png"
    cd4, fit = cd4_fits(jax.random.key(0)), survival_fit(jax.random.key(1))
    print("Gain in CD4 count over zidovudine alone", cd4_table(cd4).round(1), sep="\n")
    print(f"\nHazard ratios, and event-free days gained in {HORIZON}")
    print(survival_table(fit).round(2))
    figure(cd4, fit).savefig(path, dpi=100)
    print(f"Saved {path}")
