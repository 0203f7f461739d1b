"""Bad input gets an error that says what to do, before anything is sampled."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import KEY, assert_moments, batches, regression, regression_data
from numpyro.infer import NUTS

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric

X, Y = regression_data(40)
LABELS = np.arange(40) % 8


def with_value(array, value):
    array = array.copy()
    array[3] = value
    return array


def counts(X, y=None):
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.HalfNormal())), obs=y)


def two_outcomes(X, y=None, z=None):
    regression(X, y)
    numpyro.sample("z", dist.Normal(X[:, 1], 1), obs=z)


def flat(X, y=None):
    beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, X.shape[1:], ()))
    numpyro.sample("y", dist.Normal(X @ beta, 1), obs=y)


def separated(X, y):
    b = numpyro.sample("b", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.sample("y", dist.Bernoulli(logits=b * X[:, 1]), obs=X[:, 1] > 0)


@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.parametrize(
    ("model", "args", "error", "message"),
    [
        (regression, (X, with_value(Y, np.nan)), mgp.DataError, r"'y' has NaN.*index \[3\]"),
        (regression, (X, with_value(Y, np.inf)), mgp.DataError, "'y' has NaN or infinite"),
        (regression, (X, pd.Series([*Y[1:], pd.NA], dtype="Float64")), mgp.DataError, "NaN"),
        (regression, (with_value(X, np.nan), Y), mgp.DataError, r"'y' depends on NaN.*`X`"),
        (regression, (with_value(X, np.inf), Y), mgp.DataError, r"'y' depends on NaN.*`X`"),
        (counts, (X, LABELS - 1), mgp.DataError, "outside the support of Poisson"),
        (counts, (X, LABELS + 0.5), mgp.DataError, "outside the support of Poisson"),
        (regression, (X,), mgp.DataError, r"no observed site.*\['y'\]"),
        (counts, (X,), mgp.DataError, "Pass the outcome"),
        (two_outcomes, (X, Y), mgp.DataError, "'z' looks like an outcome"),
        (regression, (X[:0], Y[:0]), mgp.DataError, "rows"),
        (counts, (X, LABELS[:0]), mgp.DataError, "no rows"),
        (regression, (X, Y[1:]), mgp.DataError, "one length"),
        (regression, (X, Y[:, None]), mgp.DataError, r"flatten an \(n, 1\) column"),
        (regression, (X, Y[:1]), mgp.DataError, "one length"),
        (regression, (X, ["a"] * 40), mgp.DataError, "numbers"),
        (regression, (), mgp.ModelError, "missing 1 required"),
        (flat, (X[:, [0, 1, 1]], Y), mgp.ModelError, "'beta'.*do not identify"),
        (lambda: None, (), mgp.ModelError, "no latent"),
    ],
)
def test_bad_data(model, args, error, message):
    for method in (mgp.Bayes(model), mgp.MGP(Parametric(model)), mgp.compare(model)):
        with pytest.raises(error, match=message):
            method.run(KEY, *args)


@pytest.mark.parametrize("y", [np.ones(1), None])
def test_bayes_alone_fits_one_row_or_none(y):
    def model():
        mu = numpyro.sample("mu", dist.Normal())
        if y is not None:
            numpyro.sample("y", dist.Normal(mu), obs=y)

    mean, variance = (0, 1) if y is None else (0.5, 0.5)
    assert_moments(batches(mgp.Bayes(model).run(KEY), "mu"), mean, variance)
    for method in (mgp.MGP(Parametric(model)), mgp.bag(model)):
        with pytest.raises(mgp.DataError, match=r"at least two rows|no observed site"):
            method.run(KEY)


def test_an_improper_posterior_is_refused():
    with pytest.raises(mgp.ModelError, match="'b' drifts"):
        mgp.Bayes(separated).run(KEY, X, Y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": LABELS[1:]}, "39 labels, but the data have 40 rows"),
        ({"strata": LABELS[1:]}, "39 labels"),
        ({"groups": [None, *LABELS[1:]]}, "missing labels"),
        ({"groups": with_value(LABELS * 1.0, np.nan)}, "missing labels, the first at row 3"),
        ({"groups": np.zeros(40)}, "one group"),
        ({"groups": "school"}, "no such argument"),
        ({"groups": np.arange(40) // 8, "strata": np.arange(40) < 20}, "splits a group"),
        ({"strata": np.arange(40)}, "Every stratum holds one unit"),
        ({"strata": LABELS, "size": 4}, "leaves a stratum empty"),
        ({"block_size": 30}, "twice as long"),
        ({"block_size": 3, "groups": LABELS}, "cannot be combined"),
        ({"block_size": 0}, "`block_size` is 0"),
        ({"num_bags": 0}, "`num_bags` is 0"),
        ({"draws_per_bag": -1}, "`draws_per_bag` is -1"),
        ({"size": 2.5}, "`size` is 2.5"),
        ({"weights": "poisson"}, "`weights` is 'poisson'"),
        ({"num_bags": 10**9}, "limit is 4 GiB"),
        ({"size": 10**12}, "limit is 4 GiB"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(mgp.DataError, match=message):
        mgp.bag(NUTS(regression), **options).run(KEY, X, y=Y)


def test_other_mistakes():
    with pytest.raises(mgp.DataError, match="random key"):
        mgp.Bayes(regression).run(X, y=Y)
    with pytest.raises(mgp.ModelError, match="needs an engine"):
        mgp.MGP(regression)
    with pytest.raises(mgp.DataError, match="limit is 4 GiB"):
        mgp.MGP(Parametric(regression), horizon=10**10).run(KEY, X, y=Y)
    with pytest.raises(mgp.ModelError, match="not observed sites"):
        mgp.bag(NUTS(regression), data_sites=["beta"]).run(KEY, X, y=Y)
