import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, Z, assert_moments, batches, regression, regression_data
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from synthetic import conjugate, conjugate_fit, fit_of, linear

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric
from numpyro_mgp.prediction.sets import PredictionSets, Scale, find_ends

X, Y = regression_data()
POINT = fit_of({"beta": [[1, 2]] * 4})  # so that the predictive is N(X @ [1, 2], 1)
RESIDUALS = np.abs(Y - X @ [1, 2])


@given(st.lists(st.integers(-40, 40), min_size=2, max_size=8, unique=True), st.booleans())
def test_any_union_of_intervals_is_recovered(cuts, is_discrete):
    ends = 3.0 * np.sort(cuts[: len(cuts) // 2 * 2]).reshape(-1, 2)

    def member(y):
        return ((ends[:, 0] <= y[..., None]) & (y[..., None] <= ends[:, 1])).any(-1)

    grid = np.arange(-131.0, 131, 2)[:, None]
    found = find_ends(member, grid, Scale(np.zeros(1), np.array([1e-3])), is_discrete, False)
    np.testing.assert_allclose(found[0], ends, atol=0.02)
    size = PredictionSets(found, is_discrete, member).size
    np.testing.assert_allclose(size, np.sum(np.diff(ends) + is_discrete), atol=0.1)


@pytest.mark.parametrize("n", [9, 19, 100])
def test_split_sets_end_at_the_right_order_statistic(n):
    sets = mgp.SplitConformal(linear, POINT).calibrate(X[:n], y=Y[:n]).predict(X[300:])
    half = np.sort(RESIDUALS[:n])[int(np.ceil((n + 1) * 0.9 - 1e-9)) - 1]
    np.testing.assert_allclose(sets.lower, X[300:] @ [1, 2] - half, atol=2e-3)
    np.testing.assert_allclose(sets.size, 2 * half, atol=2e-3)
    np.testing.assert_array_equal(sets.contains(list(Y[300:])), RESIDUALS[300:] <= half)


def test_a_small_distant_piece_is_kept():
    def model(x, y=None):
        centres = numpyro.sample("beta", dist.Normal(jnp.zeros(3), 1)) + x[:, None]
        parts = dist.Normal(centres, jnp.array([1, 0.001, 1]))
        numpyro.sample(
            "y",
            dist.MixtureSameFamily(dist.Categorical(jnp.array([0.49, 0.02, 0.49])), parts),
            obs=y,
        )

    fit, y = fit_of({"beta": [[-100, 3, 100]] * 4}), 100 + X[:, 1]
    sets = mgp.SplitConformal(model, fit).calibrate(np.zeros(400), y).predict(np.arange(20.0))
    assert sets.ends.shape == (20, 3, 2)
    np.testing.assert_allclose(sets.pieces[5].mean(1), [-95, 8, 105], atol=0.1)
    assert not sets.contains(50).any()


def test_pieces_agree_with_the_test_when_rows_differ_in_shape():
    """A few scattered draws make the density smooth near the origin and bumpy far from it."""
    fit = fit_of({"beta": np.random.default_rng(0).normal([1, 2], 2, (12, 2))})
    rows, grid = np.outer(np.linspace(0, 3, 10), [1, 1]), np.linspace(-40, 60, 1001)
    sets = mgp.SplitConformal(linear, fit).calibrate(X, Y).predict(rows)
    brute = 0.1 * sum(sets.contains(y) for y in grid)
    counts = np.array([len(pieces) for pieces in sets.pieces])
    assert set(counts) == {0, 1, 2}
    np.testing.assert_array_less(np.abs(sets.size - brute), 0.1 * counts + 0.01)


def counts(X, y=None):
    rate = jnp.exp(X @ numpyro.sample("beta", dist.Normal(jnp.zeros(2), 1)))
    numpyro.sample("y", dist.ZeroInflatedPoisson(0.3, rate), obs=y)


def classes(X, y):
    eta = X @ numpyro.sample("beta", dist.Normal(jnp.zeros(2), 1))
    numpyro.sample("y", dist.Categorical(logits=jnp.stack([eta, 0 * eta, 2 - eta], -1)), obs=y)


@pytest.mark.parametrize("model", [counts, classes])
def test_counts_and_classes_equal_enumeration(model):
    eta, values = X @ [1, 2], np.arange(4000)
    if model is counts:
        table = 0.7 * stats.poisson.pmf(values, np.exp(eta)[:, None]) + 0.3 * (values == 0)
    else:
        table = special.softmax(np.column_stack([eta, 0 * eta, 2 - eta]), 1)
    y = (table.cumsum(1) < np.random.default_rng(0).random((400, 1))).sum(1)
    threshold = np.sort(table[np.arange(200), y[:200]])[19]
    sets = mgp.SplitConformal(model, POINT).calibrate(X[:200], y[:200]).predict(X[200:])
    np.testing.assert_array_equal(sets.size, (table[200:] >= threshold).sum(1))
    np.testing.assert_array_equal(
        sets.contains(y[200:]), table[np.arange(200, 400), y[200:]] >= threshold
    )


def test_full_sets_equal_conjugate_refits():
    n, grid = 39, np.linspace(-12, 12, 2401)
    fit = conjugate_fit(X[:n], Y[:n], 20_000)
    sets = mgp.FullConformal(linear, fit, 0.8).calibrate(X[:n], Y[:n]).predict(X[n : n + 5])
    for row, lower, upper in zip(X[n:], sets.lower, sets.upper, strict=False):
        design, outcomes = (
            np.vstack([X[:n], row]),
            np.vstack([np.tile(Y[:n, None], len(grid)), grid]),
        )
        mean, covariance = conjugate(design, outcomes)
        sd = np.sqrt(1 + np.diag(design @ covariance @ design.T))[:, None]
        scores = stats.norm.pdf(outcomes, design @ mean, sd)
        exact = grid[(scores <= scores[-1]).sum(0) > 0.2 * (n + 1) + 1e-9][[0, -1]]
        # Two reweighted means, of SD under 0.4, and the two searches' resolution.
        np.testing.assert_allclose(
            [lower, upper], exact, atol=Z * 0.6 / sets.ess.min() ** 0.5 + 0.02
        )
    assert sets.ess.max() < 20_000


@pytest.mark.slow
def test_a_wrong_model_is_covered_all_the_same():
    design, y = regression_data(30_000, 1)
    fit = mgp.bag(mgp.MGP(Parametric(regression))).run(KEY, X, y=Y)
    method = mgp.SplitConformal(regression, fit, 0.98, num_draws=20)
    share = (
        method.calibrate(design[:20_000], y[:20_000]).predict(design[20_000:]).contains(y[20_000:])
    )
    assert abs(share.mean() - 0.98) < Z * np.sqrt(0.98 * 0.02 * (1 / 20_000 + 1 / 10_000))
    with pytest.raises(mgp.ModelError, match="not a Bayesian posterior"):
        mgp.FullConformal(regression, fit)
    with pytest.raises(mgp.DataError, match="held-out"):
        method.calibrate(X, Y)


@pytest.mark.parametrize("tilted", [False, True])
def test_weighted_sets_follow_their_closed_forms(tilted):
    options = {"label_weight": lambda y: np.exp(0.3 * y), "tilt_predictive": tilted}
    weights, centre = np.exp(0.3 * Y[:300]), X @ [1, 2] + 0.3 * tilted
    gaps = np.abs(Y - centre)[:300]
    half = np.sort(gaps)[np.searchsorted(np.cumsum(weights[gaps.argsort()]), 0.9 * weights.sum())]
    sets = (
        mgp.SplitConformal(linear, POINT, plug_in=True, **options)
        .calibrate(X[:300], Y[:300])
        .predict(X[300:])
    )
    np.testing.assert_allclose(
        [sets.lower, sets.upper], np.add.outer([-half, half], centre[300:]), atol=0.02
    )
    exact = (
        mgp.SplitConformal(linear, POINT, **options).calibrate(X[:300], Y[:300]).predict(X[300:])
    )
    assert exact.unbounded.all() and exact.contains(1e6).all()
    # The half-line starts where a candidate's own weight passes a tenth of the total.
    starts = np.array([pieces[-1, 0] for pieces in exact.pieces])[centre[300:] < 0]
    np.testing.assert_allclose(starts, np.log(weights.sum() / 9) / 0.3, atol=0.01)


@pytest.mark.parametrize("weight", [mgp.ExponentialTilt(0.6), lambda y: jnp.exp(0.6 * y)])
def test_tilting_in_training_moves_the_posterior_as_derived(weight):
    model, (mean, covariance) = mgp.tilt(linear, weight), conjugate(X[:20], Y[:20])
    fit, mean = mgp.Bayes(model).run(KEY, X[:20], Y[:20]), mean - 0.6 * covariance @ X[:20].sum(0)
    assert_moments(batches(fit, "beta"), mean, np.diag(covariance))
    drawn = mgp.predict(KEY, model, fit, X[:1])["predictions"]["y"].values.reshape(100, 20, 1)
    assert_moments(drawn, X[0] @ mean + 0.6, 1 + X[0] @ covariance @ X[0])


def test_class_weights_are_estimated_under_a_wrong_model():
    def model(x, y=None):
        numpyro.sample("y", dist.Bernoulli(logits=numpyro.sample("beta", dist.Normal()) * x), obs=y)

    rng, n = np.random.default_rng(0), 20_000
    source, target = (rng.random(n) < share for share in (0.5, 0.8))
    shift = mgp.LabelShift(model, fit_of({"beta": [5] * 4})).calibrate(
        rng.normal(2 * source - 1), source
    )
    weight = shift.estimate(rng.normal(2 * target - 1))
    # Two means of predictions with SD under 0.5, over their gap of 0.65 between classes.
    np.testing.assert_allclose(weight.weights, [0.4, 1.6], atol=Z * 2 * np.sqrt(0.5 / n) / 0.65)
    with pytest.raises(mgp.DataError, match="not identified"):
        shift.calibrate(rng.normal(size=n), source).estimate(rng.normal(size=n))


def test_an_exponential_tilt_is_estimated():
    rng, n, theta = np.random.default_rng(0), 20_000, np.array([0.6, 0.8])
    source, target = rng.normal(size=(2, n, 2))
    shift = mgp.LabelShift(linear, POINT).calibrate(source, source @ theta + rng.normal(size=n))
    # The weights inflate the source's variance by about exp(2 β²).
    assert shift.estimate(target + 0.6 * theta).beta == pytest.approx(0.6, abs=Z * np.sqrt(4 / n))


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({}, (X[:8], Y[:8]), "needs 9"),
        ({}, (X, None), "not observed"),
        ({}, (X, np.append(Y[1:], np.nan)), "row 399"),
        ({}, (X, Y[1:]), "one length"),
        ({"label_weight": lambda y: y}, (X, Y), "negative"),
        ({"label_weight": lambda y: 0 * y}, (X, Y), "sums to 0"),
        ({"label_weight": lambda y: np.exp(5 * y)}, (X, Y), "effective sample size"),
    ],
)
def test_bad_calibration_rows(options, rows, message):
    with pytest.raises(mgp.DataError, match=message):
        mgp.SplitConformal(linear, POINT, **options).calibrate(*rows)


def test_calls_out_of_turn():
    with pytest.raises(mgp.DataError, match="Nothing is calibrated"):
        mgp.SplitConformal(linear, POINT).predict(X)
    with pytest.raises(mgp.DataError, match="not the rows"):
        mgp.FullConformal(linear, conjugate_fit(X[:50], Y[:50])).calibrate(X[50:100], Y[50:100])


def test_censored_outcomes_are_refused():
    def model(censored, y=None):
        time = dist.Exponential(numpyro.sample("rate", dist.Exponential()))
        numpyro.sample("y", dist.RightCensoredDistribution(time, censored), obs=y)

    with pytest.raises(mgp.ModelError, match="is censored"):
        mgp.SplitConformal(model, fit_of({"rate": [1.0] * 4})).calibrate(Y > 0, np.abs(Y))
