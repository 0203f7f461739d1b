"""Any name or label either works to the end, or is refused before sampling."""

import datetime

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from helpers import KEY, draws, regression, regression_data

import numpyro_mgp as mgp
from numpyro_mgp.engines import GaussianMean, Parametric
from numpyro_mgp.fits.inference_data import to_inference_data
from numpyro_mgp.jobs import Job
from numpyro_mgp.jobs.draws import Draws
from numpyro_mgp.mcmc.nuts import NutsSampler

DAYS = pd.date_range("2020-01-01", periods=2)
LABELS = {
    "keys": ({"a": 1, "b": 2}.keys(), "b"),
    "values": ({"a": 1, "b": 2}.values(), "2"),
    "intervals": (pd.interval_range(0, 2), "(1, 2]"),
    "cut": (pd.cut([0.5, 1.5], [0, 1, 2]), "(1, 2]"),
    "periods": (DAYS.to_period("D"), "2020-01-02"),
    "days": (DAYS.as_unit("ns"), "2020-01-02T00:00:00.000000000"),
    "time zone": (DAYS.tz_localize("UTC"), "2020-01-02 00:00:00+00:00"),
    "zoned series": (pd.Series(DAYS.tz_localize("UTC")), "2020-01-02 00:00:00+00:00"),
    "dates": ([datetime.date(2020, 1, day) for day in (1, 2)], "2020-01-02"),
    "categorical": (pd.Categorical(["z", "b"]), "b"),
    "categorical numbers": (pd.CategoricalIndex([7, 3]), "3"),
    "nullable": (pd.array([7, 3], "Int64"), "3"),
    "multi-index": (pd.MultiIndex.from_tuples([("a", 1), ("b", 2)]), "b, 2"),
    "tuples": ([("a", 1), ("b", 2)], "b, 2"),
    "mixed": ([None, "b"], "b"),
    "booleans": ([False, True], "True"),
    "bytes": (np.array([b"a", b"b"]), "b"),
    "polars": (pl.Series(["a", "b"], dtype=pl.Categorical), "b"),
}


def labelled(coords, dims, shape=(2,)):
    values = np.random.default_rng(0).normal(size=(40, *shape))
    return to_inference_data(
        Draws({"b": values, "a": values.reshape(40, -1)[:, -1]}), 2, coords, dims
    )


def saved(fit, folder):
    fit.to_netcdf(path := str(folder / "fit.nc"))
    return az.from_netcdf(path)


@pytest.mark.parametrize("kind", LABELS)
def test_labels_of_any_type_are_saved_shown_and_selected(kind, tmp_path):
    labels, last = LABELS[kind]
    fit = labelled({"k": labels}, {"b": ["k"]})
    for each in fit, saved(fit, tmp_path):
        table = mgp.summary(each, coords={"k": list(labels)[1]}).loc["posterior"]
        assert list(table.index) == [f"b[{last}]", "a"]
        assert table["mean"].iloc[0] == pytest.approx(table["mean"]["a"])
    assert len(mgp.summary(fit, "b", coords={"k": labels})) == 2
    assert mgp.plot_intervals(fit, f"b[{last}]").axes[0].get_title() == f"b[{last}]"
    plt.close("all")


@pytest.mark.parametrize("dim", ["b", "a", "chain", "draw"])
def test_a_dimension_whose_name_is_taken_keeps_its_labels(dim, tmp_path):
    fit = saved(labelled({dim: ["x", "y"]}, {"b": [dim]}), tmp_path)
    assert list(mgp.summary(fit).loc["posterior"].index) == ["b[x]", "b[y]", "a"]
    assert list(fit.posterior["chain"].values) == [0, 1]


def test_repeated_dimensions_and_labels_hide_no_entry():
    fit = labelled({"k": ["x", "x"]}, {"b": ["k", "k"]}, (2, 2))
    table = mgp.summary(fit, "b").loc["posterior"]
    assert table.index[1] == "b[x #0, x #1]"
    np.testing.assert_allclose(table["mean"], draws(fit, "b").mean(0).ravel())


def football(y=None):
    draw = numpyro.sample("draw", dist.Normal(0, 10))
    with numpyro.plate("match", 200):
        numpyro.sample("chain", dist.Normal(numpyro.deterministic("step", draw), 1), obs=y)


def test_sites_named_as_arviz_names_its_dimensions(tmp_path):
    y = np.random.default_rng(0).normal(5, size=200)
    method = mgp.MGP(Parametric(football), log_likelihood=True, num_samples=200)
    fit = saved(mgp.bag(method, 40).run(KEY, y), tmp_path)
    assert list(mgp.calibration(fit, "draw").index) == ["draw_"]
    assert list(mgp.summary(mgp.tighten(fit, "draw"), "draw").index.unique(1)) == ["draw_"]
    outcomes = mgp.predict(KEY, football, fit).posterior_predictive["chain_"]
    assert abs(outcomes.mean() - draws(fit, "draw_").mean()) < 4.4 / 200
    assert method.run(KEY, y).log_likelihood["chain_"].shape == (4, 50, 200)


def test_a_variable_named_step_has_paths():
    values = np.random.default_rng(0).normal(size=(8, 3))
    recorded = Draws({"step": values[:, -1]}, paths={"step": values}, coords={"step": [0, 1, 2]})
    figure = mgp.plot_paths(to_inference_data(recorded, 2, None, None))
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), values[0])
    plt.close("all")


@pytest.mark.parametrize(
    ("coords", "message"),
    [
        ({"coefficient": ["a"]}, "length 1"),
        ({"row": range(3)}, "length 3"),
        ({"coefficient": {"a", "b"}}, "set"),
        ({"coefficient": iter("ab")}, "flat list"),
        ({"coefficient": np.eye(2)}, "flat list"),
        (["a", "b"], "dicts"),
    ],
)
def test_bad_labels_are_refused_before_sampling(coords, message, monkeypatch):
    monkeypatch.setattr(Job, "map", lambda *_, **__: pytest.fail("sampled"))
    monkeypatch.setattr(NutsSampler, "positions", lambda *_: pytest.fail("sampled"))
    X, y = regression_data()
    for method in mgp.Bayes, mgp.bag, mgp.compare, mgp.Sandwich, mgp.GPC:
        with pytest.raises(mgp.DataError, match=message):
            method(regression, coords=coords).run(KEY, X, y)


def test_an_engines_bad_labels_are_refused_before_sampling(monkeypatch):
    monkeypatch.setattr(Job, "map", lambda *_, **__: pytest.fail("sampled"))
    method = mgp.MGP(GaussianMean(), coords={"row": ["a"]}, dims={"y": ["row"]})
    with pytest.raises(mgp.DataError, match="length 1"):
        method.run(KEY, np.arange(9.0))


def test_sites_that_would_be_saved_under_one_name_are_refused():
    with pytest.raises(mgp.DataError, match="Rename one"):
        to_inference_data(Draws({"a/b": np.zeros(4), "a.b": np.ones(4)}), 1, None, None)
