"""Changed arguments get the fitted preprocessing. Each effect is a known multiple of a slope."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, draws
from scipy import stats

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric
from numpyro_mgp.functionals import average_effect

slow = pytest.mark.slow


def trial(n=60):
    rng = np.random.default_rng(0)
    arm, age = rng.integers(2, size=n), rng.normal(50, 10, n)
    return arm, age, rng.normal(2 * arm + age - 50)


def outcome(first, second, y):
    b = numpyro.sample("b", dist.Normal(jnp.zeros(3), 30))
    numpyro.sample("y", dist.Normal(b[0] + b[1] * first + b[2] * second, 1), obs=y)


def fitted(model, functional, *args, **kwargs):
    return mgp.MGP(Parametric(model), functional, num_samples=20).run(KEY, *args, **kwargs)


def a_year_older(population):
    older = population.expected(age=population.args[1] + 1)["y"] - population.expected()["y"]
    return {"older": population.row_weights @ older}


@pytest.mark.parametrize(
    ("centre", "unit"),
    [
        (lambda x: x - x.mean(), lambda x: 1),
        pytest.param(lambda x: (x - jnp.mean(x)) / jnp.std(x), np.std, marks=slow),
        pytest.param(lambda x: (x - x.min()) / (x.max() - x.min()), np.ptp, marks=slow),
        pytest.param(lambda x: x - x[0], lambda x: 1, marks=slow),
    ],
)
def test_effects_of_an_arm_and_an_age_that_the_model_centres(centre, unit):
    def model(arm, age, y=None):
        outcome(centre(arm), centre(age), y)

    arm, age, y = trial()
    functionals = [
        average_effect({"arm": 1}, {"arm": 0}),
        average_effect({"age": age + 1}, {"age": age}, name="age"),
        a_year_older,
    ]
    fit = fitted(model, functionals, arm, age, y)
    b = draws(fit, "b")
    np.testing.assert_allclose(draws(fit, "average_effect"), b[:, 1] / unit(arm), 1e-4)
    np.testing.assert_allclose(draws(fit, "age"), b[:, 2] / unit(age), 1e-4)
    np.testing.assert_allclose(draws(fit, "older"), b[:, 2] / unit(age), 1e-4)
    assert draws(fit, "average_effect").mean() == pytest.approx(2, abs=1)


@pytest.mark.parametrize(
    "coding",
    [
        lambda arm: arm.astype("category").cat.codes.values,
        pytest.param(lambda arm: pd.get_dummies(arm, drop_first=True).values[:, 0], marks=slow),
    ],
)
def test_the_effect_of_a_label_in_a_data_frame(coding):
    def model(frame):
        outcome(coding(frame.arm), stats.zscore(frame.age.values), frame.y.values)

    arm, age, y = trial()
    frame = pd.DataFrame({"arm": np.array(["control", "drug"])[arm], "age": age, "y": y})
    effect = average_effect(*({"frame": frame.assign(arm=x)} for x in ("drug", "control")))
    fit = fitted(model, effect, frame)
    np.testing.assert_allclose(draws(fit, "average_effect"), draws(fit, "b")[:, 1], 1e-4)


def test_the_effect_of_a_number_that_is_added_before_centring():
    def model(arm, age, y, years=0.0):
        outcome(arm, age + years - np.mean(age + years), y)

    fit = fitted(model, average_effect({"years": 5.0}, {"years": 0.0}), *trial())
    np.testing.assert_allclose(draws(fit, "average_effect"), 5 * draws(fit, "b")[:, 2], 1e-4)


@pytest.mark.parametrize("is_random", [False, pytest.param(True, marks=slow)])
def test_the_effect_of_a_centred_covariate_of_the_clusters(is_random):
    def model(cluster, arm, y):
        tau = numpyro.sample("tau", dist.HalfNormal(1)) if is_random else 0.3
        with numpyro.plate("clusters", len(arm)):
            u = numpyro.sample("u", dist.Normal(0, tau))
        b = numpyro.sample("b", dist.Normal(0, 10))
        numpyro.sample("y", dist.Normal((u + b * (arm - arm.mean()))[cluster], 1), obs=y)

    cluster, arm = np.arange(60) % 10, np.arange(10) % 2
    y = np.random.default_rng(0).normal(2 * arm[cluster] - 1)
    effect = average_effect({"arm": 1}, {"arm": 0})
    options = {} if is_random else {"global_sites": ["u"]}
    fit = mgp.Bayes(model, functional=effect, **options).run(KEY, cluster, arm, y)
    np.testing.assert_allclose(draws(fit, "average_effect"), draws(fit, "b"), 1e-3)


@slow
def test_a_model_that_closes_over_its_other_rows():
    arm, age, y = trial()
    effect = average_effect({"arm": 1}, {"arm": 0})
    fit = fitted(lambda arm: outcome(arm, age - age.mean(), y), effect, arm)
    np.testing.assert_allclose(draws(fit, "average_effect"), draws(fit, "b")[:, 1], 1e-4)
    fit = fitted(
        lambda arm, age: outcome(arm - arm.mean(), age - np.mean(age), y),
        [effect, a_year_older],
        arm,
        age,
    )
    np.testing.assert_allclose(draws(fit, "average_effect"), draws(fit, "b")[:, 1], 1e-4)
    np.testing.assert_allclose(draws(fit, "older"), draws(fit, "b")[:, 2], 1e-4)
    fit = fitted(lambda arm: outcome((arm - arm.mean()) / arm.std(), age, y), effect, arm)
    np.testing.assert_allclose(
        draws(fit, "average_effect"), draws(fit, "b")[:, 1] / arm.std(), 1e-4
    )
    with pytest.raises(mgp.ModelError, match="pass it as an argument"):
        fitted(lambda arm: outcome(stats.rankdata(arm), age, y), effect, arm)


def test_a_level_that_the_model_lacks_is_refused():
    def model(arm, age, y):
        outcome(jnp.arange(2.0)[arm], age, y)

    with pytest.raises(mgp.DataError, match="length 2 with 2"):
        fitted(model, average_effect({"arm": 2}, {"arm": 0}), *trial())
