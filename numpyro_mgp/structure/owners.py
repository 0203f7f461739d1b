"""The units that a bootstrap resamples, and the terms and latents that each one owns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpyro.distributions as dist

from numpyro_mgp.errors import ModelError
from numpyro_mgp.model.probe import NOBODY, SEVERAL, Probe, decode, encode
from numpyro_mgp.resampling.units import DataSites, Design, Units, make_units
from numpyro_mgp.structure.effects import coarsest_clusters, hierarchical_sites, random_effects
from numpyro_mgp.structure.rows import Rows, find_rows
from numpyro_mgp.structure.series import find_series


@dataclass(frozen=True)
class Structure:
    """All that resampling needs to know about a model and its data."""

    probe: Probe
    rows: Rows
    units: Units
    series: str | None  # why the rows depend on each other, if they do
    hierarchical: Sequence[str]
    parameter_owners: np.ndarray  # for each parameter, its unit, or NOBODY if global
    term_owners: np.ndarray  # the same for each term of the density

    @property
    def random_effects(self) -> list[str]:
        """The hierarchical sites with values for clusters of rows, resampled or not."""
        return list(random_effects(self.probe, self.rows, self.hierarchical))

    @cached_property
    def local_sites(self) -> list[str]:
        model = self.probe.model
        return [
            name
            for name in model.names("latent")
            if (self.parameter_owners[model.latents[name].index] >= 0).any()
        ]


def find_structure(
    probe: Probe, design: Design, data_sites: DataSites, global_sites: Sequence[str]
) -> Structure:
    model = probe.model
    global_sites = [global_sites] if isinstance(global_sites, str) else global_sites
    if unknown := set(global_sites) - set(model.latents):
        raise ModelError(
            f"`global_sites` names {sorted(unknown)}, which are not latent sites. "
            f"Choose from {model.names('latent')}."
        )
    design = design.resolve(model.call.arguments)
    hierarchical = [name for name in hierarchical_sites(probe) if name not in global_sites]
    rows = find_rows(probe, data_sites, hierarchical, design.length)

    clusters, source = None, ""
    if design.groups is None and (found := random_effects(probe, rows, hierarchical)):
        source, clusters = coarsest_clusters(found, rows)
    units = make_units(design, rows.present, rows.samples, clusters, source)
    owners = np.where(rows.of_term >= 0, units.of_row[rows.of_term], NOBODY)
    local = _local_parameters(probe, owners, units, global_sites)
    _check_no_latent_process(probe, hierarchical, local, units)
    if (local >= 0).any():
        owners = _with_local_priors(probe, owners, local, units)
    series = find_series(probe, rows)
    return Structure(probe, rows, units, series, hierarchical, local, owners)


def _local_parameters(
    probe: Probe, term_owners: np.ndarray, units: Units, global_sites: Sequence[str]
) -> np.ndarray:
    """The owner of each value of the sites whose values each move one unit alone."""
    model = probe.model
    owners = decode(probe.codes_to_parameters(encode(term_owners, units.count)))
    candidates = {
        name: at.index
        for name, at in model.latents.items()
        if name not in global_sites
        if owners[at.index].min() > SEVERAL and owners[at.index].max() >= 0
    }
    covered = {unit for index in candidates.values() for unit in owners[index]}
    local = np.full(model.size, NOBODY)
    for index in candidates.values():
        # A lone scalar is the coefficient of a rare level; many are effects in a loop.
        if index.stop - index.start > 1 or len(covered) > max(units.count / 2, 2):
            local[index] = owners[index]
    if (local >= 0).any():
        local = _with_parents(probe, term_owners, local, owners, units, global_sites)
    return local


def _with_parents(
    probe: Probe,
    term_owners: np.ndarray,
    local: np.ndarray,
    data_owners: np.ndarray,
    units: Units,
    global_sites: Sequence[str],
) -> np.ndarray:
    """Add the latents that reach a unit only through its other latents' priors."""
    model = probe.model
    hidden = [
        at.index
        for name, at in model.latents.items()
        if name not in global_sites and at.index.stop - at.index.start > 1
        if (data_owners[at.index] == NOBODY).all()
    ]
    for _ in hidden:
        priors = decode(probe.codes_to_terms(encode(local, units.count)))
        codes = encode(np.maximum(priors, term_owners), units.count)
        owners = decode(probe.codes_to_parameters(codes))
        for index in hidden:
            if owners[index].min() > SEVERAL:
                local[index] = owners[index]
    return local


def _with_local_priors(
    probe: Probe, owners: np.ndarray, local: np.ndarray, units: Units
) -> np.ndarray:
    """Give each unit the prior terms of its latents, which must involve no other's."""
    model = probe.model
    reached = decode(probe.codes_to_terms(encode(local, units.count)))
    if (reached == SEVERAL).any():
        name = probe.site_at(int(np.argmax(reached == SEVERAL)))
        raise _linked_error(name, units)
    for name, at in model.latents.items():
        # A flat prior has no derivative to follow, but is still each copy's own.
        if probe.values[probe.slices[name]].size == local[at.index].size:
            own = probe.slices[name]
            reached[own] = np.where(local[at.index] >= 0, local[at.index], reached[own])
    return np.where(owners >= 0, owners, reached)


def _check_no_latent_process(
    probe: Probe, hierarchical: Sequence[str], local: np.ndarray, units: Units
) -> None:
    """Refuse a random value for each unit that a sum or a Cholesky factor mixes."""
    model = probe.model
    for name in hierarchical:
        at = model.latents[name]
        if (local[at.index] >= 0).any():
            continue
        per_unit = {units.count, units.count - 1} & set(at.shape) and units.count > 8
        if per_unit or model.sites[name].family is dist.ZeroSumNormal:
            raise _linked_error(name, units)


def _linked_error(name: str, units: Units) -> ModelError:
    return ModelError(
        f"Site '{name}' links the latent values of different {units.kind}, as a random "
        "walk, a Gaussian process or a sum-to-zero constraint does, so they cannot be "
        "resampled. Give them independent priors, pass `groups=` with units that share "
        "none, or use `Bayes`. If the values are fixed features of the population, "
        "name their site in `global_sites`."
    )
