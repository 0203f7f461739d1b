"""Label draws as the installed ArviZ's InferenceData."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from typing import Any, TypeAlias

import arviz as az
import numpy as np
import xarray as xr
from numpyro.infer import MCMC

from numpyro_mgp.data import fingerprint
from numpyro_mgp.data.record import record
from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.labels import Axis, Coords, Dims, Labeller, as_text, mismatch
from numpyro_mgp.jobs.draws import SAMPLE_DIMS, Draws, saved_name
from numpyro_mgp.jobs.sampler import Sampler
from numpyro_mgp.model.finished_run import finished_run
from numpyro_mgp.model.site_tables import plate_names
from numpyro_mgp.model.sites import is_latent, run_model

__all__ = [
    "Coords",
    "Dims",
    "Fit",
    "as_fit",
    "check_labels",
    "from_groups",
    "group_of",
    "is_fit",
    "to_inference_data",
]

# An `xarray.DataTree` under ArviZ 1.x, and an `arviz.InferenceData` under 0.23.
Fit: TypeAlias = Any

FORMAT_VERSION = 1
_GROUPS = "posterior", "sample_stats", "log_likelihood", "observed_data", "paths"


def to_inference_data(
    draws: Draws, num_chains: int, coords: Coords | None, dims: Dims | None, main: str = "posterior"
) -> Fit:
    """``main`` names the group for ``draws.posterior``, which may hold predictions."""
    labeller = Labeller.create(draws, coords, dims)
    num_chains = draws.attrs.get("num_chains", num_chains)  # those of a user's own run
    library = {
        "inference_library": "numpyro_mgp",
        "inference_library_version": version("numpyro_mgp"),
        "format_version": FORMAT_VERSION,
    }
    groups = {
        name: _dataset(draws, name, labeller, num_chains).assign_attrs(library)
        for name in _GROUPS
        if getattr(draws, name)
    }
    groups = {main: groups.pop("posterior").assign_attrs(draws.attrs), **groups}
    tables = {**draws.tables, "constant_data": draws.constant_data}
    return from_groups(groups | {k: xr.Dataset(x, attrs=library) for k, x in tables.items() if x})


def _dataset(draws: Draws, group: str, labeller: Labeller, num_chains: int) -> xr.Dataset:
    variables, labels = {}, dict[str, np.ndarray | range]()
    for name, array in getattr(draws, group).items():
        lead = []
        if group != "observed_data":
            array = array.reshape(num_chains, len(array) // num_chains, *array.shape[1:])
            lead = list(map(labeller.sample_axis, SAMPLE_DIMS, array.shape))
        if group == "paths":
            lead.append(Axis(_step_dim(draws, labeller), np.asarray(draws.coords["step"])))
        axes = labeller.axes(name, array.shape[len(lead) :])
        if group == "log_likelihood" and (kept := draws.unmasked.get(name)) is not None:
            dim = labeller.spare(f"{saved_name(name)}_unmasked")
            array, axes = array[:, :, kept], [Axis(dim, _labels_at(axes, kept))]
        for dim, own in lead + axes:
            if len(known := labels.setdefault(dim, own)) != len(own):
                raise mismatch(dim, len(known), len(own), name)
        attrs = draws.variable_attrs.get(name) if group == "posterior" else None
        variables[saved_name(name)] = [axis.dim for axis in lead + axes], array, attrs
    return xr.Dataset(variables, labels)


def _step_dim(draws: Draws, labeller: Labeller) -> str:
    dims = {axis.dim for k, x in draws.paths.items() for axis in labeller.axes(k, x.shape[2:])}
    return labeller.spare("step_" if "step" in dims else "step")


def _labels_at(axes: list[Axis], kept: np.ndarray) -> np.ndarray:
    """Those of the kept entries, which need not fill a rectangle, along one axis."""
    each = [np.asarray(x.labels)[at] for x, at in zip(axes, np.nonzero(kept), strict=True)]
    return each[0] if len(each) == 1 else np.array(list(map(as_text, zip(*each, strict=True))))


def from_groups(groups: Mapping[str, xr.Dataset]) -> Fit:
    """An ``xarray.DataTree`` under ArviZ 1.x, and ``arviz.InferenceData`` before it."""
    if az.__version__.startswith("0."):
        return az.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)


def is_fit(value: object) -> bool:
    return isinstance(value, MCMC) or (not isinstance(value, dict) and hasattr(value, "posterior"))


def as_fit(fit: Fit | MCMC) -> Fit:
    """A finished ``MCMC`` as this library's own ordinary posterior, whatever its kernel."""
    if not isinstance(fit, MCMC):
        return fit
    if (finished := finished_run(fit)) is None:
        raise DataError("This `MCMC` has no draws. Call its `run` first.")
    is_double = any(x.dtype == np.float64 for x in finished.draws.values())
    attrs = {"method": "Bayes", "precision": "float64" if is_double else "float32"}
    draws = Draws(finished.draws, finished.stats, attrs=attrs)
    if call := finished.call:
        first = {name: x[0] for name, x in finished.draws.items()}
        trace = run_model(call, lambda msg: first.get(msg["name"]) if is_latent(msg) else None, 0)
        plates, observed = {}, {}
        for name, msg in trace.items():
            if msg["type"] in ("sample", "deterministic"):
                event_dim = msg["fn"].event_dim if msg["type"] == "sample" else 0
                plates[name] = plate_names(msg, np.ndim(msg["value"]) - event_dim)
            if msg.get("is_observed") and np.size(msg["value"]):  # a `factor` has no value
                observed[name] = np.asarray(msg["value"])
        draws = replace(draws, observed_data=observed, plates=plates, constant_data=record(call))
        draws = draws.with_attrs(inputs=fingerprint.to_attr(call))
    return to_inference_data(draws, finished.num_chains, None, None)


def check_labels(sampler: Sampler, coords: Coords | None, dims: Dims | None) -> None:
    """Refuse, before any sampling, names and labels that its draws could not be given."""
    outline = sampler.outline
    labeller = Labeller.create(outline, coords, dims)
    for group in _GROUPS:
        _dataset(outline, group, labeller, 1)


def group_of(fit: Fit, name: str = "posterior") -> xr.Dataset:
    group = as_fit(fit)[name]
    return group.to_dataset() if isinstance(group, xr.DataTree) else group
