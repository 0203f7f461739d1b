"""The log density of a bag: the model's terms, each counted as often as its unit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import prod
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.tracing.dependence import NOBODY
from numpyro_mgp.compute.tracing.derivatives import Function
from numpyro_mgp.compute.trees import Array
from numpyro_mgp.model.probe import Probe, evaluate
from numpyro_mgp.resampling.units import spread
from numpyro_mgp.structure.counted import Counted
from numpyro_mgp.structure.owners import Structure

BySite: TypeAlias = Mapping[str, Array]
ValueAndGrad: TypeAlias = tuple[jax.Array, jax.Array]
# `jax.value_and_grad`, or its like in forward mode.
Differentiate: TypeAlias = Callable[[Function], Callable[[jax.Array], ValueAndGrad]]


def weighted_sum(terms: dict[str, jax.Array], weights: BySite, baseline: BySite) -> jax.Array:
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
    weights: BySite
    baseline: BySite

    BY_BAG = ("weights",)

    def __call__(self, position: jax.Array) -> jax.Array:
        return weighted_sum(self.terms(position), self.weights, self.baseline)

    def value_and_grad(self, position: jax.Array, differentiate: Differentiate) -> ValueAndGrad:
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
    weights: BySite
    baseline: BySite
    layers: tuple[BySite, ...]  # for each way, how often each term's unit was drawn
    copies: Array  # of each parameter
    way: Array  # of each parameter's unit, or NOBODY if it is global
    reference: Array  # a finite stand-in for the copies that a layer lacks

    BY_BAG = ("weights", "layers", "copies")

    def value_and_grad(self, position: jax.Array, differentiate: Differentiate) -> ValueAndGrad:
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

        def add(k: jax.Array, totals: ValueAndGrad) -> ValueAndGrad:
            return jax.tree.map(jnp.add, totals, differentiate(lambda x: layer(k, x))(position))

        return lax.fori_loop(0, prod(depths), add, (jnp.zeros(()), jnp.zeros_like(position)))


@dataclass(frozen=True)
class Densities:
    """Makes the density of any bag. All have one shape, and so share their programs."""

    counted: Counted
    baseline: BySite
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
            else spread(self.structure.units.ways, self.owners, NOBODY)
        )
        copied = np.unique(ways[ways >= 0])
        return copied.tolist(), np.where(ways < 0, NOBODY, np.searchsorted(copied, ways)).astype(
            np.int32
        )

    def _by_site(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        sites, by_site = self.probe.model.sites, self.counted.by_site(vector)
        given = {k: x for k, x in by_site.items() if sites[k].kind != "latent"}
        return by_site if self.layered or not given else given
