"""The terms of a model's log density as one vector, and their derivatives."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.tracing import Program, run
from numpyro_mgp.compute.tracing.derivatives import pull_back, push_forward
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.model.traced import TracedModel


def flat_terms(terms: Program, position: jax.Array) -> jax.Array:
    return ravel_pytree(terms(position))[0]


def _forward(terms: Program, position: jax.Array, tangents: jax.Array) -> jax.Array:
    return push_forward(terms, partial(flat_terms, terms), position, tangents)


def _backward(terms: Program, position: jax.Array, weights: jax.Array) -> Tree:
    return pull_back(terms, partial(flat_terms, terms), position, weights)


def evaluate(
    terms: Program, position: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """All terms as one vector, and the gradient of their weighted sum."""
    if weights is None:
        weights = np.ones(sum(x.size for x in jax.tree.leaves(terms.shapes)), float_dtype())
    return run(terms, *(np.asarray(x, float_dtype()) for x in (position, weights)), how=_backward)


@dataclass(frozen=True)
class Probe:
    """The terms of all sites as one vector, around one ordinary position."""

    model: TracedModel
    position: np.ndarray

    @cached_property
    def slices(self) -> dict[str, slice]:
        slices, stop = {}, 0
        for name, aval in self.model.terms.shapes.items():
            slices[name] = slice(stop, stop := stop + aval.size)
        return slices

    @cached_property
    def values(self) -> np.ndarray:
        return evaluate(self.model.terms, self.position)[0]

    def at(self, position: np.ndarray) -> "Probe":
        return replace(self, position=position)

    def select(self, names: Iterable[str]) -> np.ndarray:
        """A mask over the terms of the named sites."""
        mask = np.zeros(len(self.values), bool)
        for name in names:
            mask[self.slices[name]] = True
        return mask

    def split(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """Arrange the last axis by site."""
        return {
            name: vector[..., at].reshape(vector.shape[:-1] + self.model.sites[name].shape)
            for name, at in self.slices.items()
        }

    def site_at(self, index: int) -> str:
        return next(name for name, at in self.slices.items() if index < at.stop)

    def jacobian(self, parameters: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """The derivatives of the masked terms by the indexed parameters."""
        indices = np.arange(self.model.size)
        return np.stack([self.slopes(indices == j)[terms] for j in parameters], axis=1)

    def slopes(self, tangent: np.ndarray) -> np.ndarray:
        """The derivatives of all terms along one direction."""
        inputs = (x.astype(float_dtype()) for x in (self.position, tangent[None]))
        return run(self.model.terms, *inputs, how=_forward)[0]

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        """The gradient of a weighted sum of the terms."""
        return evaluate(self.model.terms, self.position, weights)[1]
