"""The sampler that a bare model gets: exact where it runs, and not fooled where it should not."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, Z, assert_moments, assert_same_fit, batches, draws
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import factor, sample
from numpyro.infer import NUTS
from scipy import stats

import numpyro_mgp as mgp
from numpyro_mgp.mcmc.nuts import NutsSampler
from numpyro_mgp.mcmc.shortcut import bag_proposals, shortcut_sampler, survey
from numpyro_mgp.mcmc.shortcut.metropolis import sticking, walk
from numpyro_mgp.resampling.bags import Bags

SHORTCUT = "independence Metropolis"


class HandedOverError(Exception):
    pass


def run_or_none(method, *args):
    """The shortcut's fit, or None if it calls on NUTS, which is then not compiled."""

    def stop(*_):
        raise HandedOverError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NutsSampler, "by_kernel", stop)
        try:
            return method.run(KEY, *args)
        except HandedOverError:
            return None


def flat_regression(X, y):
    beta = sample("beta", dist.Normal(0, 1e8).expand([X.shape[1]]))
    sample("y", dist.Normal(X @ beta, sample("sigma", dist.LogNormal(0, 1e3))), obs=y)


def design(n=60, p=4):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])
    return X, X.sum(1) + rng.normal(size=n) * (0.5 + np.abs(X[:, 1]))


def normal_scores(beta, sigma, X, y, weights):
    """Draws through the exact marginal laws of a weighted regression, and then the Normal's."""
    covariance, freedom = np.linalg.inv(X.T * weights @ X), weights.sum() - X.shape[1]
    estimate = covariance @ (X.T * weights) @ y
    squares = weights @ (y - X @ estimate) ** 2
    t = (beta - estimate) / np.sqrt(np.diag(covariance) * squares / freedom)
    levels = stats.t.cdf(t, freedom), stats.chi2.sf(squares / sigma**2, freedom)
    return stats.norm.ppf(np.concatenate(levels, -1))


@pytest.fixture
def counts(monkeypatch):
    """The last weights that each bag was given."""
    seen, make = {}, Bags.__getitem__

    def record(bags, index):
        seen[index] = make(bags, index)
        return seen[index]

    monkeypatch.setattr(Bags, "__getitem__", record)
    return seen


def assert_each_bag_is_exact(fit, X, y, counts):
    by_bag = zip(batches(fit, "beta"), batches(fit, "sigma"), strict=True)
    scores = np.array([normal_scores(*own, X, y, counts[i]) for i, own in enumerate(by_bag)])
    zeros = np.zeros(scores.shape[2])
    assert_moments(scores, zeros, zeros + 1)
    assert_moments(scores[:, :1], zeros, zeros + 1)  # which the start would pull on most
    return scores


def raw_units(X, y):
    return X * [1, 9, 1e4, 1] + [0, 2000, 5e4, 0], 300 + 50 * y


def gross_outlier(X, y):
    return X, y + 500 * (np.arange(len(y)) == 0)


def rare_level(X, y):
    return np.column_stack([X[:, :-1], np.arange(len(y)) < 14]), y


@pytest.mark.slow
@pytest.mark.parametrize("change", [lambda *data: data, raw_units, gross_outlier, rare_level])
def test_each_bag_has_its_exact_posterior_and_shows_its_variance(change, counts):
    X, y = change(*design())
    fit = mgp.bag(flat_regression, 800, weights="multinomial").run(KEY, X, y)
    assert fit.posterior.attrs["sampler"] == SHORTCUT
    scores = assert_each_bag_is_exact(fit, X, y, counts)
    far = (scores[:, 3:] - scores[:, :-3]) / np.sqrt(2)  # the contrasts that `Spread` reads
    assert_moments(far, variance=np.ones(5))


@pytest.mark.slow
def test_one_direction_of_many_that_widens_in_a_bag_is_found(counts):
    X, y = design(3000, 25)
    X[:, -1] = np.arange(len(y)) < 12
    fit = mgp.bag(flat_regression, 800, weights="multinomial").run(KEY, X, y)
    assert fit.posterior.attrs["sampler"] == SHORTCUT
    rows = np.array([counts[bag][:12].sum() for bag in range(800)])
    has_own = fit.sample_stats["readapted"].values.reshape(800, 5)[:, 0]
    # The curvature along the rare level is in proportion to its rows.
    assert (rows < 6).any() and has_own[rows < 6].all()
    assert has_own[rows == 12].mean() < 0.5
    assert_each_bag_is_exact(fit, X, y, counts)


def test_chains_that_stick_more_than_planned_are_handed_over(monkeypatch):
    def too_narrow(densities):
        found = survey.survey(densities)
        return found | {"root": found["root"] / 3}

    monkeypatch.setattr(shortcut_sampler, "survey", too_narrow)
    assert run_or_none(mgp.Bayes(flat_regression), *design()) is None


def test_the_posterior_is_exact_and_its_density_is_recorded():
    X, y = design()
    fit = mgp.Bayes(flat_regression, num_samples=20_000).run(KEY, X, y)
    assert fit.posterior.attrs["sampler"] == SHORTCUT and not fit.sample_stats["n_steps"].any()
    scores = normal_scores(batches(fit, "beta"), batches(fit, "sigma"), X, y, np.ones(len(y)))
    assert_moments(scores, np.zeros(5), np.ones(5))
    assert_moments(1.0 * (np.abs(scores) > stats.norm.isf(0.005)), np.full(5, 0.01))
    beta, sigma = draws(fit, "beta"), draws(fit, "sigma")[:, None]
    terms = stats.norm.logpdf(y, beta @ X.T, sigma), stats.norm.logpdf(beta, 0, 1e8)
    lp = np.hstack([*terms, stats.norm.logpdf(np.log(sigma), 0, 1e3)]).sum(1)
    np.testing.assert_allclose(fit.sample_stats["lp"].values.ravel(), lp, 1e-5)


def test_chunks_and_checkpoints_change_no_draw(tmp_path, monkeypatch):
    data, method = design(), mgp.bag(flat_regression, 60, chunk_size=25, checkpoint=tmp_path)
    whole = mgp.bag(flat_regression, 60).run(KEY, *data)
    assert_same_fit(method.run(KEY, *data), whole)
    monkeypatch.setattr(bag_proposals, "Surface", None)  # nothing is left to compute
    monkeypatch.setattr(survey, "Surface", None)
    resumed = method.run(KEY, *data)
    assert_same_fit(resumed, whole)
    assert resumed.posterior.attrs == whole.posterior.attrs


@pytest.mark.slow
def test_nuts_takes_the_bags_that_fail_and_a_kernel_takes_all(counts, monkeypatch):
    X, y = design()

    def failing_a_few(frames, rngs, fit=bag_proposals._own_proposals):
        frames, thinning = fit(frames, rngs)
        return frames, thinning * (frames.rows >= 4)

    monkeypatch.setattr(bag_proposals, "_own_proposals", failing_a_few)
    fit = mgp.bag(flat_regression, weights="multinomial").run(KEY, X, y)
    by_nuts = fit.sample_stats["n_steps"].values.reshape(400, 5).all(1)
    assert fit.posterior.attrs["sampler"] == f"{SHORTCUT}, NUTS"
    assert fit.posterior.attrs["sampler_reason"].startswith(f"{by_nuts.sum()} of 400 bags")
    assert_each_bag_is_exact(fit, X, y, counts)

    monkeypatch.setattr(bag_proposals, "_MAX_TAIL", 0)
    fit, kernel = (mgp.bag(x, 40).run(KEY, X, y) for x in (flat_regression, NUTS(flat_regression)))
    assert fit.posterior.attrs["sampler"] == kernel.posterior.attrs["sampler"] == "NUTS"
    assert "sampler_reason" not in kernel.posterior.attrs
    assert_same_fit(fit, kernel)


def two_parts(share, centres, scales):
    """The posterior is this mixture of Normals, which the two rows of data leave alone."""
    theta = sample("theta", dist.Normal(0, 1e6))
    factor("mixture", jnp.logaddexp(*(dist.Normal(centres, scales).log_prob(theta) + share)))
    sample("y", dist.Normal(theta, 1e6), obs=np.zeros(2))


def mixture_fit(share, centres, scales):
    arrays = np.log([1 - share, share]), np.array(centres, float), np.array(scales, float)
    return run_or_none(mgp.Bayes(two_parts, num_samples=10_000), *arrays)


@pytest.mark.parametrize(
    "parts",
    [
        (0.002, [0, 0], [1, 100]),
        (0.05, [-40, 40], [1, 1]),
        (0.05, [1, -1], [0.01, 0.03]),
        (0.5, [100, 200], [1, 1]),
        (0.1, [30, 37], [1, 0.3]),
    ],
    ids=["heavy tail", "mirrored mode", "sharp modes", "mode beyond", "narrow neighbour"],
)
def test_mass_that_the_proposal_would_miss_is_found(parts):
    assert mixture_fit(*parts) is None


@settings(max_examples=20)
@given(st.floats(0.01, 0.5), st.floats(0, 4), st.floats(0.2, 4))
def test_a_skewed_or_heavy_posterior_is_exact_or_handed_over(share, shift, scale):
    if (fit := mixture_fit(share, [0, shift], [1, scale])) is not None:
        mean = share * shift
        variance = 1 - share + share * (scale**2 + shift**2) - mean**2
        assert_moments(batches(fit, "theta"), mean, variance)


def test_a_mildly_skewed_posterior_is_not_handed_over():
    assert mixture_fit(0.2, [0, 1], [1, 1.3]) is not None


def near_separation():
    def model(x, y):
        sample("y", dist.Bernoulli(logits=sample("b", dist.Cauchy(0, 2.5)) * x), obs=y)

    x = np.linspace(-2, 2, 40)
    return model, x, (x > 0) | (np.arange(40) == 19)


def funnel():
    def model(y):
        effects = sample("effects", dist.Normal(0, sample("tau", dist.HalfNormal(5))).expand([8]))
        sample("y", dist.Normal(effects, 1), obs=y)

    return model, np.linspace(-3, 3, 8)


def funnel_in_one_site():
    def model(y):
        x = sample("x", dist.Normal(0, 3).expand([4]))
        sample("y", dist.Normal(x[1:], jnp.exp(x[0] / 2)), obs=y)

    return model, np.zeros(3)


def as_many_parameters_as_rows():
    return flat_regression, *design(12, 10)


@pytest.mark.parametrize(
    "problem", [near_separation, funnel, funnel_in_one_site, as_many_parameters_as_rows]
)
def test_a_posterior_that_is_far_from_gaussian_is_handed_over(problem):
    model, *data = problem()
    assert run_or_none(mgp.Bayes(model), *data) is None


@given(st.floats(0.1, 1.5), st.integers(1, 4))
def test_sticking_is_the_chance_that_a_chain_has_not_moved(spread, lag):
    rng = np.random.default_rng(0)
    log_weights = spread * rng.uniform(-2, 2, 20_001)
    held = np.array(walk(log_weights, rng))
    stuck = (held[lag:] == held[:-lag])[-19_000:].reshape(100, -1).mean(1)
    expected = sticking(log_weights[None], np.array([lag]))[0, 0]
    assert abs(stuck.mean() - expected) < Z * np.sqrt((stuck.var() + expected / 190) / 100)
