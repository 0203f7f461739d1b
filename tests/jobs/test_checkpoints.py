"""Runs that stop and resume, and fits that are extended."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from helpers import KEY, assert_same_fit, regression, regression_data
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpyro.infer import NUTS

import numpyro_mgp as mgp
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.engines import GaussianMean, Parametric
from numpyro_mgp.jobs import checkpoint
from numpyro_mgp.jobs.identity import digest, split_programs
from numpyro_mgp.mcmc import chain

X, Y = regression_data(200)
MEAN = mgp.MGP(GaussianMean())
PARAMETRIC = mgp.MGP(Parametric(regression))

# Dies as its sixth file is about to take its name.
KILLED = """
import os, pathlib, signal, sys
from helpers import KEY, regression, regression_data
from numpyro.infer import NUTS
import numpyro_mgp as mgp

def replace(path, target, real=pathlib.Path.replace):
    if len(list(target.parent.glob("*.nc"))) >= 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(path, target)

pathlib.Path.replace = replace
method = mgp.bag(NUTS(regression), 24, checkpoint=sys.argv[1], chunk_size=4)
method.run(KEY, *regression_data(200))
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_fit(tmp_path, monkeypatch):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path], env=environment)
    assert killed.returncode == -signal.SIGKILL
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.nc")}
    assert len(saved) == 5
    for path in saved:
        assert xr.load_dataset(path, engine="h5netcdf").attrs["format_version"] == 1

    method = mgp.bag(NUTS(regression), 24, checkpoint=tmp_path, chunk_size=6)
    resumed, whole = method.run(KEY, X, Y), mgp.bag(NUTS(regression), 24).run(KEY, X, Y)
    assert_same_fit(resumed, whole)
    assert resumed.posterior.attrs == whole.posterior.attrs
    assert all(path.stat().st_mtime_ns == time for path, time in saved.items())
    assert len(list(tmp_path.glob("*.bags-*.nc"))) == 3 + 2

    monkeypatch.setattr(chain, "call_compiled", None)  # nothing is left to sample
    assert_same_fit(method.run(KEY, X.tolist(), y=pd.Series(Y)), whole)


@given(
    arrays(
        st.sampled_from([bool, np.int32, np.float32, float]), array_shapes(min_dims=0, min_side=0)
    )
)
def test_a_file_returns_what_was_written(tmp_path_factory, array):
    store = checkpoint.Checkpoint(tmp_path_factory.mktemp("files"), {})
    tree = {"a/b": {"array": array, "none": None}, "text": np.array(["x", "yz"]), "number": 0.1}
    store.write("tree", "all", tree)
    np.testing.assert_equal(store.read("tree"), [tree])
    assert store.read("tree")[0]["a/b"]["array"].dtype == array.dtype


def test_a_checkpoint_serves_more_bags_or_fewer(tmp_path):
    method = mgp.MGP(Parametric(regression), mgp.functionals.mean())
    for count in 8, 12, 4:
        fit = mgp.bag(method, count, checkpoint=str(tmp_path / "new" / "folder")).run(KEY, X, Y)
        assert_same_fit(fit, mgp.bag(method, count).run(KEY, X, Y))


def variant(scale=10, family=dist.Normal, name="sigma"):
    def model(X, y=None):
        with numpyro.plate("coefficient", X.shape[1]):
            beta = numpyro.sample("beta", dist.Normal(0, scale))
        sigma = numpyro.sample(name, dist.HalfNormal(10))
        with numpyro.plate("row", X.shape[0]):
            numpyro.sample("y", family(X @ beta, sigma), obs=y)

    return mgp.MGP(Parametric(model))


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    def run(method=PARAMETRIC, key=KEY, y=Y, **options):
        return mgp.bag(method, 8, checkpoint=tmp_path, **options).run(key, X, y)

    assert_same_fit(run(), run(variant(), weights="multinomial", progress_bar=False))
    others = [
        ("key", {"key": jax.random.key(1)}),
        ("data", {"y": Y + 1e-3 * (np.arange(len(Y)) == 77)}),
        ("model", {"method": variant(scale=9)}),
        ("model", {"method": variant(family=dist.Laplace)}),
        ("model", {"method": variant(name="scale")}),
        ("model", {"method": mgp.MGP(Parametric(regression), mgp.functionals.mean())}),
        ("settings", {"method": mgp.MGP(Parametric(regression), horizon=50)}),
        ("settings", {"method": NUTS(regression)}),
        ("settings", {"draws_per_bag": 4}),
        ("settings", {"weights": "dirichlet"}),
        ("settings", {"size": 100}),
        ("units", {"groups": np.arange(len(Y)) // 2}),
    ]
    for cause, changes in others:
        with pytest.raises(mgp.DataError, match=f"differs from this run in its {cause}"):
            run(**changes)


def test_data_that_a_loop_closes_over_is_part_of_a_models_identity():
    def identity(weights):
        def loop(b):
            scaled = jax.jit(lambda x: x * weights)
            return jax.lax.fori_loop(0, 2, lambda _, x: scaled(x), b)

        return digest(split_programs(Program.trace(loop, np.ones(50, np.float32))))

    first = np.linspace(1, 2, 50, dtype=np.float32)
    assert identity(first) == identity(first.copy()) != identity(first + (np.arange(50) == 25))


def test_an_engine_or_a_kernel_with_other_options_is_refused(tmp_path):
    mgp.bag(MEAN, 8, checkpoint=tmp_path / "engine").run(KEY, Y)
    with pytest.raises(mgp.DataError, match="settings"):
        mgp.bag(mgp.MGP(GaussianMean(0.5)), 8, checkpoint=tmp_path / "engine").run(KEY, Y)
    mgp.compare(regression, num_bags=4, checkpoint=tmp_path).run(KEY, X, Y)
    with pytest.raises(mgp.DataError, match="settings"):
        kernel = NUTS(regression, target_accept_prob=0.9)
        mgp.compare(kernel, num_bags=4, checkpoint=tmp_path).run(KEY, X, Y)


def test_a_damaged_or_newer_file_is_named(tmp_path, monkeypatch):
    method = mgp.bag(MEAN, 8, checkpoint=tmp_path)
    fit, path = method.run(KEY, Y), next(tmp_path.glob("*.bags-*.nc"))
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(mgp.DataError, match=path.name):
        method.run(KEY, Y)
    path.unlink()
    assert_same_fit(method.run(KEY, Y), fit)
    with pytest.raises(mgp.DataError, match="Pass a folder"):
        mgp.bag(MEAN, 8, checkpoint=path).run(KEY, Y)
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 0)
    with pytest.raises(mgp.DataError, match="format version 1"):
        method.run(KEY, Y)


def test_a_resumed_run_repeats_the_warnings_of_its_first_stage(tmp_path):
    def mirrored(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("root", dist.Normal(0, 3)) ** 2, 1), obs=y)

    for _ in range(2):
        with pytest.warns(mgp.ReliabilityWarning, match="several modes"):
            mgp.bag(mgp.MGP(Parametric(mirrored)), 4, checkpoint=tmp_path).run(KEY, Y + 3)


def test_a_study_resumes_and_refuses_other_data(tmp_path):
    calls = []

    def study(count, sd=1, **options):
        def simulate(key):
            calls.append(key)
            return (sd * jax.random.normal(key, (30,)),), {}, {"mean": 0.0}

        return mgp.coverage(KEY, {"MGP": MEAN}, simulate, count, **options).drop(columns="seconds")

    study(4, checkpoint=tmp_path)
    calls.clear()
    resumed = study(7, checkpoint=tmp_path)
    assert len(calls) == 1 + 3  # the first is repeated as a check
    pd.testing.assert_frame_equal(resumed, study(7))
    with pytest.raises(mgp.DataError, match="simulated data"):
        study(7, sd=2, checkpoint=tmp_path)


@pytest.mark.parametrize("method", [PARAMETRIC, regression, NUTS(regression)], ids=type)
def test_an_extended_fit_is_the_longer_run(method, tmp_path):
    def bagged(count):
        return mgp.bag(method, count, log_likelihood=True, coords={"coefficient": ["a", "b"]})

    bagged(10).run(KEY, X, Y).to_netcdf(tmp_path / "fit.nc")
    extended = bagged(24).extend(az.from_netcdf(tmp_path / "fit.nc"), X, Y)
    whole = bagged(24).run(KEY, X, Y)
    for fit in extended, whole:
        fit["sample_stats"].data_vars.get("audited", xr.DataArray(0)).values[...] = 0
    assert_same_fit(extended, whole)
    assert extended.posterior.attrs["num_bags"] == 24 and extended.posterior.sizes["chain"] == 4
    for name in "elpd", "ess", "num_draws":
        np.testing.assert_allclose(extended["out_of_bag"][name], whole["out_of_bag"][name], 1e-3)


@pytest.mark.slow
def test_only_a_whole_fit_of_the_same_run_is_extended():
    method = mgp.MGP(GaussianMean(), mgp.functionals.quantile(0.5), horizon=9, record_paths=True)
    fit, longer = mgp.bag(method, 8).run(KEY, Y), mgp.bag(method, 12)
    np.testing.assert_allclose(
        longer.extend(fit, Y)["paths"]["mean"], longer.run(KEY, Y)["paths"]["mean"]
    )
    for message, call in {
        "in its data": lambda: longer.extend(fit, Y[::-1]),
        "larger total": lambda: mgp.bag(method, 8).extend(fit, Y),
        "thinned": lambda: longer.extend(fit.isel(draw=slice(5)), Y),
        "no record": lambda: longer.extend(method.run(KEY, Y), Y),
    }.items():
        with pytest.raises(mgp.DataError, match=message):
            call()
