"""Tables of counts, trials, two-way clusters, pairs and labels that restart."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, Z, assert_moments, batches, draws, least_squares
from numpyro import sample
from numpyro.infer import NUTS

import numpyro_mgp as mgp
from numpyro_mgp.engines import GaussianMean, Parametric


def location(y):
    sample("y", dist.Normal(sample("mu", dist.Normal(0, 100)), 1), obs=y)


def tabulated(values, count):
    fn = dist.Poisson(sample("rate", dist.HalfNormal(100)))
    with numpyro.handlers.scale(scale=count):
        sample("y", fn, obs=values)


def assert_sandwich(fit, name, variance):
    """Its stretch is exact, so only the noise of 2000 correlated draws remains.

    Estimating the variance adds 3/count of it: one part for centring, and two for Student's tails.
    """
    expected = variance * (1 + 3 / fit.posterior.attrs["num_units"])
    np.testing.assert_allclose(draws(fit, name).var(0), expected, Z * np.sqrt(2 / 2000))


@pytest.mark.parametrize("weights", ["multinomial", "dirichlet"])
def test_a_table_of_counts_gives_what_its_rows_give(rng, weights):
    y = rng.poisson(rng.gamma(3, size=2000))
    values, count = np.unique(y, return_counts=True)
    fit = mgp.bag(tabulated, frequencies="count", weights=weights).run(KEY, values, count)
    assert (fit.posterior.attrs["unit"], fit.posterior.attrs["num_units"]) == ("cases", 2000)
    assert_moments(batches(fit, "rate"), y.mean(), (y.mean() + y.var()) / 2000)
    fit = mgp.bag(GaussianMean(), frequencies=count, weights=weights).run(KEY, values)
    assert_moments(batches(fit, "mean"), y.mean(), 2 * y.var() / 2000)


def test_the_sandwich_of_a_table_is_that_of_its_rows(rng):
    y = rng.poisson(rng.gamma(3, size=2000))
    fit = mgp.Sandwich(tabulated, frequencies=True).run(KEY, *np.unique(y, return_counts=True))
    assert_sandwich(fit, "rate", y.var() / 2000)


def two_arms(trials, y):
    logits = sample("a", dist.Normal(0, 10)) + sample("b", dist.Normal(0, 10)) * np.arange(2)
    sample("y", dist.Binomial(trials, logits=logits), obs=y)


@pytest.mark.slow
def test_the_trials_of_two_binomial_rows_give_woolfs_variance():
    fits = mgp.compare(two_arms).run(KEY, np.full(2, 1000), np.array([100, 160]))
    assert "2,000 trials" in repr(fits)
    woolf = 1 / 100 + 1 / 900 + 1 / 160 + 1 / 840
    for method in "BayesBag", "bMGP":
        # First-order theory, which is off by about the inverse of the smallest count.
        assert_moments(batches(fits[method], "b"), np.log(12 / 7), 2 * woolf, slack=0.02)


@pytest.mark.parametrize(
    ("frequencies", "message"),
    [([1, 2], "does not count its rows"), ([1.5, 2], "whole number"), ([5] * 3, "3 labels")],
)
def test_frequencies_must_be_those_of_the_model(frequencies, message):
    with pytest.raises(mgp.DataError, match=message):
        mgp.describe(mgp.bag(two_arms, frequencies=frequencies), np.full(2, 9), np.array([1, 2]))


def crossed_data(rng, rows=30, columns=25):
    a, b = np.divmod(np.arange(rows * columns), columns)
    return a, b, rng.normal(size=rows)[a] + rng.normal(size=columns)[b] + rng.normal(size=len(a))


def counts(rng, size, number=20_000):
    return rng.multinomial(size, np.ones(size) / size, number)


@pytest.mark.slow
@pytest.mark.parametrize("method", [NUTS(location), mgp.MGP(Parametric(location))], ids=type)
def test_two_way_clusters_give_the_pigeonhole_bootstrap(rng, method):
    a, b, y = crossed_data(rng)
    means = np.sum(counts(rng, 30) @ y.reshape(30, 25) * counts(rng, 25), 1) / len(y)
    fit = mgp.bag(method, groups=[a, [f"week {x}" for x in b]]).run(KEY, y)
    assert fit.posterior.attrs["unit"] == "two-way clusters"
    assert_moments(batches(fit, "mu"), y.mean(), means.var() + 1 / len(y))


def test_the_two_way_sandwich_is_that_of_cameron_gelbach_and_miller(rng):
    a, b, y = crossed_data(rng)
    first, second, own = (least_squares(np.ones((len(y), 1)), y, x)[2] for x in (a, b, None))
    fit = mgp.Sandwich(location, groups=[a, b]).run(KEY, y)
    assert_sandwich(fit, "mu", (first + second - own).item())


def test_a_person_has_one_weight_on_either_side_of_a_pair(rng):
    i, j = np.triu_indices(25, 1)
    level, weights = rng.normal(size=25), counts(rng, 25)
    y, weights = level[i] + level[j] + rng.normal(size=300), weights[:, i] * weights[:, j]
    fit = mgp.bag(Parametric(location), groups=[i, j]).run(KEY, y)
    assert fit.posterior.attrs["num_units"] == 25
    variance = np.var(weights @ y / weights.sum(1)) + np.mean(1 / weights.sum(1))
    assert_moments(batches(fit, "mu"), variance=variance)


@pytest.mark.slow
def test_crossed_random_effects_are_copied_in_both_ways(rng):
    """A resample is again a full table, whose mean has a known Gaussian posterior."""
    a, b, y = crossed_data(rng, 8, 6)

    def model(y):
        mu = sample("mu", dist.Normal(0, 100))
        u, v = sample("u", dist.Normal(mu, 0.5).expand([8])), sample("v", dist.Normal().expand([6]))
        sample("y", dist.Normal(u[a] + 0.3 * v[b], 1), obs=y)

    means = np.sum(counts(rng, 8) @ y.reshape(8, 6) * counts(rng, 6), 1) / 48
    fit = mgp.bag(model, 200, groups=["u", "v"]).run(KEY, y)
    assert fit.posterior["u"].attrs["role"] == fit.posterior["v"].attrs["role"] == "local"
    assert_moments(batches(fit, "mu"), y.mean(), means.var() + 0.25 / 8 + 0.09 / 6 + 1 / 48)


def test_nested_labels_are_the_coarser_ones(rng):
    groups = [np.arange(60) // 2, np.arange(60) // 6]
    assert mgp.describe(mgp.bag(location, groups=groups), rng.normal(size=60)).n == 10


def test_labels_may_restart_in_each_stratum(rng):
    cluster = np.repeat(np.arange(9), 5)
    stratum, label = np.array([[0, 0, 1, 1, 1, 2, 2, 2, 2], [1, 2, 1, 2, 3, 1, 2, 3, 4]])[
        :, cluster
    ]
    y = rng.normal(size=45)
    fits = [
        mgp.bag(GaussianMean(), 8, groups=x, strata=stratum).run(KEY, y) for x in (label, cluster)
    ]
    np.testing.assert_array_equal(*(draws(fit, "mean") for fit in fits))
    assert "restart" in fits[0].posterior.attrs["unit_note"]


def test_sorted_samples_in_separate_plates_give_welchs_variance(rng):
    def model(*samples):
        mu = sample("mu", dist.Normal(0, 100).expand([2]))
        numpyro.deterministic("gap", mu[1] - mu[0])
        for k, y in enumerate(samples):
            with numpyro.plate(f"arm {k}", len(y)):
                sample(f"y{k}", dist.Normal(mu[k], 1), obs=y)

    samples = np.sort(rng.normal(size=(2, 100)))
    assert_sandwich(mgp.Sandwich(model).run(KEY, *samples), "gap", samples.var(1).sum() / 100)


@pytest.mark.slow
def test_all_four_fits_take_the_rows_that_groups_choose(rng):
    def model(y):
        mu = sample("mu", dist.Normal(0, 100))
        with numpyro.plate("person", 200), numpyro.plate("month", 12):
            sample("y", dist.Normal(mu, 1), obs=y)

    y = rng.normal(size=200) + rng.normal(size=(12, 200))
    fits = mgp.compare(model, functional=mgp.functionals.mean(), groups="person").run(KEY, y)
    for method, fit in fits.items():
        variance = 1 / y.size + y.mean(0).var() / 200 * (method in ("BayesBag", "bMGP"))
        assert_moments(batches(fit, "mu"), y.mean(), variance)
    assert len(fits) == 4
