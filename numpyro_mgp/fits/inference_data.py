"""Label draws as the installed ArviZ's InferenceData."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, TypeAlias

import arviz as az
import numpy as np
import xarray as xr

from numpyro_mgp.errors import DataError
from numpyro_mgp.jobs.draws import Draws, saved_name
from numpyro_mgp.jobs.sampler import Sampler

# An `xarray.DataTree` under ArviZ 1.x, and an `arviz.InferenceData` under 0.23.
Fit: TypeAlias = Any
# ArviZ's labels: each dimension's values, and each variable's dimensions.
Coords: TypeAlias = Mapping[str, Any]
Dims: TypeAlias = Mapping[str, Sequence[str]]

FORMAT_VERSION = 1
_SAMPLE_DIMS = ("chain", "draw")


def to_inference_data(
    draws: Draws,
    num_chains: int,
    coords: Mapping[str, Any] | None,
    dims: Mapping[str, Sequence[str]] | None,
    main: str = "posterior",
) -> Any:
    """``main`` names the group for ``draws.posterior``, which may hold predictions."""
    coords = {**draws.coords, **(coords or {})}
    labels = {saved_name(dim): np.asarray(values) for dim, values in coords.items()}
    named = {saved_name(k): [v] if isinstance(v, str) else v for k, v in (dims or {}).items()}
    taken = {*map(saved_name, [*draws.posterior, *draws.observed_data]), *_SAMPLE_DIMS}

    def dataset(arrays: Mapping[str, np.ndarray], group: str) -> xr.Dataset:
        variables, sampled = {}, group != "observed_data"
        sizes: dict[str, int] = {}
        steps = ["step"] if group == "paths" else []
        for name, array in arrays.items():
            shape = array.shape[1:] if sampled else array.shape
            given, plates = named.get(saved_name(name), ()), draws.plates.get(name, {})
            own = steps + _dims(saved_name(name), len(shape) - len(steps), given, plates, taken)
            for dim, size in zip(own, shape, strict=True):
                expected = sizes.setdefault(dim, len(labels[dim]) if dim in labels else size)
                if size != expected:
                    raise DataError(
                        f"Dimension '{dim}' has length {expected} in `coords` or another "
                        f"variable, but {size} in '{name}'. Correct `coords` or `dims`."
                    )
            if sampled:
                array, own = (
                    array.reshape(num_chains, len(array) // num_chains, *shape),
                    [*_SAMPLE_DIMS, *own],
                )
            attrs = draws.variable_attrs.get(name) if group == "posterior" else None
            variables[saved_name(name)] = own, array, attrs
        lengths = {
            d: n for own, x, _ in variables.values() for d, n in zip(own, x.shape, strict=True)
        }
        return xr.Dataset(
            variables, {d: labels.get(d, range(n)) for d, n in lengths.items()}, library
        )

    library = {
        "inference_library": "numpyro_mgp",
        "inference_library_version": version("numpyro_mgp"),
        "format_version": FORMAT_VERSION,
    }
    groups = {
        name: dataset(arrays, name)
        for name in ("posterior", "sample_stats", "log_likelihood", "observed_data", "paths")
        if (arrays := getattr(draws, name))
    }
    groups = {main: groups.pop("posterior").assign_attrs(draws.attrs), **groups}
    return from_groups(groups | {k: xr.Dataset(x, attrs=library) for k, x in draws.tables.items()})


def from_groups(groups: Mapping[str, xr.Dataset]) -> Any:
    """An ``xarray.DataTree`` under ArviZ 1.x, and ``arviz.InferenceData`` before it."""
    if az.__version__.startswith("0."):
        return az.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)


def is_fit(value: object) -> bool:
    return not isinstance(value, dict) and hasattr(value, "posterior")


def check_labels(sampler: Sampler, coords: Coords | None, dims: Dims | None) -> None:
    """Refuse, before any sampling, names and labels that its draws could not be given."""
    if outline := getattr(sampler, "outline", None):
        to_inference_data(outline, 1, coords, dims)


def group_of(fit: Fit, name: str = "posterior") -> xr.Dataset:
    group = fit[name]
    return group.to_dataset() if isinstance(group, xr.DataTree) else group


def _dims(
    name: str, ndim: int, given: Sequence[str], plates: Mapping[int, str], taken: set[str]
) -> list[str]:
    """The user's names for the first axes, then those of plates, then ArviZ's defaults."""
    dims = [saved_name(dim) for dim in given[:ndim]]
    for axis in range(len(dims), ndim):
        plate = saved_name(plates.get(axis, "chain"))
        dims.append(f"{name}_dim_{axis}" if plate in taken or plate in dims else plate)
    return dims
