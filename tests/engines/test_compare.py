"""What `compare` shares between its methods, and what it does when one fails."""

from dataclasses import replace

import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_same_fit, draws
from numpyro import sample
from numpyro.infer import NUTS

import numpyro_mgp as mgp
from numpyro_mgp.engines import GaussianMean, Parametric
from numpyro_mgp.engines.parametric.starts import Starts
from numpyro_mgp.fitting import bound_model
from numpyro_mgp.mcmc.pilot import PilotRun
from numpyro_mgp.model import start

Y = np.linspace(0.1, 3, 40)


def location(y):
    sample("y", dist.Normal(sample("mu", dist.Normal(0, 100)), 1), obs=y)


class Broken(GaussianMean):
    def tail(self, rng_key, state, future):
        raise RuntimeError("out of order")


def test_a_failure_loses_no_finished_fit_and_is_never_silent():
    with pytest.warns(mgp.ReliabilityWarning, match="left out.*RuntimeError: out of order") as seen:
        fits = mgp.compare(location, Broken(), num_bags=20).run(KEY, Y)
    assert list(fits) == ["Bayes", "BayesBag"]
    assert [str(warning.message).split()[0] for warning in seen] == ["bMGP", "MGP"]


def test_an_unforeseen_error_of_the_default_engine_falls_back_with_a_warning(monkeypatch):
    monkeypatch.setattr(Parametric, "bind", lambda *_: 1 / 0)
    with pytest.warns(mgp.ReliabilityWarning, match="is a copy of Bayes"):
        fits = mgp.compare(location, num_bags=20).run(KEY, Y)
    for copy, original in (("MGP", "Bayes"), ("bMGP", "BayesBag")):
        attrs = fits[copy].posterior.attrs
        assert (attrs["method"], attrs["engine"]) == (copy, "PosteriorPredictive")
        assert "ZeroDivisionError" in attrs["engine_reason"]
        np.testing.assert_array_equal(draws(fits[copy], "mu"), draws(fits[original], "mu"))


def test_an_engine_with_no_model_is_spared_the_options_of_one():
    fits = mgp.compare(location, GaussianMean(), num_bags=20, data_sites=["y"]).run(KEY, Y)
    assert fits["bMGP"].posterior.attrs["engine"] == "GaussianMean"


@pytest.mark.slow
def test_a_family_that_cannot_be_simulated_here_falls_back():
    def truncated(y):
        base = dist.StudentT(4.0, sample("mu", dist.Normal(1, 1)), 1.0)
        sample("y", dist.TruncatedDistribution(base, low=0.0), obs=y)

    fits = mgp.compare(truncated, num_bags=8).run(KEY, Y)
    assert "cannot be simulated" in fits["MGP"].posterior.attrs["engine_reason"]


@pytest.mark.slow
def test_an_outcome_that_is_also_a_regressor_falls_back():
    def instrumental(z, outcomes):
        first, effect = sample("first", dist.Normal(0, 10)), sample("effect", dist.Normal(0, 10))
        means = first * z[:, None] * np.array([1, 0]) + effect * outcomes[:, :1] * np.array([0, 1])
        root = sample("root", dist.LKJCholesky(2))
        sample("y", dist.MultivariateNormal(means, scale_tril=root), obs=outcomes)

    rng = np.random.default_rng(0)
    z, noise = rng.normal(size=1000), rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 1000)
    x = 0.5 * z + noise[:, 0]
    outcomes = np.column_stack([x, x + noise[:, 1]])
    with pytest.raises(mgp.ModelError, match=r"(?i)site .y."):
        mgp.MGP(Parametric(instrumental)).run(KEY, z, outcomes)
    fits = mgp.compare(instrumental, num_bags=20).run(KEY, z, outcomes)
    np.testing.assert_array_equal(draws(fits["MGP"], "effect"), draws(fits["Bayes"], "effect"))


@pytest.mark.slow
def test_compare_reads_and_fits_once_and_gives_what_each_method_gives_alone(monkeypatch):
    calls, kernel = [], NUTS(location)
    steps = [(start, "trace_call"), (bound_model, "find_structure")]
    for owner, name in [*steps, (PilotRun, "start"), (Starts, "centre")]:

        def counted(*args, name=name, step=getattr(owner, name)):  # noqa: B008
            calls.append(name)
            return step(*args)

        monkeypatch.setattr(owner, name, counted)
    fits = mgp.compare(kernel, num_bags=20).run(KEY, Y)
    assert calls == ["trace_call", "find_structure", "start", "centre"]
    bayes, martingale = mgp.Bayes(kernel, num_samples=100), mgp.MGP(Parametric(kernel))
    alone = bayes, mgp.bag(bayes, 20), replace(martingale, num_samples=100), mgp.bag(martingale, 20)
    for fit, method in zip(fits.values(), alone, strict=True):
        assert_same_fit(fit, method.run(KEY, Y))
