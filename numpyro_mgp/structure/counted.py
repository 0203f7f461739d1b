"""The terms that a bag weights, and the units that they belong to."""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
import pandas as pd

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.tracing.dependence import NOBODY
from numpyro_mgp.model.probe import Probe
from numpyro_mgp.model.traced import without_nan
from numpyro_mgp.resampling.units import spread
from numpyro_mgp.structure.owners import Structure


@dataclass(frozen=True)
class Counted:
    """The terms that a bag weights: the model's own, but with trials split by their outcome."""

    probe: Probe
    structure: Structure | None  # None if the data will not be resampled

    @cached_property
    def program(self) -> Program:
        model = self.probe.model
        if self.structure is None or not (names := self.structure.trial_sites):
            return model.terms
        return without_nan(
            model.program.select(lambda t: t["terms"] | {k: t["trials"][k][1] for k in names})
        )

    @cached_property
    def owners(self) -> list[np.ndarray]:
        """For each way of the units, each term's unit in it, or NOBODY."""
        if (structure := self.structure) is None:
            return [np.full(len(self.probe.values), NOBODY)]
        units, owners = structure.units, structure.term_owners
        if units.second is not None:
            second = spread(units.second, structure.rows.of_term, NOBODY)
            is_second = (owners >= 0) & (units.ways[owners] == 1)  # the priors of its latents
            return [np.where(is_second, NOBODY, owners), np.where(is_second, owners, second)]
        by_site = self.probe.split(owners)
        for name in structure.trial_sites:
            first = by_site[name][..., None]
            by_site[name] = np.where(
                first < 0, NOBODY, first + np.arange(self._shapes[name].shape[-1])
            )
        return [np.concatenate([x.ravel() for x in by_site.values()])]

    def by_site(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """Arrange the last axis, which has a value for each term."""
        vector, stop = vector.astype(float_dtype()), 0
        return {
            name: vector[..., stop : (stop := stop + x.size)].reshape(vector.shape[:-1] + x.shape)
            for name, x in self._shapes.items()
        }

    @cached_property
    def _shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self.program.shapes


def within_weights(structure: Structure, rng: np.random.Generator) -> np.ndarray:
    """A weight for each term, from a Bayesian bootstrap of each unit's own data.

    That is of its rows or, if it is one row of a wide table, of each site's values in that row.
    """
    rows, units, is_data = structure.rows, structure.units, structure.rows.of_term >= 0
    row = rows.of_term[is_data]
    pools, gaps = units.of_row[row], rng.standard_exponential(rows.count)[row]
    if units.kind == "rows":
        sizes = [at.stop - at.start for at in structure.probe.slices.values()]
        pools = pd.factorize(
            np.repeat(np.arange(len(sizes)), sizes)[is_data] * units.count + pools
        )[0]
        gaps = rng.standard_exponential(len(row))
    weights = np.ones(len(is_data))
    weights[is_data] = gaps * np.bincount(pools)[pools] / np.bincount(pools, gaps)[pools]
    return weights
