"""Where warnings point, and what progress bars write."""

import time

import numpy as np
import pytest
from helpers import KEY

import numpyro_mgp as mgp
from numpyro_mgp.compute.runtime import parallel_map, progress
from numpyro_mgp.engines import GaussianMean
from numpyro_mgp.errors import collected_warnings, warn


class Unsettled(GaussianMean):
    def sample_stats(self, state):
        return {"converged": False}


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(mgp.ReliabilityWarning, match="settled") as caught:
        mgp.bag(mgp.MGP(Unsettled()), 8).run(KEY, np.arange(9.0))
    assert caught.pop(mgp.ReliabilityWarning).filename == __file__


def test_warnings_from_threads_reach_the_caller():
    with pytest.warns(mgp.ReliabilityWarning) as caught:
        parallel_map(warn, "abc")
    assert [(str(x.message), x.filename) for x in caught] == [(x, __file__) for x in "abc"]
    with collected_warnings() as held:
        parallel_map(warn, "abc")
    assert held == list("abc")


@pytest.mark.parametrize(("show", "states"), [(None, 0), (True, 2)])
def test_a_log_gets_no_more_than_the_start_and_the_end_of_a_short_bar(show, states, capsys):
    for _ in progress(range(15), "Bags", 15, show):
        time.sleep(0.15 if show is None else 0.03)
    assert capsys.readouterr().err.count("Bags") == states
