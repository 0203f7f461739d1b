"""Refuse an interval for whatever rests on a single cluster."""

from dataclasses import replace

import numpy as np
import xarray as xr

from numpyro_mgp.compute.batching import chunk_size
from numpyro_mgp.errors import warn
from numpyro_mgp.fits.basis import Basis
from numpyro_mgp.fits.scalars import in_brief
from numpyro_mgp.fits.uncertainty import is_lone
from numpyro_mgp.jobs.draws import Draws
from numpyro_mgp.resampling.jackknife import Jackknife


def withhold(draws: Draws) -> Draws:
    """With NaN for those entries, since one cluster cannot show how clusters vary.

    That leaves alone a single outcome, whose noise the model states, and fixed effects, which
    are meant to describe their own cluster.
    """
    if "jackknife" not in draws.tables:
        return draws
    table = {name: values for name, (_, values) in draws.tables["jackknife"].items()}
    jackknife, attrs = Jackknife.from_table(table), draws.attrs
    if not jackknife.singled.any() or attrs["num_outcomes"] <= attrs["num_units"]:
        return draws
    basis = Basis(xr.Dataset(), table["x"].astype(float), table["axes"])
    posterior, labels, step = dict(draws.posterior), [], chunk_size(16 * len(basis.x))
    for name, values in draws.posterior.items():
        if values.dtype.kind != "f" or draws.variable_attrs.get(name, {}).get("role") == "local":
            continue
        rows = values.reshape(len(values), -1).T
        blocks = np.split(np.nan_to_num(rows), range(step, len(rows), step))
        u = np.concatenate([basis.entries(block).u for block in blocks])
        flags = is_lone(np.sum(u @ jackknife.singled * u, 1), np.sum(u**2, 1)).reshape(
            values.shape[1:]
        )
        posterior[name] = np.where(flags, np.nan, values)
        labels += [name] if flags.all() else [f"{name}{at.tolist()}" for at in np.argwhere(flags)]
    if not labels:
        return draws
    note = (
        f"The draws of {in_brief(labels)} are NaN. They rest on one of the {attrs['unit']}, whose "
        "own noise no method can tell from the effect. For an interval that trusts a model of "
        "that noise, use `Bayes` with a random effect."
    )
    warn(note)
    return replace(draws, posterior=posterior).with_attrs(withheld=note)
