"""A model computes on lists and pandas objects what it does in NumPyro, or else as on arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer.util import log_density

import numpyro_mgp as mgp
from numpyro_mgp.data.call import Call, like
from numpyro_mgp.model.start import read_model

N = 12
X, Y = np.random.default_rng(0).normal(size=(2, N))
GROUP, U = np.arange(N) % 4, np.array([0.3, -1.0, 2.0, 0.9])
PERMUTED = pd.Series(U, index=[2, 0, 3, 1])


def regress(covariate, y):
    b = numpyro.sample("b", dist.Normal(0, 3))
    numpyro.sample("y", dist.Normal(b * covariate, 1), obs=y)


def assert_covariate(expected, model, *args):
    probe = read_model(Call(model, args, {}))
    (b,), terms = probe.position, probe.split(probe.values)["y"]
    np.testing.assert_allclose(terms, -((Y - b * expected) ** 2 + np.log(2 * np.pi)) / 2, 1e-4)


@pytest.mark.parametrize("hold", [np.asarray, list, pd.Series, pl.Series])
def test_a_list_of_settings_stays_a_list_whatever_holds_the_rows(hold):
    def model(x, powers, y):
        basis = jnp.stack([x**k for k in [0] + powers], -1)  # noqa: RUF005
        beta = numpyro.sample("beta", dist.Normal(0, 3).expand([basis.shape[1]]))
        numpyro.sample("y", dist.Normal(basis @ beta, 1), obs=y)

    probe = read_model(Call(model, (hold(X), [1, 2], hold(Y)), {}))
    expected, _ = log_density(model, (X, [1, 2], Y), {}, {"beta": probe.position})
    assert probe.model.size == 3
    np.testing.assert_allclose(probe.values.sum(), expected, 1e-5)


@pytest.mark.parametrize("finish", [jnp.asarray, lambda x: x], ids=["runs in NumPyro", "does not"])
@pytest.mark.parametrize("hold", [np.asarray, list, pd.Series])
def test_a_series_is_indexed_by_its_labels(finish, hold):
    def model(u, g, y):
        regress(finish(u[g]), y)

    assert_covariate(PERMUTED.loc[GROUP].to_numpy(), model, PERMUTED, hold(GROUP), hold(Y))


@pytest.mark.parametrize(("arm", "treated"), [((GROUP % 2).tolist(), 1), (["c", "t"] * 6, "t")])
def test_a_list_that_is_compared_with_a_value_is_an_array(arm, treated):
    assert_covariate(GROUP % 2, lambda a, y: regress(jnp.where(a == treated, 1, 0), y), arm, Y)


def test_only_what_must_be_is_converted():
    def model(data, y):
        regress(data["level"].cat.codes.to_numpy() * np.array(data["w"]) + 2 * data["x"], y)

    data = {"x": list(X), "level": pd.Series(GROUP, dtype="category"), "w": [3.0]}
    assert_covariate(3 * GROUP + 2 * X, model, data, pd.Series(Y))


def test_a_dict_keeps_its_order():
    def model(columns, y):
        first, second = columns.values()
        regress(first[jnp.arange(N)] - second, y)

    assert_covariate(X - GROUP, model, {"z": X, "a": GROUP}, Y)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
def test_a_frame_that_becomes_columns_keeps_its_length(make):
    def model(frame):
        regress(frame["x"] / len(frame), frame["y"])

    assert_covariate(X / N, model, make({"x": X, "y": Y}))


def test_a_masked_array_has_nan_under_its_mask():
    def model(y):
        b = numpyro.sample("b", dist.Normal(0, 1))
        with numpyro.handlers.mask(mask=~np.isnan(y)):
            numpyro.sample("y", dist.Normal(b, 1), obs=y)

    probe = read_model(Call(model, (np.ma.masked_array(Y, GROUP == 0),), {}))
    np.testing.assert_array_equal(probe.split(probe.values)["y"] == 0, GROUP == 0)


def test_duplicate_column_names():
    frame = pd.DataFrame(np.column_stack([X, GROUP]), columns=["x", "x"])
    assert_covariate(X + 2 * GROUP, lambda f, y: regress(jnp.dot(f, np.arange(1, 3)), y), frame, Y)


SHUFFLED = pd.Series(X, index=np.roll(np.arange(N), 5))


@pytest.mark.parametrize(
    ("covariate", "value", "message"),
    [
        (lambda x: x - x[0], SHUFFLED, "labels are not its positions"),
        (lambda x: x[0] - x[1], (SHUFFLED, pd.Series(X)), "different orders"),
        (lambda x: (x - x.mean()) @ jnp.ones(2), pd.DataFrame({"a": X, "b": GROUP}), "axis="),
    ],
)
def test_a_conversion_that_would_change_the_result_is_refused(covariate, value, message):
    with pytest.raises(mgp.DataError, match=message):
        read_model(Call(lambda x, y: regress(covariate(x), y), (value, Y), {}))


def test_labels_do_no_harm_where_nothing_looks_them_up():
    assert_covariate(X - X.mean(), lambda x, y: regress(x - x.mean(), y), SHUFFLED, pd.Series(Y))


def test_the_given_call_is_kept_untouched():
    x, y = list(X), pd.Series(Y)
    model = read_model(Call(regress, (x,), {"y": y})).model
    assert model.given.args[0] is x and model.given.kwargs["y"] is y


def test_an_array_that_is_changed_in_place_is_read_again():
    x = X.copy()
    held = jax.make_jaxpr(lambda b: b * x)(1.0)  # keeps JAX's copy of it alive
    assert_covariate(X, regress, x, Y)
    x *= 2
    assert_covariate(2 * X, regress, x, Y)
    assert held.consts


@given(st.sampled_from([np.asarray, list, pd.Series, pl.Series]), st.floats(-5, 5))
def test_a_scalar_fills_what_it_replaces(hold, value):
    new = like(old := hold(X), value)
    assert type(new) is type(old)
    np.testing.assert_array_equal(new, np.full(N, value))
