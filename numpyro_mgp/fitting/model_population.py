"""The population that a model predicts, given one draw of its parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import as_key, key_data
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.trees import Array, Tree
from numpyro_mgp.data.call import Argument
from numpyro_mgp.data.columns import Columns, columns_of, is_traced
from numpyro_mgp.errors import ModelError
from numpyro_mgp.fitting.means import mean_of
from numpyro_mgp.fitting.preprocessing import Point, Rerun, TraceFn, hold_preprocessing
from numpyro_mgp.functionals.population import NUM_REPLICATES, Arrays, Population
from numpyro_mgp.model import families
from numpyro_mgp.model.indices import check_indices
from numpyro_mgp.model.site_tables import unravel
from numpyro_mgp.model.sites import Site, read_site, simulate
from numpyro_mgp.structure.owners import Structure
from numpyro_mgp.structure.simulable import check_simulable, rows_first

_REMEDY = "Leave out `functional`, and compute what you need from the parameter draws."


@dataclass(frozen=True, eq=False)
class ModelPopulation(Population):
    _structure: Structure
    _position: jax.Array

    def expected(self, **changes: Argument) -> Arrays:
        rerun: TraceFn = self._rerun
        if changes:
            changed = replace(self._rerun, call=self.call.changed(changes))
            fitted, points = columns_of(self.call), self._trial_points()
            rerun = hold_preprocessing(changed, fitted, points)
            if _has_new_codes(fitted, columns_of(changed.call)):
                self._check_codes(rerun, points[0])

        def means(key: jax.Array) -> Arrays:
            sites = self._sites(key, rerun)
            return {name: self._by_row(name, mean_of(site, key)) for name, site in sites.items()}

        if not self._structure.local_sites:
            return means(self._key)
        replicates = jax.vmap(means)(jax.random.split(self._key, NUM_REPLICATES))
        return {name: values.mean(0) for name, values in replicates.items()}

    @property
    def _rerun(self) -> Rerun:
        """For new groups, whose local latents come from their prior."""
        return Rerun(self.call, self._structure.local_sites)

    def _point(self, position: Tree, key: Array) -> Point:
        local = self._structure.local_sites
        values = unravel(self._structure.probe.model.latents, position)
        return Point({}, {name: x for name, x in values.items() if name not in local}, key)

    def _trial_points(self) -> list[Point]:
        """The probe's position may have coefficients so small that they hide a column."""
        position, rng = self._structure.probe.position, np.random.default_rng(0)
        positions = position, position + rng.uniform(0.2, 0.5, len(position))
        return [self._point(x.astype(float_dtype()), key_data(rng)) for x in positions]

    def _check_codes(self, rerun: TraceFn, point: Point) -> None:
        def terms(point: Point) -> list[jax.Array]:
            trace = rerun(point._replace(key=as_key(point.key)))
            return [read_site(trace[name]).log_prob() for name in self._structure.rows.sites]

        with jax.core.eval_context():
            rows, remedy = [len(self.row_weights)], "Change it to a level that the data have."
            check_indices(Program.trace(terms, point), point, rows=rows, remedy=remedy)

    def _sites(self, key: jax.Array, rerun: TraceFn | None = None) -> dict[str, Site]:
        trace = (rerun or self._rerun)(self._point(self._position, key))
        return {name: read_site(trace[name]) for name in self._structure.rows.sites}

    def _by_row(self, name: str, array: jax.Array) -> jax.Array:
        return rows_first(array, self._structure.rows.sites[name])

    def _replicate(self, key: jax.Array) -> Arrays:
        """A new outcome for every observed row."""
        sites = self._sites(key)
        return {
            name: self._by_row(name, simulate(site, jax.random.fold_in(key, i + 2)))
            for i, (name, site) in enumerate(sites.items())
        }

    def _replicates(self) -> tuple[Arrays, jax.Array]:
        n = len(self.row_weights)
        (name, site), *others = self._sites(self._key).items()
        single = not others and np.prod(site.shape) == n and not self._structure.local_sites
        if single and families.has_nodes(site.base):
            values, shares = families.nodes(site.base, jax.random.uniform(self._key, site.shape))
            outcomes = {name: jax.vmap(lambda x: self._by_row(name, x))(values)}
            shares = shares.reshape(-1, n)
        else:
            outcomes = jax.vmap(self._replicate)(jax.random.split(self._key, NUM_REPLICATES))
            shares = jnp.full((NUM_REPLICATES, n), 1 / NUM_REPLICATES)
        return outcomes, shares

    def _completed(self, rows: jax.Array, simulated: Mapping[str, jax.Array] | None) -> Arrays:
        if simulated is None:
            keys = jax.random.split(self._key, len(rows))
            simulated = jax.lax.map(
                lambda x: {k: y[x[1]] for k, y in self._replicate(x[0]).items()}, (keys, rows)
            )
        outcomes = {}
        for name, site in self._sites(self._key).items():
            observed = jnp.broadcast_to(site.value, site.shape + site.base.event_shape)
            observed = self._by_row(name, jnp.nan_to_num(observed))
            new = simulated[name].reshape(-1, *observed.shape[1:])
            outcomes[name] = jnp.concatenate([observed, new])
        return outcomes


def _has_new_codes(fitted: Columns, changed: Columns) -> bool:
    """Whether whole numbers or labels took values that the fit's check of indices has not met."""
    if any(map(is_traced, changed.values())):
        return False
    pairs = ((fitted[path].values, x.values) for path, x in changed.items() if path in fitted)
    return any(
        not pd.Series(np.ravel(new)).isin(np.ravel(old)).all()
        for old, new in pairs
        if old.dtype.kind in "iuO"
    )


def check_population(structure: Structure, finite: bool) -> None:
    """Refuse a model for which a population of new rows is not defined."""
    check_simulable(structure, _REMEDY)
    model, rows = structure.probe.model, structure.rows
    if any(site.length != rows.count for site in rows.sites.values()):
        raise ModelError(
            f"Sites {list(rows.sites)} are separate samples, not one population. {_REMEDY}"
        )
    for name in structure.local_sites:
        random = name in structure.hierarchical or structure.units.kind == "rows"
        if model.sites[name].flat or not model.mask(name).all() or not random or finite:
            raise ModelError(
                f"Site '{name}' has values for each of the {structure.units.kind}, and "
                "new ones can be drawn only from a proper, learnt prior and with "
                f"`tail=True`. Name it in `global_sites` to hold it fixed. {_REMEDY}"
            )
    for name in rows.sites:
        if not (model.mask(name).size == rows.count or model.mask(name).all()) and finite:
            raise ModelError(
                f"Site '{name}' is partly masked, so a finite population has gaps. Use `tail=True`."
            )
    # The trace holds other outcomes at their observed values, so they could not vary.
    if structure.chained:
        raise ModelError(
            f"{structure.chained}, and such chains of outcomes cannot be simulated. {_REMEDY}"
        )
