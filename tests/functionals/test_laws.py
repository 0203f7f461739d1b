"""Survival, restricted means and class probabilities, against SciPy and lifelines."""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, draws
from lifelines import KaplanMeierFitter
from scipy import integrate, special, stats

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric
from numpyro_mgp.functionals import average_effect, mean, probabilities, restricted_mean, survival
from numpyro_mgp.functionals.laws import _cdf, _limited_mean

ARMS = {"arm": 1}, {"arm": 0}
TIMES = [0.0, 0.4, 1.0, 1.5]


def weights(population):
    return {"w": population.row_weights}


@pytest.mark.parametrize(
    ("law", "exact"),
    [
        (lambda: dist.Exponential(1e-4), stats.expon(0, 1e4)),
        (lambda: dist.Weibull(2.0, 0.4), stats.weibull_min(0.4, 0, 2)),
        (lambda: dist.Weibull(0.1, 9.0), stats.weibull_min(9, 0, 0.1)),
        (lambda: dist.Weibull(900.0, 9.0), stats.weibull_min(9, 0, 900)),
        (lambda: dist.LogNormal(1.0, 3.0), stats.lognorm(3, 0, np.e)),
    ],
)
def test_closed_forms(law, exact):
    for time in -1.0, 0.0, 0.09, 3.0:
        assert _cdf(law(), jnp.array(time)) == pytest.approx(exact.cdf(time), abs=1e-6)
    area = integrate.quad(exact.sf, 0, 3, points=[0.1])[0]
    assert _limited_mean(law(), jnp.array(3.0)) == pytest.approx(area, 2e-5)


def exponential(arm, time, censored):
    b = numpyro.sample("b", dist.Normal(0, 5).expand([2]))
    law = dist.Exponential(jnp.exp(b[0] + b[1] * arm))
    numpyro.sample("y", dist.RightCensoredDistribution(law, censored), obs=time)


def trial():
    """Hazards that are neither constant nor proportional, with tied times."""
    rng, arm = np.random.default_rng(0), np.arange(300) % 2
    event, end = rng.weibull(0.7 + 2 * arm), rng.uniform(0.3, 2.5, 300)
    return arm, np.ceil(20 * np.minimum(event, end)) / 20, event > end


def test_a_censored_outcome_is_read_before_censoring_and_corrected_to_kaplan_meier():
    arm, time, censored = trial()
    wanted = [weights, mean(), survival(TIMES), restricted_mean(1.5)]
    for name, of in ("curve", survival(TIMES)), ("area", restricted_mean(1.5)):
        wanted.append(average_effect(*ARMS, of=of, randomised=True, name=name))
    fit = mgp.Bayes(exponential, functional=wanted, num_samples=12).run(KEY, arm, time, censored)
    assert list(fit.posterior["curve_time"].values) == TIMES
    grid = np.arange(31) / 20
    for i, (b, w) in enumerate(zip(draws(fit, "b"), draws(fit, "w"), strict=True)):
        rate = np.exp(b[0] + b[1] * arm)
        with warnings.catch_warnings(action="ignore"):  # of weights that are not whole
            first, second = (
                KaplanMeierFitter().fit(time[rows], ~censored[rows], weights=w[rows])
                for rows in (arm == 1, arm == 0)
            )
        exact = {
            "mean": w @ (1 / rate),
            "survival": np.exp(-np.outer(TIMES, rate)) @ w,
            "restricted_mean": w @ (-np.expm1(-1.5 * rate) / rate),
            "curve": first.predict(TIMES) - second.predict(TIMES),
            "area": np.sum((first.predict(grid) - second.predict(grid)).values[:-1]) / 20,
        }
        for name, value in exact.items():
            np.testing.assert_allclose(draws(fit, name)[i], value, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("of", "message"), [(None, "beyond the follow-up"), (survival([1, 9]), "followed only to")]
)
def test_no_correction_reaches_beyond_the_follow_up(of, message):
    effect = average_effect(*ARMS, of=of, randomised=True)
    with pytest.raises(ValueError, match=message):
        mgp.Bayes(exponential, functional=effect).run(KEY, *trial())


@pytest.mark.slow
def test_counts_have_a_survival_and_a_restricted_mean_but_no_classes(rng):
    def model(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.HalfNormal(10))), obs=y)

    y, wanted = rng.poisson(3, 100), [survival([2, 2.5]), restricted_mean(4)]
    fit = mgp.MGP(Parametric(model), wanted, num_samples=20).run(KEY, y)
    beyond = stats.poisson.sf(np.arange(4), draws(fit, "rate")[:, None])
    np.testing.assert_allclose(draws(fit, "survival"), beyond[:, [2, 2]], 1e-4)
    np.testing.assert_allclose(draws(fit, "restricted_mean"), beyond.sum(1), 1e-4)
    with pytest.raises(mgp.ModelError, match="no fixed classes"):
        mgp.Bayes(model, functional=probabilities()).run(KEY, y)


@pytest.mark.slow
def test_class_probabilities_under_an_intervention_have_the_classes_names(rng):
    def model(data):
        slopes = numpyro.sample("slopes", dist.Normal(0, 2).expand([2]))
        logits = jnp.outer(data["dose"].to_numpy(), jnp.append(0, slopes))
        numpyro.sample("y", dist.Categorical(logits=logits), obs=data["grade"].cat.codes.to_numpy())

    names = ["none", "mild", "severe"]
    grade = pd.Categorical(rng.choice(names, 200), names)
    data = pd.DataFrame({"dose": rng.normal(size=200), "grade": grade})
    method = mgp.MGP(Parametric(model), lambda x: probabilities()(x.under(dose=2)), num_samples=20)
    fit = method.run(KEY, data)
    exact = special.softmax(2 * np.insert(draws(fit, "slopes"), 0, 0, 1), 1)
    np.testing.assert_allclose(draws(fit, "probabilities"), exact, 1e-4)
    assert list(fit.posterior["probabilities_class"].values) == names
