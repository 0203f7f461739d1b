"""Weighting schemes: how one resample shares its size out among the units."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from numpyro_mgp.resampling.units import Units


@dataclass(frozen=True)
class Weighting(ABC):
    """A law for the units' weights.

    Attributes:
        name: as `bag` takes it, and as a fit records it.
        whole: whether weights are counts, so that a unit is copied or left out.
    """

    name: ClassVar[str]
    whole: ClassVar[bool]

    @abstractmethod
    def draw(self, rng: np.random.Generator, units: Units, quotas: np.ndarray) -> np.ndarray:
        """A weight for each unit, or cell of a table. In stratum s they sum to ``quotas[s]``."""


class AsObserved(Weighting):
    """The data as they are."""

    name, whole = "none", True

    def draw(self, rng: np.random.Generator, units: Units, quotas: np.ndarray) -> np.ndarray:
        return units.frequencies.astype(float)


class Multinomial(Weighting):
    """The ordinary bootstrap."""

    name, whole = "multinomial", True

    def draw(self, rng: np.random.Generator, units: Units, quotas: np.ndarray) -> np.ndarray:
        n, block = units.count, units.block_size
        if units.table is not None:
            counts = np.zeros(n)
            cells = np.split(units.by_stratum, np.cumsum(np.bincount(units.strata))[:-1])
            for own, quota, size in zip(cells, quotas, units.stratum_sizes, strict=True):
                counts[own] = rng.multinomial(quota, units.frequencies[own] / size)
            return counts
        if block:  # circular, so that the ends of the series are drawn as often
            size = quotas.sum()
            starts = rng.integers(n, size=(-(-size // block), 1))
            picks = ((starts + np.arange(block)) % n).ravel()[:size]
        elif len(quotas) == 1:
            picks = rng.integers(n, size=quotas[0], dtype=np.int32)
        else:
            sizes = units.stratum_sizes
            starts, widths = np.repeat([np.cumsum(sizes) - sizes, sizes], quotas, 1)
            picks = units.by_stratum[starts + (rng.random(len(widths)) * widths).astype(int)]
        return np.bincount(picks, minlength=n).astype(float)


class Bootknife(Multinomial):
    """Hesterberg's: leave one unit of each stratum out, and draw the whole quota from the rest.

    The bootstrap of n units has (n − 1)/n of the sampling variance, and this has all of it.
    """

    name = "bootknife"

    def draw(self, rng: np.random.Generator, units: Units, quotas: np.ndarray) -> np.ndarray:
        if (units.block_size or 1) > 1:  # which have no one unit to leave out
            return super().draw(rng, units, quotas)
        sizes, order = units.stratum_sizes, units.by_stratum
        first, spare = np.cumsum(sizes) - sizes, sizes > 1
        starts, widths, left_out = np.repeat([first, sizes - spare, rng.integers(sizes)], quotas, 1)
        picks = rng.integers(widths)
        picks += starts + ((picks >= left_out) & np.repeat(spare, quotas))
        if units.table is not None:
            picks = np.searchsorted(np.cumsum(units.frequencies[order]), picks, "right")
        return np.bincount(order[picks], minlength=units.count).astype(float)


@dataclass(frozen=True)
class Padded(Bootknife):
    """The same, but every unit keeps a sliver of weight.

    A bag that misses all the units behind a parameter then gives it a wide posterior, and not
    just its prior. Those bags supply the heavy tails that so few units call for.
    """

    name, whole = "padded bootknife", False
    floor: float

    def draw(self, rng: np.random.Generator, units: Units, quotas: np.ndarray) -> np.ndarray:
        even = units.frequencies * (quotas / units.stratum_sizes)[units.strata]
        return (1 - self.floor) * super().draw(rng, units, quotas) + self.floor * even


class Dirichlet(Weighting):
    """The Bayesian bootstrap, which keeps every unit in every bag."""

    name, whole = "dirichlet", False

    def draw(self, rng: np.random.Generator, units: Units, quotas: np.ndarray) -> np.ndarray:
        n, block = units.count, units.block_size
        gaps = (
            rng.standard_exponential(n)
            if units.table is None
            else rng.standard_gamma(units.frequencies)
        )
        if block:  # whole blocks share a weight, and start at a random row
            gaps = gaps[(np.arange(n) + rng.integers(n)) % n // block]
        return gaps * (quotas / np.bincount(units.strata, gaps))[units.strata]


WEIGHTINGS = {scheme.name: scheme for scheme in (Multinomial(), Bootknife(), Dirichlet())}
