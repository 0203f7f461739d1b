"""The units that a bootstrap resamples, and the terms and latents that each one owns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from numpyro_mgp.compute.tracing.dependence import NOBODY
from numpyro_mgp.errors import ModelError
from numpyro_mgp.model.probe import Probe
from numpyro_mgp.resampling.design import Design
from numpyro_mgp.resampling.units import Units, spread
from numpyro_mgp.structure.data_sites import ObservedSites
from numpyro_mgp.structure.effects import Reach
from numpyro_mgp.structure.local_sites import local_values, lone_sites, unshared_error, with_priors
from numpyro_mgp.structure.rows import Rows, one_row_error
from numpyro_mgp.structure.scales import Prior, learnt_priors, packed_error, priors_in_disguise
from numpyro_mgp.structure.series import find_feedback, find_series
from numpyro_mgp.structure.unit_finder import UnitFinder


@dataclass(frozen=True)
class Structure:
    """All that resampling needs to know about a model and its data."""

    observed: ObservedSites
    rows: Rows
    units: Units
    priors: Mapping[str, Prior]  # the learnt ones, of vectors and of effects in a loop
    random_effects: Sequence[str]  # the sites among those that serve clusters, resampled or not
    parameter_owners: np.ndarray  # for each parameter, its unit, or NOBODY if global
    term_owners: np.ndarray  # the same for each term of the density
    trial_sites: Sequence[str]  # whose terms a bag weights by class of outcome
    # Why the units are only one reading of the model. A fit that uses no units may go on.
    doubt: ModelError | None

    @property
    def probe(self) -> Probe:
        return self.observed.probe

    @property
    def hierarchical(self) -> list[str]:
        return list(self.priors)

    @cached_property
    def local_sites(self) -> list[str]:
        model, is_local = self.probe.model, self.parameter_owners >= 0
        return [name for name in model.names("latent") if is_local[model.latents[name].index].any()]

    @cached_property
    def redrawn(self) -> list[str]:
        """The sites that a new unit draws from their prior."""
        model = self.probe.model
        proper = (k for k in self.local_sites if not model.sites[k].flat and model.mask(k).all())
        return [*proper, *model.names("label")]

    @cached_property
    def outcome_sites(self) -> list[str]:
        """The data sites, but for covariates that hold imputed values."""
        model, sites = self.probe.model, list(self.rows.sites)
        given = [k for k in sites if k in model.outcomes or model.sites[k].kind == "factor"]
        return given if given and set(self.local_sites) - set(self.redrawn) else sites

    @property
    def imputed(self) -> list[str]:
        """The local sites that fill the gaps of those covariates."""
        model, probe = self.probe.model, self.probe
        read = model.dependence.moving(probe.select(set(self.rows.sites) - set(self.outcome_sites)))
        flat = (name for name in self.local_sites if name not in self.redrawn)
        return [name for name in flat if read[model.latents[name].index].any()]

    @cached_property
    def series(self) -> str | None:
        """Why the rows depend on each other, if they do."""
        return find_series(self.observed, self.rows)

    @property
    def feedback(self) -> str | None:
        """Why a site's outcome cannot be drawn given its covariates, if it is one of them."""
        return self._feedback[0]

    @property
    def chained(self) -> str | None:
        """The same, if it is a covariate of another site."""
        return self._feedback[1]

    @cached_property
    def _feedback(self) -> tuple[str | None, str | None]:
        return find_feedback(self.observed, self.rows)


def find_structure(
    observed: ObservedSites, design: Design | None, global_sites: Sequence[str]
) -> Structure:
    """``design`` is None if the data will not be resampled."""
    probe, model = observed.probe, observed.probe.model
    global_sites = [global_sites] if isinstance(global_sites, str) else global_sites
    if unknown := set(global_sites) - set(model.latents):
        raise ModelError(
            f"`global_sites` names {sorted(unknown)}, which are not latent sites. "
            f"Choose from {model.names('latent')}."
        )
    if not observed.is_data.any():
        raise one_row_error(observed)
    plates = [plate for site in model.sites.values() for plate in site.plates.values()]
    names = list(dict.fromkeys([*model.latents, *plates]))
    codes = (design or Design()).resolve(model.given.arguments, names)
    reach = Reach(probe, observed.is_data)
    priors = learnt_priors(model, observed.data_sites)
    fixed = reach.fixed_effects([*priors, *global_sites])
    priors |= priors_in_disguise(observed, fixed)
    priors = {name: prior for name, prior in priors.items() if name not in global_sites}
    effects = reach.effects(priors)
    random = [name for effect in effects for name in effect.sites]
    vectors = (k for k, x in priors.items() if not x.tentative and model.mask_of([k]).sum() > 1)
    priors = {name: priors[name] for name in [*random, *vectors]}
    fixed = {name: labels for name, labels in fixed.items() if name not in priors}

    finder = UnitFinder(observed, reach, effects, fixed)
    rows, codes = finder.rows(codes, priors)
    units, trial_sites = finder.units(rows, codes, is_resampled=design is not None)
    global_sites = [*global_sites, *lone_sites(reach, rows, units, [*priors, *global_sites])]
    local = local_values(reach, rows, units, priors, global_sites)
    owners = spread(units.of_row, rows.of_term, NOBODY)
    if (local >= 0).any():
        owners, local = with_priors(reach, owners, local, global_sites)
    doubts = [observed.doubt(), *finder.doubts]
    if design is not None:
        doubts.append(packed_error(model, global_sites))
        doubts.append(None if priors else unshared_error(reach, units, local))
    doubt, units = next(filter(None, doubts), None), units.noted(*finder.notes)
    return Structure(observed, rows, units, priors, random, local, owners, trial_sites, doubt)
