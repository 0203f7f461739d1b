"""How far a right model's sampling variance can fall short of its posterior variance.

In coordinates that make a bag's posterior white, the sampling variance of a right model, with the
right unit, is the identity less the precision that resampling does not vary: the prior's, and that
of the differences between strata. `calibration` doubts the unit where it finds far less.
"""

from collections.abc import Mapping

import numpy as np

from numpyro_mgp.compute.batching import chunk_size
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.structure.owners import Structure

# With more strata than this, sums with random signs estimate their part, to within 18%.
_MAX_GRADIENTS = 64


def held_fixed(
    structure: Structure, bags: Bags, centre: np.ndarray, root: np.ndarray, curvature: np.ndarray
) -> np.ndarray:
    """That precision, for z where the global parameters are ``centre + root @ z``."""
    probe, owners, units = structure.probe.at(centre), structure.term_owners, structure.units

    def slope(weights: np.ndarray) -> np.ndarray:
        return probe.gradient(weights)[structure.parameter_owners < 0] @ root

    # A bound, as zero is for a scale, holds a parameter by the prior's slope and not its curvature.
    slopes, count = [slope(owners < 0)], len(units.stratum_sizes)
    # Each stratum adds the square of its mean score, once for every unit that it gives.
    if count > 1 and units.second is None:  # two ways are drawn apart, but are no strata
        scales, rng = np.sqrt(bags.quotas) / units.stratum_sizes, np.random.default_rng(0)
        for index in range(min(count, _MAX_GRADIENTS)):
            if count <= _MAX_GRADIENTS:
                signs = 1.0 * (np.arange(count) == index)
            else:
                signs = rng.choice([-1, 1], count) / np.sqrt(_MAX_GRADIENTS)
            slopes.append(slope(np.where(owners < 0, 0, (signs * scales)[units.strata][owners])))
    return curvature + np.transpose(slopes) @ slopes


def expected_ratios(
    by_bag: Mapping[str, np.ndarray], white: np.ndarray, fixed: np.ndarray
) -> dict[str, np.ndarray]:
    """For each entry of each variable, a lower bound on its sampling over its model variance.

    Only the part of an entry that is linear in the parameters is sure to vary between bags.

    Args:
        by_bag: draws by (bag, draw, ...).
        white: orthonormal columns, which hold each draw's z less its bag's mean.
    """
    ratios, size = {}, white.shape[1]
    for name, values in by_bag.items():
        bags, count = values.shape[:2]
        entries, freedom = values.reshape(bags, count, -1), bags * (count - 1)
        parts, step = [np.zeros(0)], chunk_size(len(white))
        for start in range(0, entries.shape[2], step):
            part = entries[..., start : start + step].astype(float)
            with np.errstate(all="ignore"):  # a constant has no ratio
                part -= part.mean(1, keepdims=True)
                part = part.reshape(len(white), -1)
                slopes = white.T @ part / np.sqrt(np.einsum("ij,ij->j", part, part))
                rest = (1 - np.sum(slopes**2, 0)) * freedom / (freedom - size)
                parts.append(1 - rest - np.sum(slopes * (fixed @ slopes), 0))
        ratios[name] = np.nan_to_num(np.concatenate(parts)).clip(0, 1)
    return ratios
