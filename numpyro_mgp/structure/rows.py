"""Which terms of the data sites make up each row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from numpyro_mgp.compute.tracing.dependence import NOBODY
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.structure.axes import AxisFinder
from numpyro_mgp.structure.data_sites import ObservedSites
from numpyro_mgp.structure.doubts import listed
from numpyro_mgp.structure.hints import Axes, Hints
from numpyro_mgp.structure.samples import SampleFinder


class RowSite(NamedTuple):
    """Where the rows of a data site lie: along ``axes``, numbered from ``offset``."""

    axes: Axes  # none for a site that is a single row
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


def find_rows(hints: Hints) -> Rows:
    probe = hints.observed.probe
    model, names = probe.model, hints.observed.data_sites
    axes: dict[str, Axes] = {}
    for name in sorted(names, key=lambda name: len(model.sites[name].shape)):
        axes[name] = AxisFinder(hints).find(name, axes)
    samples = SampleFinder(hints).find({name: axes[name] for name in names})
    sites, of_term, offset = {}, np.full(len(probe.values), NOBODY), 0
    strata: list[np.ndarray] = [np.zeros(0, int)]
    for number, sample in enumerate(samples):
        for name in sample:
            sites[name] = RowSite(axes[name], offset, length := hints.length(name, axes[name]))
            rows = np.where(model.mask(name), offset + hints.index(name, axes[name]), NOBODY)
            of_term[probe.slices[name]] = rows.ravel()
        strata.append(np.full(length, number if length > 1 else NOBODY))
        offset += length
    labels = pd.factorize(np.concatenate(strata) * _have_fixed_sizes(hints, samples))[0]
    return Rows({name: sites[name] for name in names}, labels, of_term)


def _have_fixed_sizes(hints: Hints, samples: list[list[str]]) -> bool:
    """Whether separate samples are arms, and not one sample that its outcomes have split.

    Censored rows, in a `factor` or another family, have the parameters of the others. How many
    they are is random. Resampling all rows together is right for arms too, if less precise.
    """
    model, probe = hints.model, hints.observed.probe
    firsts = [sample[0] for sample in samples]
    if len(samples) == 1 or any(k not in model.outcomes for sample in samples for k in sample):
        return False
    read = [model.dependence.moving(probe.select(sample)) for sample in samples]
    sites = {tuple(mask[at.index].any() for at in model.latents.values()) for mask in read}
    is_mixed = len({model.sites[name].family for name in firsts}) > 1
    return len({mask.tobytes() for mask in read}) > 1 and not (len(sites) == 1 and is_mixed)


def one_row_error(observed: ObservedSites) -> ValueError:
    model = observed.probe.model
    names = observed.data_sites or list(observed.constants)
    if not names:
        return DataError(
            "The model has no observed site, so it has no rows. Pass the outcome as `obs=`, or "
            "attach it with `numpyro.handlers.condition`."
        )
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
            f"Site {listed(names)} sums over rows, so there are none to resample. "
            "Pass `numpyro.factor` one term for each row, without the sum."
        )
    return DataError(
        f"Sites {names} hold fewer than two rows of data. Pass at least two rows, or name the "
        "sites that hold them in `data_sites`."
    )
