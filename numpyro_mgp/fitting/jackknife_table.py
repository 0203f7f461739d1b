"""The group of a bagged fit that lets `tighten` and `calibration` work without the model."""

from collections.abc import Callable

import numpy as np

from numpyro_mgp.fitting.expansion import Expansion, FullData
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.jackknife import Table
from numpyro_mgp.structure.owners import Structure

# The variables that grow with the bags.
BY_BAG = "x", "predicted"
# It takes three gradients for each parameter, and holds a score for each unit and parameter.
_MAX_PARAMETERS, _MAX_SCORES = 300, 2**26


def jackknife_table(
    structure: Structure,
    full: FullData,
    rate: float,
    starved: Callable[[Bags], object],
    bags: Bags,
    positions: np.ndarray,
) -> Table:
    """A `Jackknife`, with the draws and the bags in its coordinates; empty if there is none."""
    size = int(np.sum(structure.parameter_owners < 0))
    most = _MAX_PARAMETERS if full.draws is None else min(_MAX_PARAMETERS, len(full.draws) // 3)
    if not 0 < size <= most or size * structure.units.count > _MAX_SCORES:
        return {}
    if (found := Expansion.create(structure, full, rate).leave_out(starved)) is None:
        return {}
    expansion, left_out = found
    return expansion.jackknife(left_out).to_table() | {
        "x": (("pooled_draw", "axis"), expansion.coordinates(positions).astype(np.float32)),
        "predicted": (("bag", "axis"), left_out.predicted(bags).astype(np.float32)),
        "axes": (("parameter", "axis"), expansion.axes),
    }
