"""The population that a model predicts, given one draw of its parameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import as_key, key_data
from numpyro_mgp.compute.tracing import Program, run
from numpyro_mgp.compute.trees import Array, Tree
from numpyro_mgp.data.columns import Columns, columns_of, is_traced
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.fitting.means import mean_of
from numpyro_mgp.fitting.preprocessing import Point, Rerun, TraceFn, hold_preprocessing
from numpyro_mgp.functionals.population import (
    NUM_REPLICATES,
    Arrays,
    Population,
    Recorded,
    Statistic,
    pick,
)
from numpyro_mgp.model import families
from numpyro_mgp.model.indices import check_indices
from numpyro_mgp.model.site_tables import unravel
from numpyro_mgp.model.sites import Site, read_site, simulate, uncensored
from numpyro_mgp.structure.owners import Structure
from numpyro_mgp.structure.simulable import check_simulable, rows_first

REMEDY = "Leave out `functional`, and compute what you need from the parameter draws."


@dataclass(frozen=True, eq=False)
class ModelPopulation(Population):
    """Its outcomes are those before any censoring."""

    _structure: Structure
    _position: jax.Array
    _changed: TraceFn | None = None  # the model under an intervention

    def _rebound(self) -> Self:
        fitted, points = columns_of(self._structure.probe.model.call), self._trial_points()
        rerun = hold_preprocessing(self._rerun, fitted, points)
        if not any(map(is_traced, (changed := columns_of(self.call)).values())):
            self._check_change(rerun, points[0], _has_new_codes(fitted, changed))
        return replace(self, _changed=rerun)

    def _means(self) -> Arrays:
        def means(key: jax.Array) -> Arrays:
            return {k: self._by_row(k, mean_of(x, key)) for k, x in self._sites(key).items()}

        return self._over_new_groups(means)

    def _expectations(self, statistic: Statistic, site: str | None) -> jax.Array:
        name = pick({name: name for name in self._structure.outcome_sites}, site)

        def exact(key: jax.Array) -> jax.Array:
            own = self._sites(key)[name]

            def at(point: jax.Array) -> jax.Array:
                values = statistic.of_law(own.base, point)
                return self._by_row(name, jnp.broadcast_to(values, own.shape))

            return jax.vmap(at)(jnp.asarray(statistic.points))

        try:
            return self._over_new_groups(exact)
        except NotImplementedError:
            return super()._expectations(statistic, name)

    def _over_new_groups(self, fn: Callable[[jax.Array], Tree]) -> Tree:
        if not has_fresh_latents(self._structure):
            return fn(self._key)
        replicates = jax.vmap(fn)(jax.random.split(self._key, NUM_REPLICATES))
        return jax.tree.map(lambda values: values.mean(0), replicates)

    def _classes(self, site: str | None) -> np.ndarray:
        law = pick(self._sites(self._key), site).base
        if not families.is_enumerable(law):
            raise ModelError(
                f"A {type(law).__name__} outcome has no fixed classes. Use `survival` for the "
                "probability that it exceeds a value."
            )
        return np.arange(len(law.enumerate_support(expand=False)))

    def _recorded(self) -> dict[str, Recorded]:
        structure, found = self._structure, {}
        model = structure.probe.model
        for name, site in self._read(self._rerun, self._key).items():
            is_right = isinstance(site.base, dist.RightCensoredDistribution)
            if isinstance(site.base, families.CENSORED) and not (
                is_right and np.prod(site.shape) == structure.rows.count
            ):
                raise ModelError(
                    f"Site '{name}' is censored, and can be corrected only if it has one "
                    "right-censored time for each row. Leave out `randomised` and `propensity`."
                )
            if name in structure.trial_sites:
                raise ModelError(
                    f"The trials of site '{name}' are resampled, and only rows can be corrected. "
                    "Write one row for each trial, or leave out `randomised` and `propensity`."
                )
            shape, event = site.shape + site.base.event_shape, (None,) * site.base.event_dim
            arrays = model.outcomes[name], model.mask(name)[..., *event]
            values, seen = (by_row(structure, name, np.broadcast_to(x, shape)) for x in arrays)
            found[name] = Recorded(values, seen)
            if is_right:
                censored = self._by_row(name, jnp.broadcast_to(site.base.censored, shape))
                found[name] = Recorded(values.ravel(), seen.ravel(), censored.ravel())
        return found

    @property
    def _rerun(self) -> Rerun:
        """For new groups, whose local latents come from their prior. Imputed values stay."""
        structure = self._structure
        return Rerun(self.call, [k for k in structure.local_sites if k not in structure.imputed])

    def _point(self, position: Tree, key: Array) -> Point:
        local = self._rerun.fresh
        values = unravel(self._structure.probe.model.latents, position)
        return Point({}, {name: x for name, x in values.items() if name not in local}, key)

    def _trial_points(self) -> list[Point]:
        """The probe's position may have coefficients so small that they hide a column."""
        position, rng = self._structure.probe.position, np.random.default_rng(0)
        positions = position, position + rng.uniform(0.2, 0.5, len(position))
        return [self._point(x.astype(float_dtype()), key_data(rng)) for x in positions]

    def _check_change(self, rerun: TraceFn, point: Point, has_new_codes: bool) -> None:
        """Later steps would clip an index that is out of range, and fill in a NaN."""

        def read(point: Point) -> dict[str, tuple[jax.Array, jax.Array]]:
            trace = rerun(point._replace(key=as_key(point.key)))
            sites = {name: read_site(trace[name]) for name in self._structure.rows.sites}
            return {k: (x.log_prob(), is_undefined(x) & x.mask) for k, x in sites.items()}

        with jax.core.eval_context():
            program = Program.trace(read, point)
            if has_new_codes:
                rows, remedy = [len(self.row_weights)], "Change it to a level that the data have."
                terms = program.select(lambda found: [x[0] for x in found.values()])
                check_indices(terms, point, rows=rows, remedy=remedy)
            found = run(program.select(lambda found: {k: x[1] for k, x in found.items()}), point)
        for name, bad in jax.device_get(found).items():
            if bad.any():
                raise DataError(
                    f"Site '{name}' has no valid distribution at {bad.sum()} rows under this "
                    f"change, the first at {np.argwhere(np.atleast_1d(bad))[0].tolist()}. Check it "
                    "for NaN, or for values outside the model's domain."
                )

    def _read(self, rerun: TraceFn, key: jax.Array) -> dict[str, Site]:
        trace = rerun(self._point(self._position, key))
        return {name: read_site(trace[name]) for name in self._structure.outcome_sites}

    def _sites(self, key: jax.Array) -> dict[str, Site]:
        sites = self._read(self._changed or self._rerun, key)
        return {name: uncensored(site) for name, site in sites.items()}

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
        single = not others and np.prod(site.shape) == n and not has_fresh_latents(self._structure)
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


def is_undefined(site: Site) -> jax.Array:
    """Which terms have no distribution, as where a covariate is NaN."""
    law = uncensored(site).base
    anything = jnp.zeros(site.shape + law.event_shape, jnp.result_type(site.value))
    found = jnp.isnan(law.log_prob(law.support.feasible_like(anything)))
    # This one's density hides a NaN.
    return found | jnp.isnan(law.logits) if isinstance(law, dist.BernoulliLogits) else found


def by_row(structure: Structure, name: str, array: np.ndarray) -> np.ndarray:
    """`rows_first` of data, which stay known while a functional is traced."""
    axes = structure.rows.sites[name].axes
    moved = np.moveaxis(array, axes, range(len(axes)))
    return moved.reshape(structure.rows.count, *moved.shape[len(axes) :])


def has_fresh_latents(structure: Structure) -> bool:
    return bool(_fresh_sites(structure))


def _fresh_sites(structure: Structure) -> list[str]:
    """The local latents, and labels, but for imputed covariates and what ``obs_mask`` fills in."""
    filled = [k.removesuffix("_observed") + "_unobserved" for k in structure.rows.sites]
    names = dict.fromkeys([*structure.local_sites, *structure.redrawn])
    return [name for name in names if name not in (*filled, *structure.imputed)]


def _has_new_codes(fitted: Columns, changed: Columns) -> bool:
    """Whether whole numbers or labels took values that the fit's check of indices has not met."""
    pairs = ((fitted[path].values, x.values) for path, x in changed.items() if path in fitted)
    return any(
        not pd.Series(np.ravel(new)).isin(np.ravel(old)).all()
        for old, new in pairs
        if old.dtype.kind in "iuO"
    )


def check_population(structure: Structure, finite: bool) -> None:
    """Refuse a model for which a population of new rows is not defined."""
    check_simulable(structure, REMEDY, as_observed=finite)
    model, rows = structure.probe.model, structure.rows
    if any(site.length != rows.count for site in rows.sites.values()):
        raise ModelError(
            f"Sites {list(rows.sites)} are separate samples, not one population. {REMEDY}"
        )
    for name in _fresh_sites(structure):
        random = name in structure.hierarchical or structure.units.kind == "rows"
        if name not in structure.redrawn or not (random or name not in model.latents) or finite:
            raise ModelError(
                f"Site '{name}' has values for each of the {structure.units.kind}, and "
                "new ones can be drawn only from a proper, learnt prior and with "
                f"`tail=True`. Name it in `global_sites` to hold it fixed. {REMEDY}"
            )
    if structure.imputed and finite:
        raise ModelError(f"Sites {structure.imputed} are imputed, so use `tail=True`.")
    for name in rows.sites:
        if not (model.mask(name).size == rows.count or model.mask(name).all()) and finite:
            raise ModelError(
                f"Site '{name}' is partly masked, so a finite population has gaps. Use `tail=True`."
            )
    # The trace holds other outcomes at their observed values, so they could not vary.
    if structure.chained:
        raise ModelError(
            f"{structure.chained}, and such chains of outcomes cannot be simulated. {REMEDY}"
        )
