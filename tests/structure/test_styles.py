"""Models as people write them, against NumPyro on physically resampled data."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import zoo
from helpers import KEY, assert_moments, batches, least_squares, structure_of
from numpyro.infer import NUTS
from numpyro.infer.util import potential_energy

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric
from numpyro_mgp.engines.parametric.likelihood import read_outcomes
from numpyro_mgp.structure.density import Densities

QUICK = {"xla_backend_optimization_level": 0}


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.MODELS)
def test_weights_equal_duplicated_rows(name):
    make, *data = zoo.MODELS[name]
    structure = structure_of(*make(*data))
    units, traced = structure.units, structure.probe.model
    assert (units.kind, units.count) == ("rows", zoo.SEEN.sum() if name == "mask" else zoo.N)
    assert not structure.series and not structure.local_sites

    rng = np.random.default_rng(0)
    counts = rng.multinomial(units.count, np.ones(units.count) / units.count).astype(float)
    rows = np.repeat(np.arange(zoo.N), units.to_rows(counts).astype(int))
    # A data frame of series runs in NumPyro only as the arrays that it holds.
    make = zoo.direct(zoo.no_plate) if name in ("dict", "frame of series") else make
    model, *args = make(*(x[rows] for x in data))
    density = Densities.create(structure.probe, structure)(counts)

    def both(position):
        return density(position), -potential_energy(model, args, {}, traced.unravel(position))

    ours, theirs = jax.jit(both, compiler_options=QUICK)(rng.uniform(-0.5, 0.5, traced.size))
    np.testing.assert_allclose(ours, theirs, rtol=2e-5)
    if name in zoo.SIMULABLE:
        assert list(read_outcomes(structure, "")) == list(structure.rows.sites)


def sandwich(model, args, fit, names):
    """The Laplace and sandwich covariances of two scalar sites, from NumPyro's own terms."""
    centre = {
        k: jnp.asarray(fit.posterior[k].mean(("chain", "draw")).values)
        for k in fit.posterior.data_vars
    }
    flat, unravel = jax.flatten_util.ravel_pytree(
        jax.jit(lambda: numpyro.infer.util.unconstrain_fn(model, args, {}, centre))()
    )

    def rows(position):
        values = numpyro.infer.util.constrain_fn(model, args, {}, unravel(position))
        terms = numpyro.infer.log_likelihood(model, values, *args, batch_ndims=0)
        return sum(x.reshape(zoo.N, -1).sum(1) for x in terms.values())

    def derivatives(position):
        energy = jax.hessian(lambda x: potential_energy(model, args, {}, unravel(x)))
        return energy(position), jax.jacfwd(rows)(position)

    hessian, scores = jax.jit(derivatives, compiler_options=QUICK)(flat)
    bread = np.linalg.inv(hessian)
    index = [int(unravel(jnp.arange(len(flat), dtype=float))[name]) for name in names]
    return np.diag(bread)[index], np.diag(bread @ scores.T @ scores @ bread)[index]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multivariate", "two sites", "binomial"])
def test_all_four_posteriors_have_laplace_or_sandwich_errors(name):
    make, *data = zoo.MODELS[name]
    model, *args = make(*data)
    fits = mgp.compare(model).run(KEY, *args)
    assert fits["MGP"].posterior.attrs["engine"] == "Parametric"
    laplace, robust = sandwich(model, args, fits["MGP"], ["a", "b"])
    for method, fit in fits.items():
        variance = laplace + robust * (method in ("BayesBag", "bMGP"))
        values = np.concatenate([batches(fit, "a"), batches(fit, "b")], -1)
        # First-order theory, which is off by a few times p / n.
        assert_moments(values, variance=variance, slack=0.15)


@pytest.mark.slow
def test_preprocessing_and_masked_nan_inside_the_model():
    def model(x, y):
        standard = (x - jnp.nanmean(x)) / jnp.nanstd(x)
        zoo.masked(standard, y)

    x, y = (np.where(zoo.SEEN, 50 + 10 * zoo.X, np.nan), np.where(zoo.SEEN, zoo.Y, np.nan))
    fits = mgp.compare(model).run(KEY, x, y)
    x, y = x[zoo.SEEN], y[zoo.SEEN]
    beta, classical, robust = least_squares(np.column_stack([x**0, (x - x.mean()) / x.std()]), y)
    for method in ("BayesBag", "bMGP"):
        assert fits[method].posterior.attrs["num_units"] == zoo.SEEN.sum()
        assert_moments(batches(fits[method], "b"), beta[1], (classical + robust)[1, 1], slack=0.08)


@pytest.mark.parametrize("name", zoo.NOT_SIMULABLE)
def test_likelihoods_that_cannot_be_simulated_are_refused_where_they_must_be(name):
    make, *data = zoo.MODELS[name]
    model, *args = make(*data)
    cause = "factor|censored|scale"
    if name in ("censored", "factor"):
        with pytest.raises(mgp.ModelError, match="factor"):
            mgp.MGP(Parametric(model)).run(KEY, *args)
    finite = {"horizon": 10, "tail": False}  # whose rows would need censoring or weights
    with pytest.raises(mgp.ModelError, match=cause):
        mgp.MGP(mgp.engines.PosteriorPredictive(model), mgp.functionals.mean(), **finite).run(
            KEY, *args
        )


def test_compare_falls_back_and_says_so():
    _, *data = zoo.MODELS["censored"]
    fits = mgp.compare(zoo.censored).run(KEY, *data)
    attrs = fits["bMGP"].posterior.attrs
    assert (attrs["method"], attrs["engine"]) == ("bMGP", "PosteriorPredictive")
    assert "survival" in attrs["engine_reason"]
    laplace, robust = sandwich(zoo.censored, data, fits["Bayes"], ["b"])
    assert_moments(batches(fits["bMGP"], "b"), variance=laplace + robust, slack=0.1)


def two_samples(first, second):
    mu = numpyro.sample("mu", dist.Normal(0, 100).expand([2]))
    numpyro.sample("first", dist.Normal(mu[0], 1), obs=first)
    numpyro.sample("second", dist.Normal(mu[1], 1), obs=second)


@pytest.mark.slow
def test_separate_samples_are_strata():
    first, second = 2 * zoo.X[:15], 3 * zoo.X[15:]
    variance = [(1 + x.var()) / len(x) for x in (first, second)]
    for method in (NUTS(two_samples), mgp.MGP(Parametric(two_samples))):
        fit = mgp.bag(method).run(KEY, first, second)
        assert fit.posterior.attrs["num_strata"] == 2
        assert_moments(batches(fit, "mu"), [first.mean(), second.mean()], variance)


def test_describe_and_overruling_it():
    found = mgp.describe(zoo.priors_as_sites, zoo.X, zoo.Y)
    assert (found.unit, found.n, found.data_sites) == ("rows", zoo.N, ("y",))
    assert found.prior_sites == ("ridge", "centres", "soft", "pseudo", "again")
    assert (found.local_sites, found.global_sites) == ((), ("b", "sigma"))
    assert "data sites    y" in str(found)

    method = mgp.bag(NUTS(two_samples), data_sites=["second"])
    assert mgp.describe(method, zoo.X[:15], zoo.X[15:]).prior_sites == ("first",)
    method = mgp.bag(NUTS(zoo.rows_last), data_sites={"y": 0})
    assert mgp.describe(method, zoo.X, zoo.PAIR).n == 2


def test_rows_written_in_a_loop_and_rows_split_by_censoring():
    def loop(y):
        mu = numpyro.sample("mu", dist.Normal(0, 1))
        for i, value in enumerate(y):
            numpyro.sample(f"y{i}", dist.Normal(mu, 1), obs=value)

    def split(event, time):
        rate = numpyro.sample("rate", dist.HalfNormal(1))
        numpyro.sample("events", dist.Exponential(rate), obs=time[event])
        numpyro.factor("censored", -rate * time[~event])

    assert mgp.describe(loop, zoo.Y[:6]).n == 6
    for time in (zoo.TIME, np.minimum(zoo.TIME, 1.5)):
        found = mgp.describe(split, zoo.EVENT, time)
        assert (found.n, found.num_strata) == (zoo.N, 1)
