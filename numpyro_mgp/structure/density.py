"""The log density of a bag: the model's terms, each counted as often as its unit."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.model.probe import Probe, evaluate
from numpyro_mgp.resampling.units import spread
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
    pairs = ((density.weights[name], values) for name, values in density.baseline.items())
    return sum(float(np.sum(weights * values, dtype=float)) for weights, values in pairs)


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

    The position lists every parameter's copies in turn. Layer k evaluates the model
    on the k-th copies, and counts the terms of the units drawn more than k times.
    """

    terms: Program
    weights: dict[str, Any]
    baseline: dict[str, Any]
    copies: Any  # of each parameter
    is_local: Any
    reference: Any  # a finite stand-in for the copies that a layer lacks

    BY_BAG = ("weights", "copies")

    def value_and_grad(self, position: jax.Array, differentiate: Any) -> Any:
        first = jnp.cumsum(self.copies) - self.copies

        def layer(k: jax.Array, position: jax.Array) -> jax.Array:
            present = ~self.is_local | (k < self.copies)
            values = jnp.take(position, first + k * self.is_local, mode="clip")
            terms = self.terms(jnp.where(present, values, self.reference))
            return weighted_sum(terms, jax.tree.map(lambda w: w > k, self.weights), self.baseline)

        def add(k: jax.Array, totals: Any) -> Any:
            return jax.tree.map(jnp.add, totals, differentiate(lambda x: layer(k, x))(position))

        depth = jnp.max(jnp.array([w.max() for w in self.weights.values()])).astype(int)
        return lax.fori_loop(0, depth, add, (jnp.zeros(()), jnp.zeros_like(position)))


@dataclass(frozen=True)
class Densities:
    """Makes the density of any bag. All have one shape, and so share their programs."""

    probe: Probe
    structure: Structure | None  # None if the data will not be resampled
    layered: bool
    baseline: dict[str, Any]
    reference: np.ndarray
    rates: np.ndarray | float = 1.0  # that multiply the terms

    @classmethod
    def create(cls, probe: Probe, structure: Structure | None, rates: Any = 1.0) -> "Densities":
        layered = structure is not None and bool(structure.local_sites)
        blank = cls(probe, structure, layered, {}, probe.position, rates)
        zeros = blank._by_site(np.zeros(len(probe.values)))
        return replace(blank, baseline=zeros)

    def centred_at(self, position: np.ndarray) -> "Densities":
        """The same densities less a constant, most precise near ``position``."""
        values = np.nan_to_num(evaluate(self.probe.model.terms, position)[0], posinf=0, neginf=0)
        return replace(self, baseline=self._by_site(values), reference=position)

    def copies(self, counts: np.ndarray | None) -> np.ndarray:
        """How many copies of each parameter a bag's position holds."""
        if not self.layered or counts is None:
            return np.ones(self.probe.model.size, np.int32)
        return spread(counts, self.owners, 1).astype(np.int32)

    @property
    def owners(self) -> np.ndarray:
        """Each parameter's unit, or -1 if it has one copy in every bag."""
        if self.structure is None or not self.layered:
            return np.full(self.probe.model.size, -1)
        return self.structure.parameter_owners

    def __call__(self, counts: np.ndarray | None = None) -> Density | LayeredDensity:
        """The density for these counts of the units, or for the data as they are."""
        terms = self.probe.model.terms
        if counts is None or self.structure is None:
            weights = self._by_site(self.rates * np.ones(len(self.probe.values)))
        else:
            weights = self._by_site(self.rates * spread(counts, self.structure.term_owners, 1))
        if not self.layered:
            return Density(terms, weights, self.baseline)
        reference = self.reference.astype(float_dtype())
        copies, is_local = self.copies(counts), self.owners >= 0
        return LayeredDensity(terms, weights, self.baseline, copies, is_local, reference)

    def _by_site(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        sites = self.probe.model.sites
        return {
            name: values
            for name, values in self.probe.split(vector.astype(float_dtype())).items()
            if self.layered or sites[name].kind != "latent"
        }
