"""The latent values, and the terms of their priors, that belong to one unit alone."""

from collections.abc import Collection

import numpy as np

from numpyro_mgp.compute.tracing.dependence import NOBODY, SEVERAL
from numpyro_mgp.errors import ModelError
from numpyro_mgp.resampling.units import Units, spread
from numpyro_mgp.structure.clusters import linked_error
from numpyro_mgp.structure.doubts import quoted
from numpyro_mgp.structure.effects import Reach
from numpyro_mgp.structure.rows import Rows


def local_values(
    reach: Reach, rows: Rows, units: Units, learnt: Collection[str], global_sites: Collection[str]
) -> np.ndarray:
    """Each value's unit, in the sites whose values each serve one unit alone."""
    model = reach.probe.model
    local = np.full(model.size, NOBODY)
    sites = {k: at.index for k, at in model.latents.items() if k not in global_sites}
    ways = [units.of_row] if units.second is None else [units.of_row, units.second]
    for of_row in ways if units.table is None and units.kind != "members of pairs" else ():
        owners = reach.dependence.input_owners(spread(of_row, rows.of_term, NOBODY))
        own = {
            k: at
            for k, at in sites.items()
            if owners[at].min(initial=0) > SEVERAL and owners[at].max(initial=NOBODY) >= 0
        }
        scalars = [k for k, at in own.items() if at.stop - at.start == 1 and k not in learnt]
        # A lone scalar is the coefficient of a rare level; one for most units is an effect.
        is_loop = (
            2 * len(set(owners[model.mask_of(scalars)])) > len(np.unique(of_row[of_row >= 0])) > 2
        )
        for name, at in own.items():
            if local[at].max() >= 0:
                raise ModelError(
                    f"Site '{name}' has a value for each cell of the two-way clusters, which "
                    "cannot be copied with them. Sum it out of the model, or pass one set of "
                    "`groups`."
                )
            if is_loop or name not in scalars:
                local[at] = owners[at]
    return local


def with_priors(
    reach: Reach, owners: np.ndarray, local: np.ndarray, global_sites: Collection[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Give each unit the prior terms of its latents, and the latents that only those terms read."""
    probe, model = reach.probe, reach.probe.model
    unread = ~reach.dependence.moving(reach.is_data) & ~model.mask_of(global_sites)
    while True:
        priors = np.where(reach.is_data, NOBODY, model.dependence.output_owners(local))
        if (priors == SEVERAL).any():
            name = probe.site_at(int(np.argmax(priors == SEVERAL)))
            read = model.dependence.moving(probe.slices[name]) & (local >= 0)
            raise linked_error([model.latent_at(int(read.argmax()))])
        found = model.dependence.input_owners(priors)
        if not (new := unread & (local == NOBODY) & (found >= 0)).any():
            return np.where(reach.is_data, owners, priors), local
        local = np.where(new, found, local)


def lone_cluster_error(
    reach: Reach, rows: Rows, units: Units, skipped: Collection[str]
) -> ModelError | None:
    """The error for a parameter that one group has and most do not, such as one state's effect."""
    model = reach.probe.model
    sizes = np.bincount(units.of_row[units.of_row >= 0])
    owners = reach.dependence.input_owners(spread(units.of_row, rows.of_term, NOBODY))
    owners = np.where((owners >= 0) & (sizes[owners] > 1), owners, np.minimum(owners, NOBODY))
    if units.kind != "groups" or owners.max() < 0:
        return None
    by_row = reach.dependence.input_owners(rows.of_term)
    sites = {
        k: np.arange(model.size)[at.index] for k, at in model.latents.items() if k not in skipped
    }
    scalars = [x for x in sites.values() if len(x) == 1]
    vectors = [x for x in sites.values() if len(x) > 1]
    for index in (np.concatenate([np.zeros(0, int), *scalars]), *vectors):
        own = owners[index]
        counts = np.bincount(own[own >= 0], minlength=units.count)
        is_vector = any(index is x for x in vectors)
        usual = np.median(counts[sizes > 1])
        is_effect = own.min(initial=0) > SEVERAL and (
            usual > 0 or by_row[index].min(initial=0) > SEVERAL
        )
        if counts.max() > usual and not (is_vector and is_effect):
            name = model.latent_at(int(index[own == counts.argmax()][-1]))
            return ModelError(
                f"A value of site '{name}' is informed by one group alone, as the effect on a "
                "single treated cluster is, and one cluster cannot show its variance. Pool it "
                "with other groups, or pass finer `groups`. To go on, with an interval for that "
                f"value that is not protected, pass `global_sites={quoted([name])}`."
            )
    return None
