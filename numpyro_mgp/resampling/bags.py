"""Bootstrap resamples, each a vector of weights on the units."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from numpyro_mgp.compute.runtime import off_turn
from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.resampling.units import Units


@dataclass(frozen=True)
class Bags:
    """``bags[i]`` is made on demand from the seed and ``i``, so none is stored."""

    units: Units
    seed: Seed
    count: int = 1
    weights: str | None = None  # "multinomial", "dirichlet", or None for the data as is
    size: int | None = None
    first: int = 0  # the bags before this one belong to the fit that these extend

    @property
    def indices(self) -> range:
        return range(self.first, self.first + self.count)

    def __getitem__(self, index: int) -> np.ndarray:
        if self.weights is None:
            return np.ones(self.units.count)
        with off_turn(self.units.count):
            return self._draw(self.seed[index].generator())

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        n, block, strata = self.units.count, self.units.block_size, self.units.strata
        if self.weights == "dirichlet":
            gaps = rng.standard_exponential(n)
            if block:  # whole blocks share a weight, and start at a random row
                gaps = gaps[(np.arange(n) + rng.integers(n)) % n // block]
            return gaps * (self.quotas / np.bincount(strata, gaps))[strata]
        if block:  # circular, so that the ends of the series are drawn as often
            size = self.quotas.sum()
            starts = rng.integers(n, size=(-(-size // block), 1))
            picks = ((starts + np.arange(block)) % n).ravel()[:size]
        elif len(self.quotas) == 1:
            picks = rng.integers(n, size=self.quotas[0], dtype=np.int32)
        else:
            order, starts, sizes = self._slots
            picks = order[starts + (rng.random(len(sizes)) * sizes).astype(int)]
        return np.bincount(picks, minlength=n).astype(float)

    def rows(self, index: int) -> np.ndarray:
        """A bag's weight on each row."""
        return self.units.to_rows(self[index])

    @cached_property
    def quotas(self) -> np.ndarray:
        """How many units each stratum gives: its share of ``size``, rounded in turn."""
        sizes = np.bincount(self.units.strata)
        total = self.size or self.units.count
        return np.diff(np.cumsum(sizes) * total // self.units.count, prepend=0)

    @cached_property
    def _slots(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The units by stratum, and the range of them that each pick is made from."""
        sizes = np.bincount(self.units.strata)
        starts = np.cumsum(sizes) - sizes
        order = np.argsort(self.units.strata, kind="stable")
        return order, np.repeat(starts, self.quotas), np.repeat(sizes, self.quotas)
