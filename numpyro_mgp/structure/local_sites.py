"""The latent values, and the terms of their priors, that belong to one unit alone."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from numpyro_mgp.compute.tracing.dependence import NOBODY, SEVERAL
from numpyro_mgp.errors import ModelError
from numpyro_mgp.resampling.units import Units, spread
from numpyro_mgp.structure.clusters import linked_error
from numpyro_mgp.structure.effects import Reach
from numpyro_mgp.structure.rows import Rows


def local_values(
    reach: Reach, rows: Rows, units: Units, learnt: Collection[str], global_sites: Collection[str]
) -> np.ndarray:
    """Each value's unit, in the sites whose values each serve one unit alone."""
    model = reach.probe.model
    local = np.full(model.size, NOBODY)
    sites = {k: at.index for k, at in model.latents.items() if k not in global_sites}
    if units.table is not None or units.kind == "members of pairs":
        return local
    for of_row in (x for x in (units.of_row, units.second) if x is not None):
        owners = reach.dependence.input_owners(spread(of_row, rows.of_term, NOBODY))
        own = {
            k: at
            for k, at in sites.items()
            if SEVERAL not in owners[at] and (owners[at] >= 0).any()
        }
        scalars = [k for k, at in own.items() if at.stop - at.start == 1 and k not in learnt]
        # A lone scalar is the coefficient of a rare level; one for most units is an effect.
        covered, count = (
            len(set(owners[model.mask_of(scalars)])),
            len(pd.unique(of_row[of_row >= 0])),
        )
        is_loop = covered > max(count / 2, 1)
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


def lone_sites(reach: Reach, rows: Rows, units: Units, skipped: Collection[str]) -> list[str]:
    """Those with a value that one group has and most do not, such as one state's effect.

    They are not that group's latents, whose interval its own rows could give.
    """
    if units.kind != "groups":
        return []
    model, sizes = reach.probe.model, np.bincount(units.of_row[units.of_row >= 0])
    owners = reach.dependence.input_owners(spread(units.of_row, rows.of_term, NOBODY))
    owners[(owners >= 0) & (sizes[owners.clip(0)] == 1)] = NOBODY
    is_by_row = reach.dependence.input_owners(rows.of_term) != SEVERAL
    names = [name for name in model.latents if name not in skipped]
    scalars = [name for name in names if model.mask_of([name]).sum() == 1]
    found = []
    for family in (scalars, *([name] for name in names if name not in scalars)):
        mask = model.mask_of(family)
        counts = np.bincount(owners[mask & (owners >= 0)], minlength=units.count)
        usual = np.median(counts[sizes > 1])
        # A site of its own for the groups' fixed effects, or for imputed values, is local.
        is_local = SEVERAL not in owners[mask] and (usual > 0 or is_by_row[mask].all())
        if counts.max() > usual and (family is scalars or not is_local):
            found += family
    return found


def unshared_error(reach: Reach, units: Units, local: np.ndarray) -> ModelError | None:
    if (local < 0).all() or np.any(reach.dependence.moving(reach.is_data) & (local < 0)):
        return None
    return ModelError(
        f"The {units.kind} share no parameter, so resampling them would leave each posterior "
        "as it is. Use `Bayes`, or pass finer `groups`."
    )
