"""Small versions of the scripts in examples/paper, against the published figures."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import KEY, Z, assert_moments, batches

ROOT = Path(__file__).parents[1]
CYCLONES = ROOT.parent / "shared" / "data" / "cyclones.csv"


def script(name):
    return runpy.run_path(str(ROOT / "examples" / "paper" / f"{name}.py"))


def agrees(ours, count, published, published_count=200):
    pooled = (ours * count + published * published_count) / (count + published_count)
    error = np.sqrt(pooled * (1 - pooled) * (1 / count + 1 / published_count))
    return abs(ours - published) < Z * error


@pytest.mark.slow
def test_table_1():
    count, published = 1000, {"MGP": 0.790, "bMGP": 0.970}
    table = script("gaussian_mean")["study"](KEY, "gamma", 100, count)
    for method in published:
        ours = table["coverage"][method]
        assert [name for name in published if agrees(ours, count, published[name])] == [method]


@pytest.mark.slow
def test_table_2():
    table = script("sparse_regression")["study"](KEY, "linear", "ridge", 4, 200, 8)
    table = table.xs("active", axis=1, level="set")
    published = {"MGP": (0.785, 0.724), "bMGP": (0.924, 2.844), "BayesBag": (0.924, 2.84)}
    for method, figures in published.items():
        for name, figure in zip(["coverage", "length"], figures, strict=True):
            assert abs(table[name][method] - figure) < Z * table[f"{name}_se"][method] * 1.1**0.5


@pytest.mark.slow
def test_table_5_and_the_default_start():
    table = script("quantiles")["study"](KEY, "gamma", 100, 60, ["QMP", "default"]).loc["Q[0.75]"]
    assert abs(table["bias"]["QMP"] + 1.346 - 1.40 - 0.24) < Z * table["bias_se"]["QMP"] * 1.3**0.5
    assert abs(table["bias"]["default"]) < Z * table["bias_se"]["default"]


@pytest.mark.parametrize("separator", [",", " ", "\t", ";"])
def test_basin_na_is_the_north_atlantic(separator, tmp_path):
    rows = [["Basin", "Year", "WmaxST"], ['"NA"', "1981", "40.5"], ["EP", "1982", "NA"]]
    (tmp_path / "storms.txt").write_text("\n".join(map(separator.join, rows)))
    year, wind = script("cyclones")["load"](tmp_path / "storms.txt")
    assert (year["Year"].tolist(), wind.tolist()) == ([1981], [40.5])


@pytest.mark.skipif(not CYCLONES.exists(), reason="the cyclone data are not distributed")
def test_cyclones():
    example = script("cyclones")
    fits = example["analyse"](KEY, *example["load"](CYCLONES))
    # The slopes at levels 0.5 and 0.9. The published SDs rest on 10,000 draws too.
    slopes = batches(fits["QMP"], "beta")[..., [1, 5]]
    assert_moments(slopes, variance=np.array([0.288, 0.171]) ** 2, slack=Z * (2 / 10_000) ** 0.5)
