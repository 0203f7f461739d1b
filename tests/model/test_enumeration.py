"""Discrete latents are summed out within each unit, and their probabilities are reported."""

from itertools import product

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, assert_same_law, batches, draws, structure_of
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import numpyro_mgp as mgp
from numpyro_mgp.compute.tracing import run
from numpyro_mgp.structure.density import Densities, weighted_sum

pytest.importorskip("funsor")


def label(name, fn):
    return sample(name, fn, infer={"enumerate": "parallel"})


def components():
    share = sample("share", dist.Beta(2, 2))
    loc = sample("loc", dist.Normal(jnp.array([0.0, 3.0]), 0.7).to_event(1))
    return share, loc


def mixture(y):
    share, loc = components()
    with plate("rows", len(y)):
        mean = numpyro.deterministic("own_mean", loc[label("z", dist.Bernoulli(share))])
        sample("y", dist.Normal(mean, 1), obs=y)


def summed_by_hand(y):
    share, loc = components()
    mixing = dist.Categorical(jnp.stack([1 - share, share]))
    sample("y", dist.MixtureSameFamily(mixing, dist.Normal(loc, 1)), obs=y)


def raters(y):
    share, loc = components()
    with plate("items", y.shape[1], dim=-1):
        z = label("z", dist.Bernoulli(share))
        with plate("raters", len(y), dim=-2):
            sample("y", dist.Normal(loc[z], 1), obs=y)


def hidden_markov(y):
    share, loc = components()

    def step(z, y):
        with plate("series", len(y)):
            z = label("z", dist.Bernoulli(jnp.where(z, share, 0.2)))
            sample("y", dist.Normal(loc[z], 1), obs=y)
        return z, None

    scan(step, jnp.zeros(y.shape[1], int), y)


def every_labelling(model, y, share, loc):
    """All of one unit's labellings, and the log joint density of each for each unit."""
    paths = np.array(list(product([0, 1], repeat=len(y) if model is hidden_markov else 1)))
    before = np.pad(paths, ((0, 0), (1, 0)))[:, :-1]
    prior = stats.bernoulli.logpmf(
        paths, np.where(before | (model is not hidden_markov), share, 0.2)
    )
    outcomes = stats.norm.logpdf(np.atleast_2d(y), loc[paths][..., None])
    return paths, prior.sum(1, keepdims=True) + outcomes.sum(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shape"), [(mixture, (9,)), (raters, (3, 9)), (hidden_markov, (4, 9))]
)
def test_sums_and_probabilities_equal_those_of_every_labelling(model, shape, rng):
    y = rng.normal(1.5, 2, shape)
    structure = structure_of(model, y)
    probe, counts = structure.probe, rng.exponential(size=9)
    assert (structure.units.count, structure.local_sites) == (9, [])
    values = run(probe.model.program, probe.position.astype(np.float32))["values"]
    assert set(values) == {"share", "loc", "z_probs"}

    paths, joint = every_labelling(model, y, values["share"], values["loc"])
    expected = (paths.T @ special.softmax(joint, 0)).squeeze()
    np.testing.assert_allclose(values["z_probs"][..., 1], expected, atol=1e-4)
    # A weight multiplies the log of the sum, and not each of its terms.
    densities = Densities.create(probe, structure)
    weighted, plain = (
        weighted_sum(probe.split(probe.values), x.weights, x.baseline)
        for x in (densities(counts), densities())
    )
    np.testing.assert_allclose(
        weighted - plain, (counts - 1) @ special.logsumexp(joint, 0), atol=1e-3
    )


def test_masked_rows_are_skipped_and_what_reads_a_label_is_not_data(rng):
    y = np.where(np.arange(12) < 9, rng.normal(size=12), np.nan)

    def model(is_shifted):
        loc = sample("loc", dist.Normal())
        with plate("rows", 12), numpyro.handlers.mask(mask=~np.isnan(y)):
            z = label("z", dist.Bernoulli(0.5))
            sample("y", dist.Normal(loc * z), obs=np.nan_to_num(y) - z if is_shifted else y)

    for is_shifted in (False, True):
        structure = structure_of(model, is_shifted)
        assert structure.units.count == 9
        assert ("y" in structure.probe.model.outcomes) != is_shifted


def test_a_label_may_choose_a_latent_s_prior_or_be_partly_known(rng):
    y, known = rng.normal(size=12), np.arange(12) % 3 == 0

    def model():
        rate = sample("rate", dist.LogNormal())
        with plate("rows", 12):
            z = label("z", dist.Bernoulli(0.5))
            numpyro.factor("seen", jnp.where(known & (z == 0), -jnp.inf, 0))
            sample("y", dist.Normal(0, sample("scale", dist.Exponential(rate + z))), obs=y)

    # Reading a model also compares its density with NumPyro's own.
    structure = structure_of(model)
    assert (structure.units.count, structure.local_sites) == (12, ["scale"])
    values = run(structure.probe.model.program, structure.probe.position.astype(np.float32))[
        "values"
    ]
    odds = (1 + 1 / values["rate"]) * np.exp(-values["scale"])
    np.testing.assert_allclose(values["z_probs"][:, 1], np.where(known, 1, odds / (1 + odds)), 1e-4)


def test_a_label_with_no_finite_support_is_refused():
    def model(y):
        sample("y", dist.Normal(sample("k", dist.Poisson(sample("a", dist.Exponential())))), obs=y)

    with pytest.raises(mgp.ModelError, match="'k' is a discrete latent whose values cannot"):
        mgp.Bayes(model).run(KEY, np.arange(5.0))


@pytest.mark.slow
def test_all_four_posteriors_are_those_of_the_mixture_written_by_hand(rng):
    y = 3.0 * (rng.random(300) < 0.3) + rng.standard_t(8, 300)
    ours, theirs = (
        mgp.compare(model, functional=mgp.functionals.mean()).run(KEY, y)
        for model in (mixture, summed_by_hand)
    )
    assert ours["bMGP"].posterior.attrs["engine"] == "Parametric"
    with pytest.raises(mgp.ModelError, match="'z', a discrete latent"):
        mgp.predict(KEY, mixture, ours["Bayes"], y)
    for method, name in product(("Bayes", "BayesBag"), ("share", "loc", "mean")):
        assert_same_law(batches(ours[method], name), batches(theirs[method], name))
    # Score steps start at the observed information here, as the posterior does.
    for method, twin in (("MGP", "Bayes"), ("bMGP", "BayesBag")):
        loc = draws(theirs[twin], "loc")
        assert_moments(batches(ours[method], "loc"), loc.mean(0), loc.var(0), slack=0.2)
