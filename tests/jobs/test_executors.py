"""Draws are the same wherever their bags run."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import jax
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from helpers import KEY, assert_same_fit, regression, regression_data
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer import NUTS

import numpyro_mgp as mgp
from numpyro_mgp.engines import GaussianMean, Parametric
from numpyro_mgp.jobs import Tasks

X, Y = regression_data(200)
MEAN = mgp.MGP(GaussianMean())
LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}


def from_notebook(source, **names):
    """What a notebook defines belongs to a `__main__` that no worker can import."""
    namespace = {"__name__": "__main__", **names}
    exec(source, namespace)
    return namespace


MODEL = from_notebook(
    """
import numpyro, numpyro.distributions as dist
def model(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, SCALE).expand([2]).to_event(1))
    numpyro.sample("y", dist.Normal(X @ beta, numpyro.sample("sigma", dist.HalfNormal(5))), obs=y)
""",
    SCALE=10.0,
)["model"]

# Leaves a file for each process that reads it, and kills that process if it finds a fuse.
ENGINE = """
import os, signal
from numpyro_mgp.engines import GaussianMean
class Watched(GaussianMean):
    def prepare(self, y):
        with open(FOLDER / f"read-{os.getpid()}", "a") as file:
            file.write("x")
        return super().prepare(y)
    def init(self, rng_key, data, weights):
        if os.getpid() != DRIVER and weights.max() > 1:
            for fuse in FOLDER.glob("fuse*"):
                try:
                    fuse.unlink()
                except FileNotFoundError:
                    continue
                os.kill(os.getpid(), signal.SIGKILL)
        return super().init(rng_key, data, weights)
"""


def watched(folder):
    return mgp.MGP(from_notebook(ENGINE, FOLDER=folder, DRIVER=os.getpid())["Watched"]())


@pytest.fixture(scope="module")
def client():
    with LocalCluster(n_workers=2, threads_per_worker=2, **LOCAL) as cluster:  # noqa: SIM117
        with Client(cluster) as client:
            yield client


@given(st.integers(1, 70), st.integers(1, 9), st.none() | st.integers(1, 80))
def test_every_item_runs_once_and_comes_back_in_order(count, batch_size, chunk_size):
    batches = []

    def stage(subject, context):
        return lambda items: batches.append(items) or {"x": subject * np.array(items) + context}

    result = Tasks(False, chunk_size).map("", stage, 2, 1, range(5, 5 + count), batch_size)
    assert result["x"].tolist() == [2 * i + 1 for i in range(5, 5 + count)]
    assert sum(map(len, batches)) == count and max(map(len, batches)) <= batch_size


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [MODEL, NUTS(MODEL), mgp.MGP(Parametric(MODEL), mgp.functionals.mean())], ids=type
)
def test_draws_do_not_depend_on_the_executor_or_the_chunks(client, method, tmp_path):
    here = mgp.bag(method, 24).run(KEY, X, y=Y)
    assert_same_fit(here, mgp.bag(method, 24, chunk_size=1).run(KEY, X, y=Y))
    remote = mgp.bag(method, 24, executor=client, chunk_size=5, checkpoint=tmp_path)
    assert_same_fit(here, remote.run(KEY, X, y=Y))
    with ThreadPoolExecutor(3) as pool:
        assert_same_fit(here, mgp.bag(method, 24, executor=pool).run(KEY, X, y=Y))


def test_each_worker_reads_the_data_once(client, tmp_path):
    mgp.bag(watched(tmp_path), 64, executor=client, chunk_size=1).run(KEY, Y)
    reads = [path.read_text() for path in tmp_path.glob("read-*")]
    assert set(reads) == {"x"} and len(reads) > 1


def test_tasks_do_not_carry_the_data(compilations):
    sizes = []

    class Measured(ThreadPoolExecutor):
        def submit(self, *task):
            sizes.append(len(cloudpickle.dumps(task)))
            return super().submit(*task)

    y = np.random.default_rng(0).normal(size=20_000)
    mgp.bag(MEAN, 40).run(KEY, y)
    compilations.clear()
    with Measured(2) as pool:
        mgp.bag(MEAN, 40, executor=pool, chunk_size=2).run(KEY, y)
    assert len(sizes) == 20 and sum(sizes) < y.nbytes / 4 and not compilations


def test_workers_keep_the_precision_of_the_caller():
    method = mgp.MGP(mgp.engines.BayesianBootstrap(), mgp.functionals.mean())
    with jax.enable_x64(), ThreadPoolExecutor(2) as pool:
        assert_same_fit(*(mgp.bag(method, 8, executor=x).run(KEY, Y) for x in (None, pool)))


def test_a_study_is_the_same_on_a_cluster_and_keeps_its_warnings(client):
    source = """
import jax
from numpyro_mgp.errors import warn
def simulate(key):
    return (jax.random.normal(key, (30,)),), {}, {"mean": 0.0}
class Doubtful:
    def run(self, *args):
        warn("in doubt")
        return METHOD.run(*args)
"""
    names = from_notebook(source, METHOD=MEAN)
    tables = []
    for executor in None, client:
        with pytest.warns(mgp.ReliabilityWarning, match="in doubt") as caught:
            study = {"MGP": names["Doubtful"]()}, names["simulate"], 6
            tables.append(mgp.coverage(KEY, *study, by_replication=True, executor=executor))
        assert len(caught) == 6
    pd.testing.assert_frame_equal(*(table.drop(columns="seconds") for table in tables))


@pytest.mark.slow
def test_a_dask_run_survives_the_death_of_every_worker(client, tmp_path):
    before = set(client.run(os.getpid).values())
    for name in "fuse-1", "fuse-2":
        (tmp_path / name).touch()
    fit = mgp.bag(watched(tmp_path), 32, executor=client).run(KEY, Y)
    assert not list(tmp_path.glob("fuse*")) and set(client.run(os.getpid).values()) != before
    assert_same_fit(fit, mgp.bag(MEAN, 32).run(KEY, Y))


@pytest.mark.slow
def test_an_adaptive_cluster_that_has_no_workers_yet():
    with (
        LocalCluster(n_workers=0, threads_per_worker=1, **LOCAL) as cluster,
        Client(cluster) as client,
    ):
        cluster.adapt(minimum=0, maximum=1)
        fit = mgp.bag(MEAN, 8, executor=client).run(KEY, Y)
    assert_same_fit(fit, mgp.bag(MEAN, 8).run(KEY, Y))


@pytest.mark.slow
def test_a_chunk_that_dask_gives_up_on_runs_in_the_caller(tmp_path):
    (tmp_path / "fuse").touch()
    options = {"n_workers": 2, "threads_per_worker": 1, "scheduler_kwargs": {"allowed_failures": 0}}
    with LocalCluster(**options, **LOCAL) as cluster, Client(cluster) as client:
        client.wait_for_workers(2)
        with pytest.warns(RuntimeWarning, match="worker died") as caught:
            fit = mgp.bag(watched(tmp_path), 8, executor=client).run(KEY, Y)
    assert caught.pop(RuntimeWarning).filename == __file__
    assert_same_fit(fit, mgp.bag(MEAN, 8).run(KEY, Y))


@pytest.mark.slow
def test_a_process_pool_gives_the_same_draws_even_if_it_breaks(tmp_path):
    expected = mgp.bag(MEAN, 32).run(KEY, Y)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        method = mgp.bag(watched(tmp_path), 32, executor=pool)
        assert_same_fit(method.run(KEY, Y), expected)
        assert len(list(tmp_path.glob("read-*"))) == 2
        (tmp_path / "fuse").touch()
        with pytest.warns(RuntimeWarning, match="worker died"):
            assert_same_fit(method.run(KEY, Y), expected)


def test_a_worker_with_another_model_is_refused():
    class Drifting:
        scale = 10.0

        def __call__(self, X, y):
            regression(X * self.scale, y)

        def __getstate__(self):
            return {"scale": 3.0}

    with ThreadPoolExecutor(1) as pool, pytest.raises(mgp.DataError, match="a worker traced"):
        mgp.bag(mgp.MGP(Parametric(Drifting())), 4, executor=pool).run(KEY, X, Y)


def test_what_cannot_run_is_refused():
    with pytest.raises(mgp.DataError, match=r"concurrent\.futures"):
        mgp.bag(MEAN, executor=4)
    with pytest.raises(mgp.DataError, match="spawn"):
        mgp.bag(MEAN, executor=ProcessPoolExecutor(1, multiprocessing.get_context("fork")))
    with pytest.raises(mgp.DataError, match="devices"):
        mgp.bag(MEAN, devices=2)

    class Locked(GaussianMean):
        lock = threading.Lock()

    with ThreadPoolExecutor(1) as pool, pytest.raises(mgp.ModelError, match="cannot be sent"):
        mgp.bag(mgp.MGP(Locked()), executor=pool).run(KEY, Y)


@pytest.mark.slow
def test_several_devices_and_batched_chains_give_the_same_draws():
    script = Path(__file__).with_name("on_devices.py")
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(script.parents[1])}
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
