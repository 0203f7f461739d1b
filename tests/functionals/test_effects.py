"""Effects, corrected and not, against estimators that are written out here."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from helpers import KEY, assert_moments, batches, draws
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import numpyro_mgp as mgp
from numpyro_mgp.data.call import Call
from numpyro_mgp.engines import BayesianBootstrap, Parametric
from numpyro_mgp.functionals import average_effect, mean, probabilities, quantile, survival
from numpyro_mgp.functionals.interventions import intervene, unchanged_rows

ARMS = {"arm": 1}, {"arm": 0}
N = 600


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def weights(population):
    return {"w": population.row_weights}


def coefficients(count=3):
    return numpyro.sample("b", dist.Normal(0, 10).expand([count]))


def additive(x, arm, y, seen=True):
    b = coefficients()
    with numpyro.handlers.mask(mask=seen):
        numpyro.sample("y", dist.Normal(b[0] + b[1] * x + b[2] * arm, 2), obs=y)


def interacting(rng, chance=lambda x: 0.3):
    """`additive` misses the interaction."""
    x = rng.normal(size=N)
    arm = (rng.random(N) < chance(x)).astype(int)
    return x, arm, 2 * x + arm * (1 + 2 * x**2) + rng.normal(size=N)


def augmented(fit, x, arm, y, chance=0.5, seen=True):
    """The augmented inverse-probability estimate at the posterior mean, and its influence."""
    b, total = draws(fit, "b").mean(0), 0
    for sign, a, p in (1, 1, chance), (-1, 0, 1 - chance):
        expected, inverse = b[0] + b[1] * x + b[2] * a, ((arm == a) & seen) / p
        residual = np.nan_to_num(y - expected)
        shift = np.average(residual, weights=inverse)
        total += sign * (expected + shift + inverse / inverse.mean() * (residual - shift))
    return total.mean(), (total - total.mean()) / len(x)


@pytest.mark.parametrize("wrap", [slow(lambda method: method), mgp.bag], ids=["plain", "bagged"])
def test_a_corrected_effect_has_the_sampling_variance_bagged_or_not(rng, wrap):
    def chance(x):
        return special.expit(0.8 * x - 0.5)

    x, arm, y = interacting(rng, chance)
    effect = average_effect(*ARMS, propensity=chance(x))
    fit = wrap(mgp.MGP(Parametric(additive), effect)).run(KEY, x, arm, y)
    estimate, influence = augmented(fit, x, arm, y, chance(x))
    # The reference is first order in the weights, whose largest is a few percent of an arm.
    assert_moments(batches(fit, "average_effect"), estimate, influence @ influence, slack=0.1)
    assert fit.posterior["average_effect"].attrs["corrected"] == 1


@pytest.mark.slow
def test_a_bagged_correction_follows_clusters_and_their_masked_rows(rng):
    cluster = np.arange(N) // 6
    x, arm = rng.normal(size=N // 6)[cluster], cluster % 2
    seen = rng.random(N) < 0.6
    y = np.where(seen, x + arm + 2 * rng.normal(size=N // 6)[cluster], np.nan)

    def covariate(population):
        return {"x": population._sampling_weights @ x}

    method = mgp.MGP(Parametric(additive), [average_effect(*ARMS, randomised=True), covariate])
    fit = mgp.bag(method, groups=cluster).run(KEY, x, arm, y, seen)
    estimate, influence = augmented(fit, x, arm, y, seen=seen)
    by_cluster = np.bincount(cluster, influence)
    assert_moments(batches(fit, "average_effect"), estimate, by_cluster @ by_cluster, slack=0.03)
    assert_moments(batches(fit, "x"), x.mean(), x.var() / (N // 6), slack=0.02)
    sandwich = mgp.Sandwich(additive, functional=method.functional[0], groups=cluster)
    for other in mgp.tighten(fit), sandwich.run(KEY, x, arm, y, seen):
        values = draws(other, "average_effect").reshape(400, 5, 1)
        # The jackknife's variance and Student's tails add about 6% at 50 clusters an arm.
        assert_moments(values, estimate, by_cluster @ by_cluster, slack=0.07)


def logistic(data):
    b = coefficients()
    logits = b[0] + b[1] * np.asarray(data["x"]) + b[2] * np.asarray(data["arm"] == "drug")
    y = np.asarray(data["y"], float)
    with numpyro.handlers.mask(mask=~np.isnan(y) & ~np.isnan(np.asarray(data["x"]))):
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=np.nan_to_num(y))


@pytest.mark.parametrize("frame", [pd.DataFrame, slow(pl.DataFrame), slow(dict)])
def test_contrasts_by_subgroup_average_over_everyone_with_covariates(rng, frame):
    x, drug, sex = rng.normal(size=N), rng.random(N) < 0.5, rng.choice(["M", "F"], N)
    y = np.where(x > 1, np.nan, rng.random(N) < special.expit(x + drug))
    x[0] = np.nan
    data = frame({"x": x, "arm": np.where(drug, "drug", "placebo"), "sex": sex, "y": y})
    arms = {"arm": "drug"}, {"arm": "placebo"}
    wanted = [
        weights,
        average_effect(*arms, contrast="ratio", by="sex", name="ratio"),
        average_effect(*arms, contrast="odds_ratio", name="odds"),
        average_effect(*arms, of=probabilities(), by=sex, randomised=True, name="classes"),
    ]
    fit = mgp.MGP(Parametric(logistic), wanted, num_samples=200).run(KEY, data)
    b, w = draws(fit, "b"), draws(fit, "w")
    assert not w[:, 0].any()
    assert_moments(w[:, None, x > 1].sum(2, keepdims=True), np.mean(x[1:] > 1))
    risks = [special.expit(b[:, :1] + b[:, 1:2] * np.nan_to_num(x) + a * b[:, 2:]) for a in (1, 0)]
    odds = [p / (1 - p) for p in (np.sum(w * risk, 1) for risk in risks)]
    np.testing.assert_allclose(draws(fit, "odds"), odds[0] / odds[1], 1e-4)
    for place, level in enumerate(fit.posterior["ratio_subgroup"].values):
        own = w * (sex == level)
        means = [np.average(risk, 1, own) for risk in risks]
        np.testing.assert_allclose(draws(fit, "ratio")[:, place], means[0] / means[1], 1e-4)
        for a, rows in enumerate([drug, ~drug]):
            means[a] += np.average(np.nan_to_num(y - risks[a]), 1, own * rows * (x <= 1))
        gain = np.outer(means[0] - means[1], [-1, 1])
        np.testing.assert_allclose(draws(fit, "classes")[:, place], gain, atol=1e-5)
    assert fit.posterior["classes"].dims[2:] == ("classes_subgroup", "classes_class")


def test_with_no_covariates_every_corrected_feature_is_that_of_the_arms_own_rows(rng):
    arm = np.arange(N) % 2
    y = rng.exponential(1 + 2 * arm)
    of = {"mean": mean(), "median": quantile(0.5), "beyond": survival([1, 3])}
    wanted = [average_effect(*ARMS, of=f, randomised=True, name=k) for k, f in of.items()]
    method = mgp.MGP(Parametric(additive), [weights, *wanted], num_samples=200)
    fit = method.run(KEY, np.zeros(N), arm, y)
    w = draws(fit, "w")

    def effect(feature):
        return np.array([feature(own * arm) - feature(own * (1 - arm)) for own in w])

    exact = effect(lambda own: np.average(y, weights=own))
    np.testing.assert_allclose(draws(fit, "mean"), exact, 1e-4)
    exact = effect(lambda own: np.average(y[:, None] > [1, 3], 0, own))
    np.testing.assert_allclose(draws(fit, "beyond"), exact, atol=1e-5)
    exact = effect(lambda own: np.quantile(y, 0.5, weights=own, method="inverted_cdf"))
    assert np.mean((draws(fit, "median") - exact) ** 2) < 0.02 * exact.var()


def test_an_engine_with_no_model_takes_columns_and_the_correction(rng):
    x, arm, y = interacting(rng)
    X = pd.DataFrame({"x": x, "arm": arm})
    fit = mgp.bag(mgp.MGP(BayesianBootstrap(), average_effect(*ARMS, randomised=True))).run(
        KEY, X, y
    )
    first, second = y[arm == 1], y[arm == 0]
    variance = first.var() / len(first) + second.var() / len(second)
    assert_moments(batches(fit, "average_effect"), first.mean() - second.mean(), variance)
    with pytest.raises(mgp.ModelError, match="copies"):
        mgp.MGP(BayesianBootstrap(), average_effect(*ARMS)).run(KEY, X, y)


@pytest.mark.parametrize("frequencies", [slow(False), slow(True)])
def test_survey_weights_and_counts_weight_the_population(rng, frequencies):
    def model(x, scale, y):
        b = coefficients(2)
        with numpyro.handlers.scale(scale=scale):
            numpyro.sample("y", dist.Normal(b[0] + b[1] * x, 1), obs=y)

    def covariate(population):
        return {"x": population.row_weights @ x}

    x = rng.normal(size=200)
    scale, y = 1.0 + 4 * (x > 0), x + rng.normal(size=200)
    method = mgp.Bayes(model, functional=covariate)
    fit = mgp.bag(method, 200, frequencies=frequencies).run(KEY, x, scale, y)
    centre = np.average(x, weights=scale)
    variance = np.sum(scale ** (2 - frequencies) * (x - centre) ** 2) / scale.sum() ** 2
    assert_moments(batches(fit, "x"), centre, 2 * variance, slack=0.05)
    with pytest.raises(mgp.ModelError, match="frequencies=True"):
        method.run(KEY, x, scale, y)


@pytest.mark.slow
def test_an_outcome_that_obs_mask_fills_in_is_corrected_too(rng):
    def model(x, arm, y, seen):
        b = coefficients()
        numpyro.sample("y", dist.Normal(b[0] + b[1] * x + b[2] * arm, 2), obs=y, obs_mask=seen)

    x, arm, y = (values[:120] for values in interacting(rng))
    seen = np.arange(120) % 8 > 0
    method = mgp.Bayes(model, functional=average_effect(*ARMS, randomised=True), num_samples=400)
    fit = method.run(KEY, x, arm, y, seen)
    assert_moments(batches(fit, "average_effect"), augmented(fit, x, arm, y, seen=seen)[0])


X, ARM, Y = interacting(np.random.default_rng(0))


@pytest.mark.parametrize(
    ("arms", "options", "message"),
    [
        (ARMS, {"propensity": special.expit(4 * X)}, "overlap is too poor"),
        (ARMS, {"propensity": 1.0 * ARM}, "do not overlap"),
        (ARMS, {"propensity": X[:5]}, "one value for each row"),
        (ARMS, {"propensity": 0.3, "randomised": True}, "not both"),
        (ARMS, {"randomised": True, "by": X > 2}, "subgroup 'True'"),
        (ARMS, {"by": "x"}, "Cut it"),
        (ARMS, {"by": np.where(X > 2, None, "a")}, "missing values"),
        (ARMS, {"contrast": "ratio", "scale": 2}, "no units"),
        (ARMS, {"contrast": "log"}, "odds_ratio"),
        (({"arm": 2}, {"arm": 0}), {"randomised": True}, "effective 0 observed"),
        (({"arm": 2}, {"arm": 0}), {"propensity": 0.3}, "neither arm"),
        (({"x": np.where(X > 2, np.nan, X)}, {}), {}, "no valid distribution"),
        (({"arm": 1}, {}), {"randomised": True}, "no one arm"),
        (({"arm": "drug"}, {"arm": 0}), {}, "no fitted row"),
    ],
)
def test_what_cannot_be_right_is_refused_before_sampling(arms, options, message):
    with pytest.raises(mgp.DataError, match=message):
        mgp.Bayes(additive, functional=average_effect(*arms, **options)).run(KEY, X, ARM, Y)


@given(
    st.lists(st.sampled_from("abc"), min_size=2, max_size=8),
    st.sampled_from([list, pd.Categorical]),
)
def test_an_arm_is_the_rows_that_its_change_leaves_alone(labels, holder):
    frame = pd.DataFrame({"arm": holder(labels), "x": np.nan}, np.arange(len(labels))[::-1])
    call = Call(lambda data: None, (frame,), {})
    changed, _ = intervene(call, call, {"arm": labels[0]})
    assert list(changed.args[0]["arm"]) == labels[:1] * len(labels)
    assert changed.args[0].dtypes.equals(frame.dtypes) and list(frame["arm"]) == labels
    assert list(unchanged_rows(call, changed, len(labels))) == [x == labels[0] for x in labels]


@pytest.mark.slow
def test_a_column_of_a_frame_that_the_model_takes_as_a_matrix():
    def model(X, y):
        numpyro.sample("y", dist.Normal(jnp.dot(X, coefficients(2)), 1), obs=y)

    method = mgp.MGP(Parametric(model), average_effect(*ARMS), num_samples=20)
    fit = method.run(KEY, pd.DataFrame({"x": X, "arm": ARM}), Y)
    np.testing.assert_allclose(draws(fit, "average_effect"), draws(fit, "b")[:, 1], 1e-4)
