from types import SimpleNamespace

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import KEY, Z, regression, regression_data
from scipy import special, stats
from synthetic import compared, fallen_back

import numpyro_mgp as mgp
from numpyro_mgp.engines import GaussianMean

N = 10


def normal_sample(key):
    rng = np.random.default_rng(jax.random.key_data(key).tolist())
    return (rng.normal(0.1, 1, N),), {}, {"mean": 0.1}


@pytest.mark.slow
def test_a_study_matches_students_t():
    table = mgp.coverage(KEY, {"MGP": mgp.MGP(GaussianMean(0.5))}, normal_sample, 400, prob=0.9)
    row = table.loc["MGP", "mean"]
    half = stats.norm.ppf(0.95) * np.sqrt(0.5 * special.polygamma(1, N + 1))
    exact = {
        "coverage": 2 * stats.t.cdf(half * N**0.5, N - 1) - 1,
        "length": 2 * half * stats.chi(N - 1).mean() / np.sqrt(N - 1),
        "bias": 0,
    }
    for name, value in exact.items():
        assert abs(row[name] - value) < Z * row[f"{name}_se"]
    assert row["bias_se"] == pytest.approx((N * 400) ** -0.5, rel=Z / 800**0.5)
    assert len(mgp.plot_coverage(table).axes) == 1
    plt.close("all")


def test_a_study_says_how_often_it_fell_back():
    runs = [{name: compared()[name] for name in ("Bayes", "MGP")}, fallen_back(), fallen_back()]
    method = SimpleNamespace(run=lambda key: runs.pop())
    table = mgp.coverage(KEY, {"all": method}, lambda key: ((), {}, {"sigma": 1.0}), 3)
    note = "PosteriorPredictive: a copy of Bayes in 2 of 3"
    assert list(table["note"][:3]) == ["", "missing in 1 of 3", note]
    assert note in mgp.plot_coverage(table).axes[0].get_yticklabels()[2].get_text()
    plt.close("all")


def test_replications_compile_nothing(compilations):
    seen = []

    def simulate(key):
        seen.append(len(compilations))
        X, y = regression_data(seed=len(seen))
        return (X,), {"y": y}, {"beta": [1, 2]}

    table = mgp.coverage(KEY, {"all": mgp.compare(regression, num_bags=20)}, simulate, 4)
    assert len(table) == 8
    assert len(compilations) == seen[1]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((np.ones(3), 0), "args, kwargs, truth"),
        (((np.arange(5),), {}, {"mu": 0}), "mu"),
        (((np.arange(5),), {}, {"mean": [0, 1]}), "shape"),
    ],
)
def test_a_bad_generator_is_explained(result, message):
    with pytest.raises(mgp.DataError, match=message):
        mgp.coverage(KEY, {"MGP": mgp.MGP(GaussianMean())}, lambda key: result)
