"""The population that a model predicts, given one draw of its parameters."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_mgp.data.call import Argument, Call
from numpyro_mgp.errors import ModelError
from numpyro_mgp.functionals.population import NUM_REPLICATES, Arrays, Population
from numpyro_mgp.model import families
from numpyro_mgp.model.sites import Site, constrain, mean_of, read_site, simulate, trace_model
from numpyro_mgp.structure.owners import Structure
from numpyro_mgp.structure.rows import data_arrays
from numpyro_mgp.structure.series import columns
from numpyro_mgp.structure.simulable import check_simulable, rows_first

_REMEDY = "Leave out `functional`, and compute what you need from the parameter draws."


@dataclass(frozen=True, eq=False)
class ModelPopulation(Population):
    _structure: Structure
    _position: jax.Array

    def expected(self, **changes: Argument) -> Arrays:
        call = self.call.changed(changes)

        def means(key: jax.Array) -> Arrays:
            sites = self._sites(call, key)
            return {name: self._by_row(name, mean_of(site, key)) for name, site in sites.items()}

        if not self._structure.local_sites:
            return means(self._key)
        replicates = jax.vmap(means)(jax.random.split(self._key, NUM_REPLICATES))
        return {name: values.mean(0) for name, values in replicates.items()}

    def _sites(self, call: Call, key: jax.Array) -> dict[str, Site]:
        """The data sites, for new groups whose local latents come from their prior."""
        values = self._structure.probe.model.unravel(self._position)
        local = self._structure.local_sites
        shared = {name: value for name, value in values.items() if name not in local}
        trace = trace_model(call, constrain(shared), key)
        return {name: read_site(trace[name]) for name in self._structure.rows.sites}

    def _by_row(self, name: str, array: jax.Array) -> jax.Array:
        return rows_first(array, self._structure.rows.sites[name])

    def _replicate(self, key: jax.Array) -> Arrays:
        """A new outcome for every observed row."""
        sites = self._sites(self.call, key)
        return {
            name: self._by_row(name, simulate(site, jax.random.fold_in(key, i + 2)))
            for i, (name, site) in enumerate(sites.items())
        }

    def _replicates(self) -> tuple[Arrays, jax.Array]:
        n = len(self.row_weights)
        (name, site), *others = self._sites(self.call, self._key).items()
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
        for name, site in self._sites(self.call, self._key).items():
            observed = jnp.broadcast_to(site.value, site.shape + site.base.event_shape)
            observed = self._by_row(name, jnp.nan_to_num(observed))
            new = simulated[name].reshape(-1, *observed.shape[1:])
            outcomes[name] = jnp.concatenate([observed, new])
        return outcomes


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
        inputs = columns(data_arrays(model, name), rows.count)
        for other in set(rows.sites) - {name}:
            outcome = columns([model.outcomes[other]], rows.count)
            if any((inputs == column[:, None]).all(0).any() for column in outcome.T):
                raise ModelError(
                    f"Site '{name}' depends on the outcome of site '{other}', and such "
                    f"chains of outcomes cannot be simulated. {_REMEDY}"
                )
