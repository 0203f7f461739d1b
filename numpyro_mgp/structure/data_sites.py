"""Which observed sites hold data, and which state a prior."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from numpyro_mgp.errors import ModelError
from numpyro_mgp.model.probe import Probe
from numpyro_mgp.resampling.design import DataSites
from numpyro_mgp.structure.constants import constants_by_output, varied
from numpyro_mgp.structure.doubts import MIN_CLUSTERS, quoted


@dataclass(frozen=True)
class ObservedSites:
    """A model's observed sites and factors. ``given`` is the user's ``data_sites``."""

    probe: Probe
    given: DataSites = None

    @cached_property
    def constants(self) -> dict[str, list[np.ndarray]]:
        """All that each site's terms are computed from, but for the latents."""
        names = self.probe.model.names("observed", "factor")
        program = self.probe.model.terms.select(lambda terms: [terms[name] for name in names])
        return dict(zip(names, constants_by_output(program), strict=True))

    @cached_property
    def arrays(self) -> dict[str, list[np.ndarray]]:
        return {name: varied(found) for name, found in self.constants.items()}

    def covariates(self, name: str) -> list[np.ndarray]:
        """The data that, with the latents, give a site's distribution."""
        program = self.probe.model.program.select(lambda tables: tables["parameters"][name])
        found = zip(constants_by_output(program), program.graph.outputs, strict=True)
        return varied(x for arrays, v in found if v not in program.graph.data for x in arrays)

    @cached_property
    def samples(self) -> list[list[str]] | None:
        """The sites that share rows, if the user listed them."""
        given = self.given
        if not given or isinstance(given, Mapping) or all(isinstance(x, str) for x in given):
            return None
        return [[x] if isinstance(x, str) else list(x) for x in given]

    @cached_property
    def data_sites(self) -> list[str]:
        observed = list(self.constants)
        if not self.given:
            return self._inferred()
        given = [self.given] if isinstance(self.given, str) else self.given
        named = {name for x in given for name in ([x] if isinstance(x, str) else x)}
        if unknown := named - set(observed):
            raise ModelError(
                f"`data_sites` names {sorted(unknown)}, which are not observed sites. "
                f"Choose from {observed}."
            )
        return [name for name in observed if name in named]

    @cached_property
    def is_data(self) -> np.ndarray:
        """For each term, whether it is a datum's that no mask hides."""
        mask = np.zeros(len(self.probe.values), bool)
        for name in self.data_sites:
            mask[self.probe.slices[name]] = self.probe.model.mask(name).ravel()
        return mask

    def doubt(self) -> ModelError | None:
        """Why a site that is left alone may yet hold data."""
        model, data = self.probe.model, self.data_sites
        if self.given or not data:
            return None
        lengths = {size for name in data for size in model.sites[name].shape}
        parameters = {size for at in model.latents.values() for size in at.shape} - lengths
        for name in (name for name in self.constants if name not in data):
            read = {size for x in self.arrays[name] for size in x.shape} - {1}
            remedy = f"If it is a prior, pass `data_sites={quoted(data)}`."
            if name not in model.outcomes and read - parameters:
                return ModelError(
                    f"Site '{name}' sums over rows of data, so they cannot be resampled. "
                    f"Pass `numpyro.factor` one term for each row, without the sum. {remedy}"
                )
            if self._may_summarise(name):
                return ModelError(
                    f"Site '{name}' is one number for latents that already have priors. It may "
                    "stand for many rows, as a count of censored times does, and they would not "
                    f"be resampled. If so, write it with one term for each row. {remedy}"
                )
        return None

    def _may_summarise(self, name: str) -> bool:
        """Whether a lone factor or count reads only parameters of the data that have priors."""
        model, site = self.probe.model, self.probe.model.sites[name]
        is_count = name in model.outcomes and model.outcomes[name].dtype.kind in "iu"
        is_count = is_count and site.discrete and bool(model.outcomes[name].any())
        if self._size(name) > 1 or not (site.kind == "factor" or is_count):
            return False
        read = model.dependence.moving(self.probe.slices[name])
        of_data = read.any() and model.dependence.moving(self.is_data)[read].all()
        return bool(of_data) and not self._reads_flat(name) and not self._is_even(name, read)

    def _is_even(self, name: str, read: np.ndarray) -> bool:
        """Whether a site ignores the sign of what it reads, as a penalty does and data do not."""
        probe, model, at = self.probe, self.probe.model, self.probe.slices[name]
        signed = read & model.mask_of(k for k in model.latents if model.sites[k].support == "real")
        mirrored = probe.at(np.where(signed, -probe.position, probe.position))
        return bool(signed.any()) and np.array_equal(mirrored.values[at], probe.values[at])

    def _size(self, name: str) -> int:
        return int(np.prod(self.probe.model.sites[name].shape))

    def _inferred(self) -> list[str]:
        outcomes = self.probe.model.outcomes
        several = [name for name in self.constants if self._size(name) > 1]
        # Failing any site with a column of data, one for each group may read the rows' data.
        many = list(filter(self._has_rows, several)) or [k for k in several if self.arrays[k]]
        given = [name for name in many if name in outcomes and outcomes[name].size > 1]
        largest = max(given or many, key=self._size, default="")
        data = [name for name in many if not self._is_prior(name, largest, many)]
        data += self._single_rows(has_others=bool(data))
        return [name for name in self.constants if name in data]

    def _single_rows(self, has_others: bool) -> list[str]:
        """The sites of one term that are rows, written in a Python loop."""
        model = self.probe.model
        single = [name for name in self.constants if self._size(name) == 1]
        rows = [name for name in single if name in model.outcomes]
        if has_others:  # beside which one or two numbers are constraints, or outside estimates
            if len({model.outcomes[name].tobytes() for name in rows}) > 2:
                return rows
            return [name for name in rows if model.sites[name].shape and model.outcomes[name].any()]
        factors = [name for name in single if name not in rows]
        if len(factors) < MIN_CLUSTERS:
            return rows
        # Beside outcomes they are censored rows, unless they are the priors of flat sites.
        return rows + [name for name in factors if not (rows and self._reads_flat(name))]

    def _reads_flat(self, name: str) -> bool:
        model = self.probe.model
        flat = model.mask_of(latent for latent in model.latents if model.sites[latent].flat)
        return bool(model.dependence.moving(self.probe.slices[name])[flat].any())

    def _has_rows(self, name: str) -> bool:
        """A penalty reads no data."""
        model = self.probe.model
        lengths = set(model.sites[name].shape) - {1}
        if name in model.outcomes or any(lengths & set(x.shape) for x in self.arrays[name]):
            return True
        # Rows that are all censored at one time have data that never vary.
        return not np.ptp(self.probe.values[self.probe.slices[name]])

    def _is_prior(self, name: str, largest: str, many: list[str]) -> bool:
        """Whether a site observes a constant, or has a term for each value of a shared latent."""
        model, slices = self.probe.model, self.probe.slices
        if set(model.sites[name].shape) - {1} <= set(model.sites[largest].shape):
            return False
        if name in model.outcomes and model.outcomes[name].size == 1 and not self.arrays[name]:
            return True
        alike = [at.index for at in model.latents.values() if np.prod(at.shape) == self._size(name)]
        if not alike:
            return False
        owners = model.dependence.take(slices[name]).input_owners(np.arange(self._size(name)))
        shared = model.dependence.moving(self.probe.select(set(many) - {name}))
        return any(owners[index].min() >= 0 and shared[index].any() for index in alike)
