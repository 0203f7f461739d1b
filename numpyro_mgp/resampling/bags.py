"""Bootstrap resamples, each a vector of weights on the units."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from numpyro_mgp.compute.runtime import off_turn
from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.resampling.units import Units
from numpyro_mgp.resampling.weights import AsObserved, Weighting


@dataclass(frozen=True)
class Bags:
    """``bags[i]`` is made on demand from the seed and ``i``, so none is stored."""

    units: Units
    seed: Seed
    count: int = 1
    weighting: Weighting = field(default_factory=AsObserved)
    size: int | None = None
    first: int = 0  # the bags before this one belong to the fit that these extend

    @property
    def indices(self) -> range:
        return range(self.first, self.first + self.count)

    def __getitem__(self, index: int) -> np.ndarray:
        units = self.units
        with off_turn(units.count):
            totals = self.weighting.draw(self.seed[index].generator(), units, self.quotas)
        return totals if units.table is None else totals / np.maximum(units.frequencies, 1)

    def rows(self, index: int) -> np.ndarray:
        """A bag's weight on each row."""
        return self.units.to_rows(self[index])

    @cached_property
    def quotas(self) -> np.ndarray:
        """How many units each stratum gives: its share of ``size``, rounded in turn."""
        edges = np.cumsum(self.units.stratum_sizes, dtype=object)  # whose products cannot overflow
        return np.diff(edges * (self.size or edges[-1]) // edges[-1], prepend=0).astype(int)

    @property
    def fraction(self) -> float:
        """The size of a resample over that of the data."""
        return self.quotas.sum() / self.units.stratum_sizes.sum()
