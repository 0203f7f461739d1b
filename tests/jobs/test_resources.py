"""Memory and compilation over many runs and processes."""

import gc
import os
import subprocess
import sys
import threading
import tracemalloc
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import KEY, regression, regression_data

import numpyro_mgp as mgp
from numpyro_mgp.engines import GaussianMean, Parametric

CACHED = """
import sys, jax
from helpers import KEY, regression, regression_data
import numpyro_mgp as mgp

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
mgp.compare(regression, num_bags=4).run(KEY, *regression_data(50, int(sys.argv[1])))
print(*(sum(event.endswith(x) for event in events) for x in ("cache_hits", "cache_misses")))
"""


@pytest.mark.slow
def test_the_persistent_cache_serves_another_process_and_other_data(tmp_path):
    def run(seed):
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "PYTHONHASHSEED": seed,
            "PYTHONPATH": str(Path(__file__).parents[1]),
        }
        output = subprocess.check_output([sys.executable, "-c", CACHED, seed], env=environment)
        return list(map(int, output.split()))

    (_, compiled), second = run("1"), run("2")
    assert compiled > 3 and second == [compiled, 0]


@pytest.mark.slow
def test_memory_does_not_grow_with_bags_times_rows():
    y, peaks = np.random.default_rng(0).normal(size=1_000_000), []
    for count in 16, 80:
        tracemalloc.start()
        mgp.bag(mgp.MGP(GaussianMean()), count, chunk_size=count).run(KEY, y)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # Holding the further bags' weights would take 64 times the data.
    assert peaks[1] - peaks[0] < 32 * y.nbytes


@pytest.mark.slow
def test_runs_leave_nothing_behind():
    def held_after(seeds):
        for seed in seeds:
            mgp.bag(mgp.MGP(Parametric(regression)), 4).run(KEY, *regression_data(200, seed))
        gc.collect()
        # JAX itself keeps a dead weak reference to some finished traces.
        objects = sum(type(x) is not weakref.ReferenceType for x in gc.get_objects())
        return np.array([len(jax.live_arrays()), threading.active_count(), objects])

    before = held_after(range(5))
    np.testing.assert_array_less(held_after(range(5, 35)) - before, [1, 1, 30])
