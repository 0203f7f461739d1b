import numpy as np
from helpers import Z
from hypothesis import given
from hypothesis import strategies as st

from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.design import Design
from numpyro_mgp.resampling.units import make_units, table_units
from numpyro_mgp.resampling.urn import draw_rows
from numpyro_mgp.resampling.weights import WEIGHTINGS

SCHEMES = st.sampled_from(["multinomial", "bootknife", "dirichlet"])


def make(n, weights, size=None, seed=0, **design):
    units = make_units(Design(**design).resolve({}), np.ones(n, bool))
    return Bags(units, Seed((seed,)), 1, WEIGHTINGS[weights], size)


@given(
    st.lists(st.integers(2, 9), min_size=1, max_size=4),
    SCHEMES,
    st.integers(1, 3),
    st.integers(0, 99),
)
def test_each_stratum_keeps_its_share(sizes, weights, factor, seed):
    strata = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    bag = make(len(strata), weights, factor * len(strata), seed, strata=strata)[3]
    np.testing.assert_allclose(np.bincount(strata, bag), factor * np.array(sizes))
    assert (bag > 0).all() if weights == "dirichlet" else (bag % 1 == 0).all()


@given(st.lists(st.sampled_from(["a", "b", 3, ("c", 1)]), max_size=20), SCHEMES)
def test_rows_of_a_group_share_a_weight(labels, weights):
    labels = [*labels, "x", "y", "z"]
    bags = make(len(labels), weights, groups=labels)
    by_label = set(zip(labels, bags.units.to_rows(bags[0]), strict=True))
    assert len(by_label) == len(set(labels))
    np.testing.assert_allclose(sum(weight for _, weight in by_label), len(by_label))


def test_weights_have_the_moments_of_their_bootstrap():
    n, count = 12, 4000
    for bags, variance, neighbours in [
        (make(n, "multinomial"), 1 - 1 / n, -1 / n),
        (make(n, "bootknife"), 1, -1 / (n - 1)),
        (make(n, "dirichlet"), (n - 1) / (n + 1), -1 / (n + 1)),
        (
            make(n, "multinomial", block_size=3),
            4 * (3 / n) * (1 - 3 / n),
            4 * (2 / n - (3 / n) ** 2),
        ),
    ]:
        w = np.stack([bags[i] for i in range(count)]) - 1
        for values, truth in [(w, 0), (w**2, variance), (w * np.roll(w, 1, 1), neighbours)]:
            assert (np.abs(values.mean(0) - truth) < Z * values.std(0) / np.sqrt(count)).all()


def test_the_bootknife_is_unbiased_in_pairs_and_in_tables():
    pairs = make(6, "bootknife", strata=[0, 1, 2, 0, 1, 2])
    assert {tuple(sorted(pairs[i][[1, 4]])) for i in range(20)} == {(0, 2)}
    table = table_units(np.array([[3, 0], [1, 4]]), np.zeros(2, int))
    bags = Bags(table, Seed((0,)), 1, WEIGHTINGS["bootknife"])
    squares = np.array([3 * bags[i][0] - 3 for i in range(4000)]) ** 2
    assert abs(squares.mean() - 3 * 5 / 7) < Z * squares.std() / np.sqrt(4000)


def test_the_urn_is_polyas():
    rows = draw_rows(np.random.default_rng(0), np.array([2.0, 0, 3]), 20_000, 30)
    assert not (rows == 1).any()
    counts = (rows == 0).sum(1)
    variance = 30 * 0.4 * 0.6 * (5 + 30) / (5 + 1)  # beta-binomial
    for values, truth in [(counts, 12), ((counts - 12) ** 2, variance)]:
        assert abs(values.mean() - truth) < Z * values.std() / np.sqrt(len(values))
