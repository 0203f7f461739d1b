"""Each unit's predictive density under the bags that left it out."""

from collections.abc import Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from numpyro_mgp.compute.batching import chunk_size
from numpyro_mgp.compute.seeds import KEY, Seed, as_key, key_data
from numpyro_mgp.compute.tracing import map_in_batches
from numpyro_mgp.model.probe import flat_terms
from numpyro_mgp.model.sites import constrain, read_site, trace_model
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.structure.owners import Structure

# For each variable of the `out_of_bag` group, its dimension and values.
Scores: TypeAlias = dict[str, tuple[str, np.ndarray]]

_LOCAL_DRAWS = 64  # of a new group's latents, for each posterior draw


def why_no_score(structure: Structure, bags: Bags) -> str | None:
    model = structure.probe.model
    if not bags.weighting.whole:
        return 'Fractional weights leave no unit out. Pass `weights="multinomial"`.'
    if (structure.units.block_size or 1) > 1:
        return "A series' left-out rows depend on their neighbours in the bag. Forecast instead."
    if structure.units.table is not None:
        return "A table's left-out units have twins in every bag. Write one row for each unit."
    if structure.units.second is not None:
        return (
            "A left-out cluster's rows share their other cluster with the bag. To score new "
            "clusters of one kind, pass those alone as `groups`."
        )
    if structure.local_sites and model.names("label"):
        return "A unit has both discrete and continuous latents. Use `az.loo` on an unbagged fit."
    for name in structure.local_sites:
        if model.sites[name].flat or not model.mask(name).all():
            return f"A new unit needs its own '{name}'. Give that site a proper, unmasked prior."
    return None


def score_units(seed: Seed, structure: Structure, bags: Bags, positions: np.ndarray) -> Scores:
    """By unit: the log of its mean density, and the effective number of draws in that mean."""
    model, rows, units = structure.probe.model, structure.rows, structure.units
    repeats = _LOCAL_DRAWS if structure.local_sites else 1

    def by_unit(position: jax.Array, key: jax.Array) -> jax.Array:
        if not structure.local_sites:
            terms = flat_terms(model.terms, position)
            return jax.ops.segment_sum(terms, structure.term_owners, units.count)
        values = {
            k: x for k, x in model.unravel(position).items() if k not in structure.local_sites
        }
        trace = trace_model(model.call, constrain(values), key)
        terms = jnp.concatenate([read_site(trace[name]).log_prob().ravel() for name in rows.sites])
        owners = [structure.term_owners[structure.probe.slices[name]] for name in rows.sites]
        return jax.ops.segment_sum(terms, np.concatenate(owners), units.count)

    def log_densities(position: jax.Array, key: jax.Array) -> jax.Array:
        each = jax.vmap(by_unit, (None, 0))(position, jax.random.split(as_key(key), repeats))
        return jax.nn.logsumexp(each, 0) - np.log(repeats)

    program, per_bag = model.trace(log_densities, KEY), len(positions) // bags.count
    keys = key_data(seed[bags.first].generator(), len(positions))

    def evaluate(draws: np.ndarray) -> np.ndarray:
        return map_in_batches(program, len(draws), lambda i: (positions[draws[i]], keys[draws[i]]))

    sums, counts = np.full((2, units.count), -np.inf), np.zeros(units.count)
    step = chunk_size(per_bag * units.count)
    for first in range(0, bags.count, step):
        members = range(first, min(first + step, bags.count))
        values = evaluate(np.arange(members.start * per_bag, members.stop * per_bag))
        absent = np.repeat([bags[bags.first + bag] == 0 for bag in members], per_bag, 0)
        values = np.where(absent, values, -np.inf)
        peak = np.where(np.isfinite(peak := values.max(0)), peak, 0).astype(float)
        scaled = np.exp(values - peak)
        with np.errstate(divide="ignore"):
            sums = np.logaddexp(sums, [k * peak + np.log(np.sum(scaled**k, 0)) for k in (1, 2)])
        counts += absent.sum(0)
    owners = {"stratum": ("unit", units.strata), "unit_of_row": ("row", units.of_row)}
    return _table(sums, counts) | owners


def pool_scores(earlier: xr.Dataset, table: Mapping[str, tuple[str, np.ndarray]]) -> Scores:
    """The table for the bags of a fit's group and of a new table together."""
    sums, total = np.array(-np.inf), np.zeros(())
    for part in earlier, {name: values for name, (_, values) in table.items()}:
        elpd, ess, counts = (np.asarray(part[name]) for name in ("elpd", "ess", "num_draws"))
        with np.errstate(all="ignore"):
            first = elpd + np.log(counts)
            own = np.nan_to_num([first, 2 * first - np.log(ess)], nan=-np.inf, neginf=-np.inf)
        sums, total = np.logaddexp(sums, own), total + counts
    return {**table, **_table(sums, total)}


def _table(sums: np.ndarray, counts: np.ndarray) -> Scores:
    """``sums`` are the logs of the summed densities, and of their summed squares."""
    with np.errstate(all="ignore"):
        elpd, ess = sums[0] - np.log(counts), np.exp(2 * sums[0] - sums[1])
    return {"elpd": ("unit", elpd), "ess": ("unit", ess), "num_draws": ("unit", counts)}
