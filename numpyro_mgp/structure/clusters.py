"""The clusters of rows that are resampled: the user's, or those that random effects imply."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from numpyro_mgp.compute.tracing.dependence import NOBODY, SEVERAL, sole_owners
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.structure.doubts import MIN_CLUSTERS, listed, quoted, readings
from numpyro_mgp.structure.effects import Effect, Reach, joined
from numpyro_mgp.structure.rows import Rows


def named_clusters(reach: Reach, effects: Sequence[Effect], name: str) -> np.ndarray:
    """Each term's level of the latent site or the plate that ``groups`` names."""
    model, labels = reach.probe.model, np.full(len(reach.is_data), NOBODY)
    plated = {k: axis for k, x in model.sites.items() for axis, p in x.plates.items() if p == name}
    if name in model.latents:
        own = [effect.labels for effect in effects if name in effect.sites]
        labels = own[0] if own else reach.clusters([name])
    elif data := [
        k for k in plated if k in reach.probe.slices and reach.is_data[reach.probe.slices[k]].any()
    ]:
        for site in data:
            labels[reach.probe.slices[site]] = np.indices(model.sites[site].shape)[
                plated[site]
            ].ravel()
    else:
        labels = reach.clusters(k for k in plated if k in model.latents)
    if labels.max() < 1:
        raise DataError(f"`groups` is '{name}', which does not divide the data. Pass the labels.")
    return np.where(reach.is_data, labels, NOBODY)


def by_row(labels: np.ndarray, rows: Rows) -> np.ndarray:
    """The clusters of rows that those of terms make. A row that is in none stands alone."""
    is_data = rows.of_term >= 0
    return np.maximum(
        sole_owners(rows.of_term[is_data], joined(rows.of_term, labels)[is_data], rows.count), 0
    )


def spread_to_cells(labels: np.ndarray, way: int, reach: Reach, rows: Rows) -> np.ndarray:
    """Labels along one axis of a table whose every cell is a row. A square's go by ``way``."""
    (name, site), *_ = rows.sites.items()
    shape = [reach.probe.model.sites[name].shape[axis] for axis in site.axes]
    matching = [axis for axis, size in enumerate(shape) if size == len(labels)]
    if len(shape) < 2 or not matching or site.length != rows.count:
        return labels
    return labels[np.indices(shape)[matching[min(way, len(matching) - 1)]].ravel()]


def implied_clusters(
    effects: Sequence[Effect], rows: Rows, fixed: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, str] | ModelError:
    """The coarsest random effect's clusters and a note of it, or why the user must choose.

    ``fixed`` has the clusters of the sites with fixed priors.
    """
    if obstacles := [effect for effect in effects if effect.obstacle]:
        alike = [effect for effect in obstacles if effect.obstacle == obstacles[0].obstacle]
        return obstacle_error(obstacles[0]._replace(sites=_sites(alike)))
    own = [by_row(effect.labels, rows) for effect in effects]
    labels = joined(*own)
    counts = [
        len(np.unique(x[rows.of_term[e.labels >= 0]])) for e, x in zip(effects, own, strict=True)
    ]
    coarsest = effects[int(np.argmin([x.max() for x in own]))]
    # A cluster is nested if the cluster of some one effect spans it.
    spanned = np.any([sole_owners(labels, x, labels.max() + 1) >= 0 for x in own], 0)
    if not spanned.all():
        pairs = combinations(sorted(zip(effects, own, strict=True), key=lambda x: x[0].levels), 2)
        crossed = [(a, b) for (a, x), (b, y) in pairs if _cuts(x, y) and _cuts(y, x)]
        first, second = max(crossed, key=lambda pair: pair[0].levels, default=effects[:2])
        cause = f"Sites {_called(first)} and {_called(second)} are crossed random effects."
        return _crossed_error(cause, {x.sites[0]: x.levels for x in (first, second)}, effects)
    touched = np.any([e.labels >= 0 for e in effects], 0)
    inside = labels[np.unique(rows.of_term[touched])]
    count = len(np.unique(inside))
    if count < min(MIN_CLUSTERS, len(inside)):
        few = [e for e, n in zip(effects, counts, strict=True) if n < MIN_CLUSTERS] or effects
        choices = {f"global_sites={quoted(_sites(few))}": "they are all the levels of interest"}
        if count > 1:
            choices[f"groups={quoted(few[0].sites[0])}"] = (
                "resample them, though so few show little"
            )
            cause = f"is a random effect with only {count} levels, too few to resample by default"
        else:
            cause = "is a random effect whose levels cut across the rows"
            choices[f"groups={quoted(few[0].sites[0])}"] = "its levels are the sample"
        return readings(f"Site {_called(few[0])} {cause}.", choices)
    for name, clusters in fixed.items():
        # More of them than of the clusters, which could then show the variance of few.
        levels, is_shared = clusters.max() + 1, np.bincount(clusters[clusters >= 0]).max() > 1
        if levels > count and is_shared and _cuts(by_row(clusters, rows), labels):
            cause = f"Site {_called(coarsest)} is a random effect, crossed with site '{name}'."
            return _crossed_error(cause, {name: levels, coarsest.sites[0]: count}, effects)
    is_rows = count == len(inside)
    return labels, "" if is_rows else f"The groups are the levels of site {_called(coarsest)}."


def obstacle_error(effect: Effect) -> ModelError:
    if effect.obstacle == "linked":
        return linked_error(effect.sites)
    if effect.obstacle == "opaque":
        return ModelError(
            f"The values of site {_called(effect)} serve different rows, through an operation "
            "that hides which, such as a sparse product or a callback. Index them as `u[group]`. "
            "If they are fixed features of the population, "
            f"pass `global_sites={quoted(effect.sites)}`."
        )
    return ModelError(
        f"Each row reads several values of site {_called(effect)}, as a match or a dyad reads two "
        "people's, so no clusters of rows are independent. To treat its values as the whole "
        f"population of interest, pass `global_sites={quoted(effect.sites)}`. Or use `Bayes`."
    )


def linked_error(sites: list[str]) -> ModelError:
    return ModelError(
        f"Site {listed(sites)} links the latent values of different rows or groups, as a random "
        "walk, a Gaussian process or a sum-to-zero constraint does, so they cannot be "
        "resampled. Give them independent priors, pass `groups=` with units that share "
        "none, or use `Bayes`. If the values are fixed features of the population, "
        f"pass `global_sites={quoted(sites)}`."
    )


def _cuts(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether some cluster of the first has rows in several of the second."""
    return bool((sole_owners(first, second, first.max() + 1) == SEVERAL).any())


def _called(effect: Effect) -> str:
    return listed(effect.sites)


def _sites(effects: Sequence[Effect]) -> list[str]:
    return [name for effect in effects for name in effect.sites]


def _crossed_error(cause: str, levels: Mapping[str, int], effects: Sequence[Effect]) -> ModelError:
    many = [name for name, count in levels.items() if count >= MIN_CLUSTERS]
    choices = {f"groups={quoted(many)}": "both are samples"} if len(many) == 2 else {}
    for name in many:
        choices[f"groups={quoted(name)}"] = f"its {levels[name]} levels alone are a sample"
    choices[f"global_sites={quoted(_sites(effects))}"] = "only the rows are a sample"
    return readings(f"{cause} No one set of `groups=` is independent.", choices)
