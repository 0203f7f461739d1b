import datetime
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import xarray as xr

from numpyro_mgp.data.call import Call
from numpyro_mgp.data.columns import columns_of, with_columns
from numpyro_mgp.data.record import read_record, record


@dataclass(frozen=True)
class Holder:
    x: np.ndarray


def saved(tmp_path, value, params=None):
    """The argument after a trip through netCDF, and the record."""
    call = Call(lambda value: None, (value,), {})
    xr.Dataset(record(call, params)).to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    found = read_record(xr.load_dataset(tmp_path / "fit.nc", engine="h5netcdf"))
    assert list(found.columns) == list(columns_of(call))
    return with_columns(call, found.columns).args[0], found


def test_a_pandas_frame_survives_netcdf(tmp_path):
    times = pd.date_range("2020-03-01", periods=3, freq="20D")
    frame = pd.DataFrame(
        {
            "a/b": [1.5, np.nan, 3],
            "a b": [True, False, True],
            7: np.array([1, 2, 2**40]),
            "text": ["é\0", None, "\ud800"],
            "level": pd.Categorical(["b", None, "a"], ["c", "b", "a"], ordered=True),
            "day": times,
            "zone": times.tz_localize("Europe/London"),
            "month": times.to_period("M"),
        },
        pd.MultiIndex.from_arrays([[3, 1, 2], list("xyz")], names=["id", "visit"]),
    )
    pd.testing.assert_frame_equal(saved(tmp_path, frame)[0], frame)
    twins = frame.reset_index(drop=True).iloc[:, [0, 0, 1]]
    pd.testing.assert_frame_equal(saved(tmp_path, twins)[0], twins)


def test_a_polars_frame_survives_netcdf(tmp_path):
    level = pl.Series(["b", None, "a"], dtype=pl.Enum(["c", "b", "a"]))
    day = [datetime.date(2020, 1, k) for k in (1, 2, 3)]
    frame = pl.DataFrame({"x": [1.5, None, 3], "text": ["u", None, "v"], "day": day, "g": level})
    polars.testing.assert_frame_equal(saved(tmp_path, frame)[0], frame)


def test_nested_arguments_and_params_survive_netcdf(tmp_path):
    plain = {"n": 3, "powers": [1, 2], "pair": (0.5, 2.0), "name": "text", "nothing": None}
    value = plain | {"parts": [jnp.ones(2), Holder(np.eye(2))], "s": pd.Series([4, 5], [9, 8])}
    found, kept = saved(tmp_path, value, {"net$params": {"b": np.zeros(2), "a": np.ones(1)}})
    assert {key: found[key] for key in plain} == plain
    assert isinstance(found["parts"][0], jnp.ndarray)
    np.testing.assert_array_equal(found["parts"][1].x, np.eye(2))
    pd.testing.assert_series_equal(found["s"], value["s"])
    assert [x.tolist() for x in kept.params["net$params"].values()] == [[1], [0, 0]]
