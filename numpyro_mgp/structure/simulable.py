"""Whether a model says how to draw a new row."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from numpyro_mgp.compute.trees import Array
from numpyro_mgp.errors import ModelError
from numpyro_mgp.structure.owners import Structure
from numpyro_mgp.structure.rows import RowSite


def check_simulable(structure: Structure, remedy: str, as_observed: bool = True) -> None:
    """Refuse a model that does not say how to draw a new row.

    Unless it is wanted ``as_observed``, a row needs no censoring and no weight of its own.
    """
    _check_sites(structure, structure.outcome_sites, remedy, as_observed)


def simulated_sites(structure: Structure, remedy: str) -> list[str]:
    """The outcomes of a new unit with latents of its own, those that its labels join included."""
    model = structure.probe.model
    names = [k for k in (*structure.outcome_sites, *model.names("summed")) if model.sites[k].family]
    _check_sites(structure, names, remedy, as_observed=False)
    return names


def _check_sites(
    structure: Structure, names: Iterable[str], remedy: str, as_observed: bool
) -> None:
    model = structure.probe.model
    if structure.series:
        raise ModelError(f"{structure.series}, so rows cannot be drawn one by one. {remedy}")
    for name in names:
        site = model.sites[name]
        family: Any = site.family
        # What comes out of a `scan` seems to depend on all that goes in.
        is_hidden = site.kind == "summed" and site.in_scan
        if family is None:
            cause = "joins several outcomes through their labels, and has no one distribution"
        elif family is dist.Unit:
            cause = "is a `factor`, which has no outcome to simulate"
        elif name not in model.outcomes and not is_hidden:
            cause = "observes values that depend on latent variables"
        elif as_observed and "Censored" in family.__name__:
            cause = "is censored, and the model does not say how censoring arises"
        elif family.sample is dist.Distribution.sample:
            cause = "has a distribution with no `sample` method"
        elif as_observed and site.scaled:
            cause = "is weighted by `scale`, so its density is not that of an outcome"
        elif model.known["masks"][name] is None and not is_hidden:
            cause = "has a mask that depends on latent variables"
        else:
            continue
        raise ModelError(f"Site '{name}' {cause}. {remedy}")
    if structure.feedback:
        raise ModelError(f"{structure.feedback}, so a new row cannot be drawn from it. {remedy}")


def rows_first(array: Array, rows: RowSite) -> jax.Array:
    moved = jnp.moveaxis(array, rows.axes, range(len(rows.axes)))
    return moved.reshape(rows.length, *moved.shape[len(rows.axes) :])
