"""Which sites hold data, and which of their terms make up each row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numpyro_mgp.compute.seeds import is_key
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.model.probe import NOBODY, Probe, decode, encode
from numpyro_mgp.model.traced import TracedModel
from numpyro_mgp.resampling.units import DataSites

# A leading axis shorter than this, beside a longer one, lists outcomes and not rows.
_FEW = 10


class RowSite(NamedTuple):
    """Where the rows of a data site lie: along ``axis``, numbered from ``offset``."""

    axis: int | None  # None for a site that is a single row
    offset: int
    length: int


@dataclass(frozen=True)
class Rows:
    sites: Mapping[str, RowSite]
    samples: np.ndarray  # for each row, which of the separate samples it belongs to
    of_term: np.ndarray  # for each term of the density, its row or NOBODY

    @property
    def count(self) -> int:
        return len(self.samples)

    @property
    def present(self) -> np.ndarray:
        """Which rows have a term that no mask hides."""
        return np.bincount(self.of_term[self.of_term >= 0], minlength=self.count) > 0


def find_rows(
    probe: Probe,
    data_sites: DataSites = None,
    hierarchical: Sequence[str] = (),
    length: int | None = None,
) -> Rows:
    """Infer the rows. ``length`` is that of the user's labels, if there are any."""
    model = probe.model
    if isinstance(data_sites, str):
        data_sites = [data_sites]
    observed = model.names("observed", "factor")
    if unknown := set(data_sites or ()) - set(observed):
        raise ModelError(
            f"`data_sites` names {sorted(unknown)}, which are not observed sites. "
            f"Choose from {observed}."
        )
    axes: dict[str, int | None] = {}
    for name in sorted(data_sites or _candidates(probe), key=lambda n: len(model.sites[n].shape)):
        shape = model.sites[name].shape
        if isinstance(data_sites, Mapping):
            if not -len(shape) <= data_sites[name] < len(shape):
                raise ModelError(
                    f"Site '{name}' has shape {shape}, with no axis {data_sites[name]}. "
                    "Give its row axis in `data_sites`."
                )
            axes[name] = data_sites[name] % len(shape)
        else:
            lengths = [length, *sorted((_length(model, *a) for a in axes.items()), reverse=True)]
            axes[name] = _row_axis(probe, name, hierarchical, lengths)
    if not data_sites:
        axes = _without_priors(probe, axes)
    rows = _number(probe, {name: axes[name] for name in observed if name in axes})
    if not data_sites:
        _check_nothing_is_summed(model, rows)
    if rows.present.sum() < 2:
        raise _one_row_error(model, list(axes) or observed)
    return rows


def _length(model: TracedModel, name: str, axis: int | None) -> int:
    return 1 if axis is None else model.sites[name].shape[axis]


def data_arrays(model: TracedModel, name: str) -> list[np.ndarray]:
    """The arrays of data, constant ones aside, that a site's terms are computed from."""
    data = model.terms.select(lambda terms: terms[name]).data
    arrays = (np.asarray(array) for array in data if array.size > 1 and not is_key(array))
    return [array for array in arrays if (array != array.flat[0]).any()]


def _candidates(probe: Probe) -> list[str]:
    """Observed sites that could be data. A penalty reads no data, and is left out."""
    model = probe.model

    def has_rows(name: str) -> bool:
        lengths = set(model.sites[name].shape) - {1}
        if any(lengths & set(array.shape) for array in data_arrays(model, name)):
            return True
        # Rows that are all censored at one time have data that never varies.
        return bool(lengths) and len(np.unique(probe.values[probe.slices[name]])) == 1

    observed = model.names("observed", "factor")
    return [name for name in observed if name in model.outcomes or has_rows(name)]


def _row_axis(
    probe: Probe, name: str, hierarchical: Sequence[str], lengths: Sequence[int | None]
) -> int | None:
    site = probe.model.sites[name]
    axes = [axis for axis, size in enumerate(site.shape) if size > 1]
    if len(axes) < 2:
        return axes[0] if axes else None
    for length in lengths:
        if matching := [axis for axis in axes if site.shape[axis] == length]:
            axes = matching
            break
    if site.in_scan and axes != [0]:
        axes = [axis for axis in axes if axis != 0]  # the series, not their time points
    axes = [axis for axis in axes if axis < len(site.shape) - site.event_ndim] or axes
    if len(axes) == 1:
        return axes[0]

    def preference(axis: int) -> tuple[bool, bool, int]:
        indexed = _indexed_along(probe, name, axis)
        random = bool(indexed & set(hierarchical))
        # Random effects run along the rows; other parameters, along the outcomes.
        return site.shape[axis] >= _FEW or random, random or not indexed, -axis

    longest = max(axes, key=lambda axis: site.shape[axis])
    best = max(axes, key=preference)
    return best if preference(best)[0] else longest


def _indexed_along(probe: Probe, name: str, axis: int) -> set[str]:
    """The latent sites that have their own values for each index along an axis."""
    shape = probe.model.sites[name].shape
    index = np.full(len(probe.values), NOBODY)
    index[probe.slices[name]] = np.indices(shape)[axis].ravel()
    owners = decode(probe.codes_to_parameters(encode(index, shape[axis])))
    return {
        latent
        for latent, at in probe.model.latents.items()
        if len(set(owners[at.index]) - {NOBODY}) > 1 and owners[at.index].min() >= NOBODY
    }


def _without_priors(probe: Probe, axes: dict[str, int | None]) -> dict[str, int | None]:
    """Leave out the observed sites that state a prior, as ``obs=0`` can."""
    model = probe.model
    lengths = {name: _length(model, name, axis) for name, axis in axes.items()}
    given = {name: model.outcomes[name] for name in axes if name in model.outcomes}
    main = max([lengths[name] for name, x in given.items() if x.size > 1] or [0])
    main = main or max(lengths.values(), default=0)
    scalars = {x.tobytes() for name, x in given.items() if lengths[name] == 1}

    def is_data(name: str) -> bool:
        if lengths[name] == 1:  # rows written in a Python loop, or a lone constraint
            return main == 1 or len(scalars) > 2
        if lengths[name] == main:
            return True
        if name in given and given[name].size == 1 and not data_arrays(model, name):
            return False
        # A prior has one term for each value of a latent site.
        same_size = [
            latent
            for latent, at in model.latents.items()
            if np.prod(at.shape) == np.prod(model.sites[name].shape)
        ]
        return not (same_size and set(same_size) & _indexed_along(probe, name, axes[name] or 0))

    return {name: axis for name, axis in axes.items() if is_data(name)}


def _number(probe: Probe, axes: Mapping[str, int | None]) -> Rows:
    """Give sites of one length the same rows, and other sites rows of their own."""
    model = probe.model
    sites: dict[str, RowSite] = {}
    offsets: dict[int, int] = {}
    samples = np.zeros(0, int)
    of_term = np.full(len(probe.values), NOBODY)
    # Factors beside an outcome are its censored rows. Which rows are censored is
    # random, so they are resampled with the rest and not as a separate sample.
    pooled = any(name not in model.outcomes for name in axes)
    for name, axis in axes.items():
        length = _length(model, name, axis)
        if axis is None or length not in offsets:
            offsets[length] = len(samples)
            sample = 0 if pooled else length
            samples = np.append(samples, np.full(length, sample))
        sites[name] = RowSite(axis, offsets[length], length)
        index = 0 if axis is None else np.indices(model.sites[name].shape, sparse=True)[axis]
        rows = np.where(model.mask(name), offsets[length] + index, NOBODY)
        of_term[probe.slices[name]] = rows.ravel()
    return Rows(sites, np.unique(samples, return_inverse=True)[1], of_term)


def _check_nothing_is_summed(model: TracedModel, rows: Rows) -> None:
    """Refuse a site that reads rows of data but has no term for each of them."""
    lengths = {site.length for site in rows.sites.values()} - {1}
    parameters = {size for at in model.latents.values() for size in at.shape} - lengths
    for name in model.names("observed", "factor"):
        if name in rows.sites and rows.sites[name].length > 1:
            continue
        read = {size for x in data_arrays(model, name) for size in x.shape} - {1}
        if name not in model.outcomes and read - parameters:
            raise ModelError(
                f"Site '{name}' sums over rows of data, so they cannot be resampled. "
                "Pass `numpyro.factor` one term for each row, without the sum. If the "
                "site is a prior, name the other sites in `data_sites`."
            )


def _one_row_error(model: TracedModel, names: list[str]) -> ValueError:
    for name in names:
        site = model.sites[name]
        if name in model.outcomes and not site.shape and model.outcomes[name].size > 1:
            return ModelError(
                f"Site '{name}' is one joint observation, as in a Gaussian process or "
                "a state-space model, so it has no independent rows to resample. Write "
                "the likelihood with one term for each row or group, or use `Bayes`."
            )
    if not any(name in model.outcomes or model.sites[name].shape for name in names):
        return ModelError(
            f"Sites {names} give one number for all the data, so there are no rows to "
            "resample. Pass `numpyro.factor` one term for each row, without the sum."
        )
    return DataError(
        f"Sites {names} hold fewer than two rows of data. Pass more rows, or name the "
        "sites that hold them in `data_sites`."
    )
