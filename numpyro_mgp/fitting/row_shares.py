"""Each row's share of a model's population, which holds masked rows and heeds survey weights."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.tracing.dependence import NOBODY, sole_owners
from numpyro_mgp.data.columns import columns_of
from numpyro_mgp.errors import ModelError
from numpyro_mgp.fitting.model_population import REMEDY, by_row, has_fresh_latents, is_undefined
from numpyro_mgp.jobs.sampler import Request
from numpyro_mgp.model.sites import constrain, read_site, trace_model
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.design import Design
from numpyro_mgp.resampling.units import Units, spread
from numpyro_mgp.resampling.urn import draw_shares
from numpyro_mgp.resampling.weights import Dirichlet
from numpyro_mgp.structure.counts import count_doubt
from numpyro_mgp.structure.owners import Structure


@dataclass(frozen=True)
class RowShares:
    """No bag draws a row whose outcome is masked, so it has its cluster's weight, or its own."""

    units: Units
    hosts: np.ndarray  # each masked row's unit, with new ones numbered on; NOBODY for the others
    frequencies: np.ndarray  # the independent units that each row stands for
    survey: np.ndarray  # the weight of each of those
    by_unit: bool  # whether the urn holds whole groups

    @classmethod
    def of(cls, structure: Structure, request: Request) -> "RowShares":
        units, design = structure.units, request.design or request.reading
        if design is None and (doubt := count_doubt(structure.observed, structure.rows)):
            raise ModelError(f"{doubt}\nThese are options of `bag` and `compare`.")
        scales = _scales(structure)
        frequencies = np.ones(len(scales))
        if units.table is not None and not structure.trial_sites:
            frequencies[units.of_row >= 0] = units.table.sum(1)
        hosts = _hosts(structure, design or Design(), scales > 0)
        return cls(units, hosts, frequencies, scales / frequencies, has_fresh_latents(structure))

    def with_masked(self, counts: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """A bag's counts, and then those of the masked units. Only a resample has an ``rng``."""
        extra = max(self.hosts.max() + 1 - len(counts), 0)
        return np.append(counts, rng.standard_exponential(extra) if rng else np.ones(extra))

    def to_rows(self, counts: np.ndarray) -> np.ndarray:
        """How many independent units each row stands for in such a bag."""
        observed = self.units.to_rows(counts[: self.units.count])
        return (observed + spread(counts, self.hosts, 0)) * self.frequencies

    def draw(
        self, rng: np.random.Generator, counts: np.ndarray, mass: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """The limit of the urn that starts at ``mass = to_rows(counts)`` and has drawn ``rows``."""
        if self.by_unit:
            return self.to_rows(rng.standard_gamma(counts))
        masked = self.hosts >= 0
        shares = draw_shares(rng, mass * ~masked, rows[None])[0]
        if masked.any():  # a path draws none of them, and must not dilute their share
            shares *= rng.standard_gamma(mass[~masked].sum())
            shares[masked] = rng.standard_gamma(mass[masked])
        return shares

    def stopped(self, mass: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For an urn that stops after ``rows``: the mass that has outcomes, and then all of it."""
        observed = mass * (self.hosts < 0)
        masked = (mass - observed) * (1 + len(rows) / observed.sum())
        return observed, observed + masked + np.bincount(rows, minlength=len(mass))

    def resampled(self, seed: Seed) -> np.ndarray:
        """The rows' shares in one Bayesian bootstrap of the units."""
        counts = Bags(self.units, seed, weighting=Dirichlet())[0]
        return self.normalised(self.to_rows(self.with_masked(counts, seed["masked"].generator())))

    def normalised(self, mass: np.ndarray) -> np.ndarray:
        mass = mass * self.survey
        return (mass / mass.sum()).astype(float_dtype())


def _scales(structure: Structure) -> np.ndarray:
    """Each row's ``scale``, up to a factor for each site."""
    model, found = structure.probe.model, []
    for name in structure.rows.sites:
        scale = model.known["scales"].get(name, 1.0)
        if scale is None:
            raise ModelError(f"Site '{name}' has a `scale` that depends on latents. {REMEDY}")
        if np.ptp(scale) != 0:
            scale = by_row(structure, name, np.broadcast_to(scale, model.sites[name].shape))
            scale = np.nan_to_num(scale.reshape(len(scale), -1).T.astype(float))
            found += list(scale / scale.sum(1, keepdims=True))
    if found and not np.allclose(found, found[0], 1e-5, 0):
        raise ModelError(f"One row's outcomes differ in `scale`, so it has no weight. {REMEDY}")
    return found[0] if found else np.ones(structure.rows.count)


def _hosts(structure: Structure, design: Design, weighted: np.ndarray) -> np.ndarray:
    units, hosts = structure.units, np.full(len(weighted), NOBODY)
    if (masked := weighted & (units.of_row < 0)).any():
        masked &= _are_defined(structure)
        labels = _cluster_labels(structure, design)
        present = units.of_row >= 0
        known = sole_owners(labels[present], units.of_row[present], labels.max() + 1)[labels]
        hosts[masked] = known[masked]
        lone = masked & (known < 0)
        hosts[lone] = units.count + pd.factorize(labels[lone])[0]
    return hosts


def _cluster_labels(structure: Structure, design: Design) -> np.ndarray:
    """Codes that divide the observed rows as their units do, and so can place the masked ones."""
    of_row, given = structure.units.of_row, structure.probe.model.given
    if structure.units.kind == "groups":
        present = of_row >= 0
        for labels in *design.ways, *(x.values for x in columns_of(given).values()):
            if np.shape(labels) == of_row.shape:
                codes = pd.factorize(np.asarray(labels), use_na_sentinel=False)[0]
                if np.array_equal(*(pd.factorize(x[present])[0] for x in (codes, of_row))):
                    return codes
    return np.arange(len(of_row))


def _are_defined(structure: Structure) -> np.ndarray:
    """Which rows have a distribution. One whose covariates are missing has none."""
    probe = structure.probe

    def undefined() -> dict[str, jax.Array]:
        values = probe.model.unravel(jnp.asarray(probe.position, float))
        trace = trace_model(probe.model.call, constrain(values))
        return {name: is_undefined(read_site(trace[name])) for name in structure.rows.sites}

    found = Program.trace(undefined).fold().constants
    rows = (by_row(structure, name, x) for name, x in found.items())
    return np.column_stack([x.reshape(len(x), -1) for x in rows]).sum(1) == 0
