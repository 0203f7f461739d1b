"""Time each job in a new process, so that its first call pays for all its compilation.

A job is a function that prepares a call, and the number of repeat calls to take the median
of. The call takes a seed and returns draws of one scalar, by which answers are compared.
Imports and preparation are not timed.
"""

import json
import os
import resource
import subprocess
import sys
import time

import numpy as np


def measure(prepare, repeats):
    call, times = prepare(), []
    for seed in range(1 + repeats):
        start = time.perf_counter()
        draws = np.asarray(call(seed))
        times.append(time.perf_counter() - start)
    return {
        "first": times[0],
        "repeat": float(np.median(times[1:])),
        "GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        "mean": float(draws.mean()),
        "sd": float(draws.std()),
    }


def run(jobs):
    """Print a table, and return the first and the repeat times by job."""
    if name := os.environ.get("BENCHMARK_JOB"):
        print(json.dumps(measure(*jobs[name])))
        sys.exit()
    results = {}
    print(f"{'':28}{'first s':>9}{'repeat s':>9}{'peak GB':>9}{'mean':>9}{'sd':>9}")
    for name in jobs:
        environment = {**os.environ, "BENCHMARK_JOB": name}
        output = subprocess.check_output([sys.executable, *sys.argv], env=environment)
        results[name] = json.loads(output)
        print(f"{name:28}" + "".join(f"{x:9.3f}" for x in results[name].values()), flush=True)
    return ({k: r[call] for k, r in results.items()} for call in ("first", "repeat"))


def ratio(label, baseline, ours):
    print(f"{label:52}{baseline / ours:7.1f} times as fast")
