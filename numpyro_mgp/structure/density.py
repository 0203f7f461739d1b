"""The log density of a bag: the model's terms, each counted as often as its unit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import lax

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.tracing.dependence import NOBODY
from numpyro_mgp.model.probe import Probe, evaluate
from numpyro_mgp.model.traced import without_nan
from numpyro_mgp.resampling.units import Units, spread
from numpyro_mgp.structure.owners import Structure


def weighted_sum(
    terms: dict[str, jax.Array], weights: dict[str, Any], baseline: dict[str, Any]
) -> jax.Array:
    """Sum the terms, less a baseline that keeps a float32 sum of many rows precise."""
    total = jnp.zeros(())
    for name, values in terms.items():
        if name in weights:
            weight = weights[name]
            # A row that is left out may have a density of zero.
            values = jnp.where(weight > 0, weight * (values - baseline[name]), 0)
        total += values.sum()
    return total


def offset(density: "Density | LayeredDensity") -> float:
    """The constant that the baseline takes off a log density."""
    parts = density.baseline, density.weights, *getattr(density, "layers", ())
    return sum(float(np.sum(prod(x[name] for x in parts), dtype=float)) for name in parts[0])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Density:
    """A weighted log density in which all parameters are global."""

    terms: Program
    weights: dict[str, Any]
    baseline: dict[str, Any]

    BY_BAG = ("weights",)

    def __call__(self, position: jax.Array) -> jax.Array:
        return weighted_sum(self.terms(position), self.weights, self.baseline)

    def value_and_grad(self, position: jax.Array, differentiate: Any) -> Any:
        return differentiate(self)(position)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayeredDensity:
    """A bag's log density when each copy of a unit has local latents of its own.

    The position lists every parameter's copies in turn. Layer k evaluates the model on the
    k-th copies, and counts the terms of the units drawn more than k times. If both ways of
    two-way clusters have latents, there is a layer for each pair of copies.
    """

    terms: Program
    weights: dict[str, Any]
    baseline: dict[str, Any]
    layers: tuple[dict[str, Any], ...]  # for each way, how often each term's unit was drawn
    copies: Any  # of each parameter
    way: Any  # of each parameter's unit, or NOBODY if it is global
    reference: Any  # a finite stand-in for the copies that a layer lacks

    BY_BAG = ("weights", "layers", "copies")

    def value_and_grad(self, position: jax.Array, differentiate: Any) -> Any:
        first = jnp.cumsum(self.copies) - self.copies
        depths = [
            jnp.max(jnp.array([x.max() for x in way.values()])).astype(int) for way in self.layers
        ]

        def layer(index: jax.Array, position: jax.Array) -> jax.Array:
            ks = divmod(index, depths[1]) if len(depths) > 1 else (index,)
            copy = sum(k * (self.way == way) for way, k in enumerate(ks))
            values = jnp.take(position, first + copy, mode="clip")
            terms = self.terms(jnp.where(copy < self.copies, values, self.reference))
            weights = {
                name: prod((way[name] > k for way, k in zip(self.layers, ks, strict=True)), start=x)
                for name, x in self.weights.items()
            }
            return weighted_sum(terms, weights, self.baseline)

        def add(k: jax.Array, totals: Any) -> Any:
            return jax.tree.map(jnp.add, totals, differentiate(lambda x: layer(k, x))(position))

        return lax.fori_loop(0, prod(depths), add, (jnp.zeros(()), jnp.zeros_like(position)))


@dataclass(frozen=True)
class Counted:
    """The terms that a bag weights: the model's own, but with trials split by their outcome."""

    probe: Probe
    structure: Structure | None  # None if the data will not be resampled

    @cached_property
    def program(self) -> Program:
        model = self.probe.model
        if self.structure is None or not (names := self.structure.trial_sites):
            return model.terms
        return without_nan(
            model.program.select(lambda t: t["terms"] | {k: t["trials"][k][1] for k in names})
        )

    @cached_property
    def owners(self) -> list[np.ndarray]:
        """For each way of the units, each term's unit in it, or NOBODY."""
        if (structure := self.structure) is None:
            return [np.full(len(self.probe.values), NOBODY)]
        units, owners = structure.units, structure.term_owners
        if units.second is not None:
            second = spread(units.second, structure.rows.of_term, NOBODY)
            is_second = (owners >= 0) & (_ways(units)[owners] == 1)  # the priors of its latents
            return [np.where(is_second, NOBODY, owners), np.where(is_second, owners, second)]
        by_site = self.probe.split(owners)
        for name in structure.trial_sites:
            first = by_site[name][..., None]
            by_site[name] = np.where(
                first < 0, NOBODY, first + np.arange(self._shapes[name].shape[-1])
            )
        return [np.concatenate([x.ravel() for x in by_site.values()])]

    def by_site(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """Arrange the last axis, which has a value for each term."""
        vector, stop = vector.astype(float_dtype()), 0
        return {
            name: vector[..., stop : (stop := stop + x.size)].reshape(vector.shape[:-1] + x.shape)
            for name, x in self._shapes.items()
        }

    @cached_property
    def _shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self.program.shapes


def _ways(units: Units) -> np.ndarray:
    return np.zeros(units.count, int) if units.second is None else units.strata


@dataclass(frozen=True)
class Densities:
    """Makes the density of any bag. All have one shape, and so share their programs."""

    counted: Counted
    baseline: dict[str, Any]
    reference: np.ndarray
    rates: Mapping[str, float]  # that multiply some sites' terms

    @classmethod
    def create(
        cls, probe: Probe, structure: Structure | None, rates: Mapping[str, float] | None = None
    ) -> "Densities":
        blank = cls(counted := Counted(probe, structure), {}, probe.position, rates or {})
        return replace(blank, baseline=blank._by_site(np.zeros(len(counted.owners[0]))))

    @property
    def probe(self) -> Probe:
        return self.counted.probe

    @property
    def structure(self) -> Structure | None:
        return self.counted.structure

    @property
    def layered(self) -> bool:
        return self.structure is not None and bool(self.structure.local_sites)

    def centred_at(self, position: np.ndarray) -> "Densities":
        """The same densities less a constant, most precise near ``position``."""
        values = np.nan_to_num(evaluate(self.counted.program, position)[0], posinf=0, neginf=0)
        return replace(self, baseline=self._by_site(values), reference=position)

    def copies(self, counts: np.ndarray | None) -> np.ndarray:
        """How many copies of each parameter a bag's position holds."""
        if not self.layered or counts is None:
            return np.ones(self.probe.model.size, np.int32)
        return spread(counts, self.owners, 1).astype(np.int32)

    @property
    def owners(self) -> np.ndarray:
        """Each parameter's unit, or NOBODY if it has one copy in every bag."""
        if self.structure is None:
            return np.full(self.probe.model.size, NOBODY)
        return self.structure.parameter_owners

    def __call__(
        self, counts: np.ndarray | None = None, within: np.ndarray | None = None
    ) -> Density | LayeredDensity:
        """The density for these counts of the units, or for the data as they are.

        ``within`` weights the terms further, and makes no copies of latents.
        """
        by_way = [
            np.ones(len(x)) if counts is None else spread(counts, x, 1) for x in self.counted.owners
        ]
        copied, way = self._copied
        factors = [x for i, x in enumerate(by_way) if i not in copied]
        factors += [] if within is None else [within]
        weights = self._by_site(
            reduce(np.multiply, factors) if factors else np.ones(len(by_way[0]))
        )
        weights |= {name: rate * weights[name] for name, rate in self.rates.items()}
        if not self.layered:
            return Density(self.counted.program, weights, self.baseline)
        layers = tuple(self._by_site(by_way[i]) for i in copied)
        own = self.copies(counts), way, self.reference.astype(float_dtype())
        return LayeredDensity(self.counted.program, weights, self.baseline, layers, *own)

    @cached_property
    def _copied(self) -> tuple[list[int], np.ndarray]:
        """The ways whose units have latents, and which of those each parameter's is."""
        ways = (
            self.owners
            if self.structure is None
            else spread(_ways(self.structure.units), self.owners, NOBODY)
        )
        copied = np.unique(ways[ways >= 0])
        return copied.tolist(), np.where(ways < 0, NOBODY, np.searchsorted(copied, ways)).astype(
            np.int32
        )

    def _by_site(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        sites, by_site = self.probe.model.sites, self.counted.by_site(vector)
        return {k: x for k, x in by_site.items() if self.layered or sites[k].kind != "latent"}


def within_weights(structure: Structure, rng: np.random.Generator) -> np.ndarray:
    """A weight for each term, from a Bayesian bootstrap of each unit's own data.

    That is of its rows or, if it is one row of a wide table, of each site's values in that row.
    """
    rows, units, is_data = structure.rows, structure.units, structure.rows.of_term >= 0
    row = rows.of_term[is_data]
    pools, gaps = units.of_row[row], rng.standard_exponential(rows.count)[row]
    if units.kind == "rows":
        sizes = [at.stop - at.start for at in structure.probe.slices.values()]
        pools = pd.factorize(
            np.repeat(np.arange(len(sizes)), sizes)[is_data] * units.count + pools
        )[0]
        gaps = rng.standard_exponential(len(row))
    weights = np.ones(len(is_data))
    weights[is_data] = gaps * np.bincount(pools)[pools] / np.bincount(pools, gaps)[pools]
    return weights
