"""How hard the prior, and each unit of the data, pull on the global parameters."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from numpyro_mgp.compute.batching import chunks
from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.tracing import Program, run
from numpyro_mgp.compute.tracing.derivatives import push_forward
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.jobs.draws import Attrs
from numpyro_mgp.model.probe import flat_terms
from numpyro_mgp.structure.counted import Counted
from numpyro_mgp.structure.owners import Structure

_BATCH = 250


class PriorPull(NamedTuple):
    """The log prior's curvature in z, where the global parameters are centre + root @ z."""

    curvature: np.ndarray
    attrs: Attrs


def prior_pull(structure: Structure, centre: np.ndarray, root: np.ndarray) -> PriorPull:
    """``root @ root.T`` is the posterior covariance of the global parameters."""
    is_global, is_prior = structure.parameter_owners < 0, structure.term_owners < 0

    def slope(step: np.ndarray) -> np.ndarray:
        position = centre.astype(float)
        position[is_global] += step
        return structure.probe.at(position).gradient(is_prior)[is_global] @ root

    here = slope(0 * root[0])
    curvature = np.array([here - slope(step) for step in root.T])
    unit = root / np.linalg.norm(root, axis=1, keepdims=True)
    shares, shifts = np.sum(unit @ curvature * unit, 1), np.abs(unit @ here)
    worst = np.flatnonzero(is_global)[np.argmax(shares + shifts**2)]
    attrs = {
        "prior_share": shares.max(),
        "prior_shift": shifts.max(),
        "prior_site": structure.probe.model.latent_at(int(worst)),
    }
    return PriorPull((curvature + curvature.T) / 2, attrs)


def scores(
    counted: Counted, positions: np.ndarray, root: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each term's score by z, averaged over posterior draws, and each draw's gradient by z.

    Averaging smooths the kinks of a loss and, by Fisher's identity, turns the score of a
    group and its local latents into that of the group's marginal likelihood.
    """
    structure = counted.structure
    assert structure is not None
    terms, dtype = counted.program, float_dtype()
    tangents = np.zeros((len(root), positions.shape[1]), dtype)
    tangents[:, structure.parameter_owners < 0] = root.T

    total, gradients = np.zeros((len(root), len(counted.owners[0]))), []
    for draws in chunks(len(positions), _BATCH):
        fresh = np.diff(draws, prepend=-1) > 0  # the last batch repeats its final draw
        inputs = positions[draws].astype(dtype), fresh.astype(dtype), tangents
        by_term, by_draw = run(terms, *inputs, how=_summed_slopes, hot=True)
        total += by_term / len(positions)
        gradients.append(by_draw[fresh])
    return total.T, np.concatenate(gradients)


def _summed_slopes(
    terms: Program, positions: jax.Array, weights: jax.Array, tangents: jax.Array
) -> Tree:
    flat = partial(flat_terms, terms)

    def add(total: jax.Array, draw: Tree) -> Tree:
        slopes = push_forward(terms, flat, draw[0], tangents)
        return total + draw[1] * slopes, slopes.sum(1)

    zero = np.zeros((len(tangents), jax.eval_shape(flat, positions[0]).size), positions.dtype)
    return jax.lax.scan(add, zero, (positions, weights))
