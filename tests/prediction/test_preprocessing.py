"""New rows get the fitted preprocessing, however it is written, or are refused."""

from types import SimpleNamespace

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from helpers import KEY, Z
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO
from numpyro.infer import MCMC, NUTS
from scipy import sparse, stats
from synthetic import fit_of

import numpyro_mgp as mgp

slow = pytest.mark.slow


def rows(n, seed, shift=0.0, levels="ABC"):
    rng = np.random.default_rng(seed)
    x, w = rng.normal(5 + shift, 1 + shift, (2, n))
    g = np.resize(list(levels), n)
    return pd.DataFrame({"x": x, "w": w, "g": g, "year": 2000 + int(20 * shift) + np.arange(n)})


OLD, NEW = rows(20, 0), rows(4, 1, 1.0, "CB")


def linear_in(features):
    """Almost without noise, so that a prediction shows the features."""

    def model(data, y=None):
        X = features(data)
        X = jnp.column_stack([np.asarray(x) if hasattr(x, "to_numpy") else x for x in X])
        beta = numpyro.sample("beta", dist.Normal(jnp.zeros(X.shape[1]), 10))
        numpyro.sample("y", dist.Normal(X @ beta, 1e-6), obs=y)

    return model


def predicted(features, old, new, width, is_recorded=True):
    """The new rows' features, since draw j has the j-th unit vector for its coefficients."""
    model, y = linear_in(features), np.zeros(20)
    fit = fit_of({"beta": np.eye(width)}, y)
    fit = mgp.record_arguments(fit, model, old, y) if is_recorded else fit
    return mgp.predict(KEY, model, fit, new)["predictions"]["y"].values[0]


def arrays(frame):
    return {name: column.to_numpy() for name, column in frame.items()}


def on_device(frame):
    return {name: jnp.asarray(frame[name].to_numpy()) for name in ("x", "w", "year")}


def polars(frame):
    return pl.DataFrame(frame.to_dict("list"))


def pandas(frame):
    return frame


def z(d, name="x", ddof=0):
    return (d[name] - OLD[name].mean()) / OLD[name].std(ddof=ddof)


def codes(d):
    return [d.g.map({"A": 0, "B": 1, "C": 2})]


def within(d):
    return [d.x - d.g.map(OLD.groupby("g").x.mean())]


def hinges(d):
    return [np.maximum(d.x - knot, 0) for knot in OLD.x.quantile([0.25, 0.5])]


def by_level(x, g):
    code = np.unique(g, return_inverse=True)[1]
    return (np.bincount(code, x) / np.bincount(code))[code]


def standard(X):
    return (X - X.mean(0)) / X.std(0)


def case(name, holder, features, truth, *marks):
    return pytest.param(holder, features, truth, id=name, marks=marks)


# fmt: off
CASES = [
    case("min", arrays, lambda d: [d["year"] - d["year"].min()], lambda d: [d.year - 2000]),
    case("first", arrays, lambda d: [d["year"] - d["year"][0]], lambda d: [d.year - 2000], slow),
    case("last", arrays, lambda d: [d["year"] - d["year"][-1]], lambda d: [d.year - 2019], slow),
    case("last, jax", on_device, lambda d: [d["year"] - d["year"][-1]],
         lambda d: [d.year - 2019], slow),
    case("min-max", arrays, lambda d: [(d["year"] - min(d["year"])) / np.ptp(d["year"])],
         lambda d: [(d.year - 2000) / 19]),
    case("matrix", arrays, lambda d: standard(np.column_stack([d["x"], d["w"]])).T,
         lambda d: [z(d), z(d, "w")], slow),
    case("matrix, jax", arrays, lambda d: standard(jnp.column_stack([d["x"], d["w"]])).T,
         lambda d: [z(d), z(d, "w")]),
    case("series", pandas, lambda d: [standard(d.x)], lambda d: [z(d, ddof=1)]),
    case("frame", pandas, lambda d: standard(d[["x", "w"]]).values.T,
         lambda d: [z(d, ddof=1), z(d, "w", 1)], slow),
    case("len", arrays, lambda d: [d["x"] / len(d["x"])], lambda d: [d.x / 20], slow),
    case("len, jax", on_device, lambda d: [d["x"] / len(d["x"])], lambda d: [d.x / 20], slow),
    case("log ratio", arrays, lambda d: [np.log(d["x"] / d["x"].mean())],
         lambda d: [np.log(d.x / OLD.x.mean())], slow),
    case("knots", arrays,
         lambda d: np.maximum(d["x"][:, None] - np.quantile(d["x"], [0.25, 0.5]), 0).T, hinges),
    case("knots, jax", arrays,
         lambda d: jnp.maximum(d["x"][:, None] - jnp.quantile(d["x"], jnp.array([0.25, 0.5])), 0).T,
         hinges, slow),
    case("knots, pandas", pandas,
         lambda d: [(d.x - knot).clip(lower=0) for knot in d.x.quantile([0.25, 0.5])],
         hinges, slow),
    case("median split", pandas, lambda d: [1.0 * (d.w > np.median(d.w))],
         lambda d: [d.w > OLD.w.median()], slow),
    case("winsorised", pandas, lambda d: [np.minimum(d.x.values, np.percentile(d.x.values, 90))],
         lambda d: [np.minimum(d.x, OLD.x.quantile(0.9))], slow),
    case("scipy", arrays, lambda d: [stats.zscore(d["x"])], lambda d: [z(d)], slow),
    case("scipy, products", arrays,
         lambda d: [stats.zscore(d["x"]) ** 2, stats.zscore(d["x"]) * stats.zscore(d["w"])],
         lambda d: [z(d) ** 2, z(d) * z(d, "w")]),
    case("polars", polars, lambda d: d.select((pl.col("x") - pl.mean("x")) / pl.std("x")),
         lambda d: [z(d, ddof=1)]),
    case("object", lambda d: SimpleNamespace(x=d.x.values), lambda d: [standard(d.x)],
         lambda d: [z(d)], slow),
    case("xarray", lambda d: xr.DataArray(d.x.values, dims="row"), lambda d: [d - d.mean("row")],
         lambda d: [d.x - OLD.x.mean()], slow),
    case("dataset", lambda d: xr.Dataset.from_dataframe(d[["x", "w"]]),
         lambda d: [standard(d["x"].values)], lambda d: [z(d)]),
    case("structured", lambda d: d[["x", "w"]].to_records(index=False),
         lambda d: [standard(d.x)], lambda d: [z(d)]),
    case("big-endian", lambda d: d.x.values.astype(">f8"), lambda d: [standard(d), d],
         lambda d: [z(d), d.x], slow),
    case("cat.codes", pandas, lambda d: [d.g.astype("category").cat.codes], codes),
    case("categorical", lambda d: d.astype({"g": "category"}), lambda d: [d.g.cat.codes],
         codes, slow),
    case("unique", arrays, lambda d: [np.unique(d["g"], return_inverse=True)[1]], codes, slow),
    case("factorize", pandas, lambda d: [pd.factorize(d.g)[0]], codes, slow),
    case("dummies", pandas,
         lambda d: [*pd.get_dummies(d.g, drop_first=True, dtype=float).values.T, standard(d.x)],
         lambda d: [d.g == "B", d.g == "C", z(d, ddof=1)]),
    case("dummies, polars", polars, lambda d: d["g"].to_dummies(),
         lambda d: [d.g == level for level in "ABC"], slow),
    case("within", pandas, lambda d: [d.x - d.groupby("g").x.transform("mean")], within),
    case("within, numpy", arrays, lambda d: [d["x"] - by_level(d["x"], d["g"])], within, slow),
    case("within, polars", polars, lambda d: d.select(pl.col("x") - pl.mean("x").over("g")),
         within, slow),
    case("between", pandas, lambda d: [d.groupby("g").x.transform("mean")],
         lambda d: [d.x - within(d)[0]], slow),
]
# fmt: on


@pytest.mark.slow
@pytest.mark.parametrize(("holder", "features", "truth"), CASES)
def test_new_rows_get_the_fitted_features(holder, features, truth):
    wanted = np.array(truth(NEW), float)
    found = predicted(features, holder(OLD), holder(NEW), len(wanted))
    np.testing.assert_allclose(found, wanted, 1e-4, 1e-4)


@slow
@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize(("holder", "features", "truth"), CASES)
def test_so_do_one_row_and_as_many_as_were_fitted(holder, features, truth, count):
    new = rows(count, 2, 0.5, "CB")
    wanted = np.array(truth(new), float)
    found = predicted(features, holder(OLD), holder(new), len(wanted))
    np.testing.assert_allclose(found, wanted, 1e-4, 1e-4)


@slow
@pytest.mark.filterwarnings("ignore:invalid value")  # the SD of one row is 0
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(("holder", "features", "truth"), CASES)
def test_without_a_record_each_is_refused(holder, features, truth, count):
    with pytest.raises((mgp.ModelError, mgp.DataError), match=r"record_arguments|has shape|NaN"):
        predicted(features, None, holder(NEW[:count]), len(truth(NEW)), is_recorded=False)


@settings(max_examples=5)
@given(st.floats(-100, 100), st.floats(0.01, 100))
def test_any_new_rows_get_the_fitted_scale(centre, spread):
    new = NEW.assign(x=centre + spread * NEW.x)
    found = predicted(lambda d: [stats.zscore(d["x"])], arrays(OLD), arrays(new), 1)
    np.testing.assert_allclose(found, [z(new)], 1e-3, 1e-3)


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_row_wise_model_needs_no_record(is_recorded):
    def features(d):
        return [np.log(d.x), d.g.map({"A": 0, "B": 1, "C": 2}), d.g == "B", d.year - 2000]

    found = predicted(features, OLD, NEW, 4, is_recorded)
    np.testing.assert_allclose(found, np.array(features(NEW), float), 1e-4, 1e-4)


@pytest.mark.parametrize(
    "features",
    [
        lambda d: [d.x.rank()],
        pytest.param(lambda d: [d.year.rank(pct=True)], marks=slow),
        pytest.param(lambda d: [pd.qcut(d.w, 2, labels=False)], marks=slow),
        pytest.param(lambda d: [np.arange(len(d))], marks=slow),
        pytest.param(lambda d: [d.x.cumsum()], marks=slow),
    ],
)
def test_what_has_no_fitted_value_is_refused(features):
    with pytest.raises(mgp.ModelError, match="outside the model"):
        predicted(features, OLD, NEW.assign(w=NEW.w + 3), 1)


@pytest.mark.parametrize(
    ("features", "width"),
    [
        (lambda d: [pd.factorize(d.g)[0]], 1),
        (lambda d: pd.get_dummies(d.g, dtype=float).values.T, 3),
        pytest.param(lambda d: [d.g.astype("category").cat.codes], 1, marks=slow),
    ],
)
@pytest.mark.parametrize("label", ["D", pytest.param("AA", marks=slow)])
def test_an_unknown_level_is_refused(features, width, label):
    with pytest.raises(mgp.DataError, match=f"'{label}'"):
        predicted(features, OLD, NEW.assign(g=["B", "C", label, "B"]), width)


def test_a_series_can_be_continued():
    def features(d):
        return [standard(np.arange(len(d))), d.x.cumsum()]

    longer = pd.concat([OLD, NEW], ignore_index=True)
    wanted = [(np.arange(24) - 9.5) / np.arange(20).std(), longer.x.cumsum()]
    np.testing.assert_allclose(predicted(features, OLD, longer, 2), wanted, 1e-4, 1e-4)


def rescaled(x, y=None):
    """It needs the outcomes even to predict."""
    slope = numpyro.sample("slope", dist.Normal())
    mu = numpyro.deterministic("mu", y.mean() + y.std() * slope * standard(x))
    numpyro.deterministic("total", mu.sum())
    numpyro.sample("y", dist.Normal(mu, 1e-6 * y.std()), obs=y)


def test_the_outcomes_own_statistics_are_held():
    x, y = OLD.x.values, OLD.w.values
    fit = mgp.record_arguments(fit_of({"slope": [2.0]}, y), rescaled, x, y)
    found = mgp.predict(KEY, rescaled, fit, NEW.x.values)["predictions"]
    np.testing.assert_allclose(found["y"][0, 0], y.mean() + 2 * y.std() * z(NEW), 1e-4)
    assert sorted(found.data_vars) == ["mu", "y"]  # the total would be the fitted rows'
    checks = mgp.predict(KEY, rescaled, fit, x)["posterior_predictive"]
    np.testing.assert_allclose(checks["y"][0, 0], y.mean() + 2 * y.std() * z(OLD), 1e-4)


def test_conformal_sets_are_on_the_fitted_scale_of_the_outcome():
    def model(x, y=None):
        slope = numpyro.sample("slope", dist.Normal())
        observed = None if y is None else standard(y)
        numpyro.sample("y", dist.Normal(slope * standard(x), 1), obs=observed)

    held_out, y = rows(19, 3, 1.0), OLD.w.values
    fit = mgp.record_arguments(fit_of({"slope": [0.5] * 4}, standard(y)), model, OLD.x.values, y)
    method = mgp.SplitConformal(model, fit).calibrate(held_out.x.values, held_out.w.values)
    sets, half = method.predict(NEW.x.values), np.sort(abs(z(held_out, "w") - z(held_out) / 2))[17]
    np.testing.assert_allclose(sets.lower, z(NEW) / 2 - half, atol=2e-3)
    np.testing.assert_allclose(sets.upper, z(NEW) / 2 + half, atol=2e-3)


def test_label_shift_sees_a_shift_that_centring_would_hide():
    def model(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) * (x - x.mean())), obs=y)

    rng, n = np.random.default_rng(0), 20_000
    x, source, target = rng.normal(size=(3, n))
    fit = mgp.record_arguments(fit_of({"b": [1.0] * 4}, x), model, x, x)
    shift = mgp.LabelShift(model, fit).calibrate(source, rng.normal(source))
    assert shift.estimate(target + 0.6).beta == pytest.approx(0.6, abs=Z * np.sqrt(4 / n))


def growth(d, y=None):
    group, labels = pd.factorize(d.g)
    slopes = numpyro.sample("slopes", dist.Normal(jnp.zeros(2), 1))
    with numpyro.plate("groups", len(labels)):
        level = numpyro.sample("level", dist.Normal(0, 1))
    X = np.column_stack([standard(d.x), d.w - d.groupby("g").w.transform("mean")])
    numpyro.sample("y", dist.Normal(level[group] + X @ slopes, 0.01), obs=y)


def coded_growth(group, num_groups, size, x, y=None):
    slopes = numpyro.sample("slopes", dist.Normal(jnp.zeros(2), 1))
    with numpyro.plate("groups", num_groups):
        level = numpyro.sample("level", dist.Normal(slopes[1] * (size - size.mean()), 1e-3))
    mu = level[group] + slopes[0] * standard(jnp.asarray(x))
    numpyro.sample("y", dist.Normal(mu, 0.01), obs=y)


def test_new_groups_get_the_fitted_scale_and_their_own_means():
    fit = mgp.record_arguments(fit_of({"slopes": [[1, 2]] * 200}, OLD.x), growth, OLD, OLD.x.values)
    fixed = z(NEW, ddof=1) + 2 * (NEW.w - NEW.groupby("g").w.transform("mean"))
    y = np.array([fixed[0] + 1, np.nan, np.nan, np.nan])
    result = mgp.NewGroups(growth, fit, "groups").predict(KEY, NEW, y)
    level, mean = (result["predictions"][name].values[0] for name in ("level", "y_mean"))
    np.testing.assert_allclose(mean - level[:, [0, 1, 0, 1]], [fixed] * 200, atol=1e-4)
    np.testing.assert_allclose(level[:, 0], 1, atol=Z * 0.01)
    assert level[:, 1].std() == pytest.approx(1, abs=Z / 20)
    np.testing.assert_array_equal(result["predictions_constant_data"]["y_group"], [0, 1, 0, 1])


@pytest.mark.parametrize("count", [2, pytest.param(5, marks=slow)])
def test_new_groups_get_the_fitted_centre_of_their_own_covariate(count):
    old = np.arange(20) % 5, 5, np.arange(5.0), OLD.x.values, OLD.w.values
    fit = mgp.record_arguments(fit_of({"slopes": [[1, 2]] * 4}, OLD.w), coded_growth, *old)
    new, group, size = rows(20, 1, 1.0), np.arange(20) % count, 7.0 + np.arange(count)
    groups = mgp.NewGroups(coded_growth, fit, "groups")
    found = groups.predict(KEY, group, count, size, new.x.values)["predictions"]["y_mean"]
    np.testing.assert_allclose(found[0, 0], 2 * (size[group] - 2) + z(new), atol=Z * 1e-3)


def test_a_saved_fit_forecasts_from_the_fitted_years_and_levels(tmp_path):
    def model(d):
        slope = numpyro.sample("slope", dist.Normal(0, 10))
        codes = d.g.astype("category").cat.codes.values
        level = numpyro.sample("level", dist.Normal(jnp.zeros(codes.max() + 1), 30))
        mu = level[codes] + slope * (d.year - d.year.min()).values
        numpyro.sample("y", dist.Normal(mu, 0.01), obs=d["y"].values if "y" in d else None)

    old = OLD.assign(y=OLD.year - 2000.0 + 10 * codes(OLD)[0])
    mgp.MGP(mgp.engines.Parametric(model)).run(KEY, old).to_netcdf(tmp_path / "fit.nc")
    found = mgp.predict(KEY, model, az.from_netcdf(tmp_path / "fit.nc"), NEW)["predictions"]["y"]
    np.testing.assert_allclose(found.mean(["chain", "draw"]), [40, 31, 42, 33], atol=0.01)


def test_a_model_that_overwrites_its_data_is_refused():
    def features(d):
        d["x"] = standard(d.x)
        return [d.x]

    with pytest.raises(mgp.ModelError, match=r"overwrites `data\.x`"):
        predicted(features, OLD.assign(x=standard(OLD.x)), NEW.copy(), 1)


def test_knots_are_not_taken_for_rows():
    def features(d):
        return [np.maximum(d["x"][:, None] - d["knots"], 0).sum(1)]

    new = {"x": NEW.x.values, "knots": np.arange(4.0)}
    np.testing.assert_allclose(predicted(features, None, new, 1, False), features(new), 1e-4)


@pytest.mark.parametrize("new", [NEW, pytest.param(OLD, marks=slow)])
def test_an_optional_argument_can_be_left_out(new):
    def model(x, offset=None, y=None):
        mu = numpyro.sample("b", dist.Normal()) * standard(x) + (0 if offset is None else offset)
        numpyro.sample("y", dist.Normal(mu, 1e-6), obs=y)

    old = OLD.x.values, OLD.year.values, OLD.w.values
    fit = mgp.record_arguments(fit_of({"b": [1.0]}, OLD.w), model, *old)
    found = mgp.predict(KEY, model, fit, new.x.values)
    found = found["predictions" if "predictions" in found else "posterior_predictive"]["y"]
    np.testing.assert_allclose(found[0, 0], z(new), 1e-4, 1e-4)


@slow
def test_two_samples_of_one_length_keep_their_own_statistics():
    def model(x, w, y=None, v=None):
        slope = numpyro.sample("b", dist.Normal())
        numpyro.sample("y", dist.Normal(slope * standard(x), 1e-6), obs=y)
        numpyro.sample("v", dist.Normal(slope * standard(w), 1e-6), obs=v)

    x, w = OLD.x.values, OLD.w.values
    fit = mgp.record_arguments(fit_of({"b": [1.0]}, x, v=w), model, x, w, x, w)
    found = mgp.predict(KEY, model, fit, NEW.x.values, NEW.w.values[:3])["predictions"]
    np.testing.assert_allclose(found["y"][0, 0], z(NEW), 1e-4, 1e-4)
    np.testing.assert_allclose(found["v"][0, 0], z(NEW, "w")[:3], 1e-4, 1e-4)


SHAPES = {
    "vector": lambda d: d.x.values,
    "column": lambda d: d[["x"]].values,
    "frame": lambda d: d[["x"]],
}


@pytest.mark.parametrize(
    ("old", "new"),
    [("vector", "column"), ("column", "vector"), ("vector", "frame"), ("frame", "column")],
)
def test_one_column_may_come_in_another_shape(old, new):
    found = predicted(lambda d: [standard(np.ravel(d))], SHAPES[old](OLD), SHAPES[new](NEW), 1)
    np.testing.assert_allclose(found, [z(NEW)], 1e-4, 1e-4)


def test_rows_that_cannot_be_laid_beside_the_fitted_ones_are_refused():
    with pytest.raises(mgp.ModelError, match="outside the model"):
        predicted(lambda d: [standard(np.ravel(d))], OLD.x.values, NEW.x.values.reshape(2, 2), 1)


@pytest.mark.parametrize("count", [4, pytest.param(20, marks=slow)])
@pytest.mark.parametrize(
    ("holder", "read"),
    [
        (lambda x: sparse.coo_array(x[:, None]), lambda d: d.toarray()[:, 0]),
        (lambda x: [{"x": v} for v in x.tolist()], lambda d: np.array([r["x"] for r in d])),
        (lambda x: np.split(x, len(x) // 2), np.concatenate),
        pytest.param(lambda x: BCOO.fromdense(x[:, None]), lambda d: d @ jnp.ones(1), marks=slow),
    ],
)
def test_rows_without_columns_are_predicted_only_if_they_are_apart(holder, read, count):
    x = rows(count, 2, 0.5).x.values
    old, new = holder(OLD.x.values), holder(x)
    np.testing.assert_allclose(predicted(lambda d: [read(d) ** 2], old, new, 1), [x**2], 1e-4)
    with pytest.raises(mgp.ModelError, match="outside the model"):
        predicted(lambda d: [standard(read(d))], old, new, 1)


def test_the_fitted_sparse_matrix_is_recognised():
    model, y = linear_in(lambda d: [standard(d.toarray()[:, 0])]), np.zeros(20)
    fit = fit_of({"beta": [[1]]}, y)
    fit = mgp.record_arguments(fit, model, sparse.csr_array(OLD[["x"]].values), y)
    found = mgp.predict(KEY, model, fit, sparse.csr_array(OLD[["x"]].values))
    np.testing.assert_allclose(found["posterior_predictive"]["y"][0, 0], z(OLD), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("cut", "new"), [(np.mean, [14.9, 15.1, 1]), (lambda x: (x.min() + x.max()) / 2, [16.0, 36, 2])]
)
def test_a_cut_point_that_moves_past_no_fitted_row_is_held_or_refused(cut, new):
    old, new = np.r_[np.linspace(0, 10, 10), np.linspace(20, 30, 10)], np.array(new)
    np.testing.assert_allclose(
        predicted(lambda d: [d > cut(d)], old, new, 1), [new > 15], atol=1e-4
    )
    with pytest.raises(mgp.ModelError, match="outside the model"):
        predicted(lambda d: [d > cut(np.asarray(d))], old, new, 1)


def test_a_proportion_can_be_transformed_and_then_scaled():
    def features(p):
        return [stats.zscore(stats.norm.ppf(p))]

    old, new = (stats.norm.cdf(d.x.values / 4) for d in (OLD, NEW))
    np.testing.assert_allclose(predicted(features, old, new, 1), [z(NEW)], 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("new", "message"), [([], "no rows"), (pl.LazyFrame({"x": [1]}), "collect")]
)
def test_what_holds_no_rows_is_refused(new, message):
    with pytest.raises(mgp.DataError, match=message):
        predicted(lambda d: [np.asarray(d)], OLD.x.tolist(), new, 1)


def test_without_a_record_only_the_outcomes_show_that_rows_are_the_fitted_ones():
    model, y = linear_in(lambda x: [standard(x)]), OLD.w.values
    fit = fit_of({"beta": [[1]]}, y)
    found = mgp.predict(KEY, model, fit, OLD.x.values, y)["posterior_predictive"]["y"]
    np.testing.assert_allclose(found[0, 0], z(OLD), 1e-4, 1e-4)
    with pytest.raises(mgp.ModelError, match="record_arguments"):
        mgp.predict(KEY, model, fit, OLD.x.values + 10)


@slow
def test_conformal_sets_take_a_finished_mcmc():
    def model(x, y=None):
        slope = numpyro.sample("b", dist.Normal())
        numpyro.sample("y", dist.Normal(slope * standard(x), 0.01), obs=y)

    mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=100, progress_bar=False)
    mcmc.run(KEY, OLD.x.values, z(OLD).values)
    held_out = rows(19, 3)
    method = mgp.SplitConformal(model, mcmc).calibrate(held_out.x.values, z(held_out).values + 0.1)
    sets = method.predict(NEW.x.values)
    np.testing.assert_allclose((sets.lower + sets.upper) / 2, z(NEW), Z * 0.01, Z * 0.01)
