"""Find random effects, and the clusters of rows that share them."""

from collections.abc import Mapping, Sequence

import numpy as np

from numpyro_mgp.errors import ModelError
from numpyro_mgp.model.probe import NOBODY, Probe
from numpyro_mgp.structure.rows import Rows

# With fewer clusters, the user must choose between resampling them and the rows.
MIN_CLUSTERS = 5


def hierarchical_sites(probe: Probe) -> list[str]:
    """The latent sites whose distribution is itself inferred, centred or not.

    A scalar counts only as one of many that each serve some of the rows, as effects
    written in a Python loop do.
    """
    model = probe.model
    observed = probe.select(model.names("observed", "factor"))
    scalars = [name for name in model.latents if model.mask_of([name]).sum() == 1]
    found = []
    for name in model.latents:
        others = ~model.mask_of([name])
        if name in scalars and (
            len(scalars) < MIN_CLUSTERS
            or not 0 < (probe.moved_by(~others) & observed).sum() < observed.sum() / 2
        ):
            continue
        centred = (probe.moved_by(others) & probe.select([name])).any()
        if centred or _is_scaled(probe, name, others, observed):
            found.append(name)
    looped = len(set(found) & set(scalars)) >= MIN_CLUSTERS
    return [name for name in found if looped or name not in scalars]


def _is_scaled(probe: Probe, name: str, others: np.ndarray, observed: np.ndarray) -> bool:
    """Whether a standard latent has a scale: a parameter that is idle when it is zero."""
    model = probe.model
    if model.sites[name].flat or model.prior_mean[~others].any():
        return False
    at_zero = probe.at(np.where(others, probe.position, 0))
    if not np.isfinite(at_zero.values).all():
        return False
    # Normal, Student-t and Laplace densities of unit scale lie in this range at zero.
    peak = at_zero.values[probe.slices[name]].sum() / (~others).sum()
    if not -1.2 < peak < -0.6:
        return False
    return bool((others & probe.moving(observed) & ~at_zero.moving(observed)).any())


def random_effects(probe: Probe, rows: Rows, sites: Sequence[str]) -> dict[str, np.ndarray]:
    """For each hierarchical site whose values serve clusters, each row's cluster."""
    model = probe.model
    scalars = [name for name in sites if model.mask_of([name]).sum() == 1]
    effects = {name: [name] for name in sites if name not in scalars}
    effects |= {name: scalars for name in scalars[:1]}
    found = {k: _clusters(probe, rows, model.mask_of(names)) for k, names in effects.items()}
    return {name: labels for name, labels in found.items() if labels is not None}


def coarsest_clusters(found: Mapping[str, np.ndarray], rows: Rows) -> tuple[str, np.ndarray]:
    """The random effect whose clusters hold those of all the others."""
    coarsest = min(found, key=lambda name: len(np.unique(found[name])))
    labels = found[coarsest]
    remedy = (
        "Pass `groups=` with each row's independent unit, or name the effects to hold "
        "fixed in `global_sites`."
    )
    for name, finer in found.items():
        if np.unique([finer, labels], axis=1).shape[1] > len(np.unique(finer)):
            raise ModelError(
                f"Sites '{coarsest}' and '{name}' are crossed random effects, so no "
                f"clusters of rows are independent. {remedy}"
            )
    count = len(np.unique(labels[rows.present]))
    if count < min(MIN_CLUSTERS, rows.present.sum()):
        raise ModelError(
            f"Site '{coarsest}' is a random effect with only {count} levels, too few to "
            f"resample by default. {remedy}"
        )
    return coarsest, labels


def _clusters(probe: Probe, rows: Rows, own: np.ndarray) -> np.ndarray | None:
    """The sets of rows that the masked parameters link, or None if they link them all.

    Each value starts with a random code. Passing ORs between values and rows until
    nothing changes leaves every connected set with a code of its own.
    """
    model = probe.model
    is_data = rows.of_term >= 0
    first = np.arange(model.size) == own.argmax()
    touched = probe.moved_by(own) & is_data
    if (probe.moved_by(first) & is_data).sum() == touched.sum() > 0:
        return None  # a coefficient, which moves every row
    bits = np.random.default_rng(0).integers(2**64, size=(3, model.size), dtype=np.uint64)
    codes = own * (np.bitwise_and.reduce(bits) | np.uint64(1) << bits[0] % 64)
    for _ in range(3):
        by_row = np.zeros(rows.count, np.uint64)
        np.bitwise_or.at(by_row, rows.of_term[is_data], probe.codes_to_terms(codes)[is_data])
        by_term = is_data * by_row[rows.of_term]
        codes, previous = codes | own * probe.codes_to_parameters(by_term), codes
        if np.array_equal(codes, previous):
            break
    else:
        return None  # overlapping, like a spline basis
    if len(np.unique(by_row[by_row > 0])) < 2:
        return None
    labels = np.unique(by_row, return_inverse=True)[1]
    # A row with no effect, as in an unclustered control arm, stands alone.
    return np.where(by_row > 0, labels, NOBODY - np.arange(rows.count))
