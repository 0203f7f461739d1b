"""How hard each term of the data pulls on the global parameters."""

from functools import partial

import jax
import numpy as np

from numpyro_mgp.compute.batching import chunks
from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.tracing import Program, run
from numpyro_mgp.compute.tracing.derivatives import push_forward
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.model.probe import flat_terms
from numpyro_mgp.structure.counted import Counted

_BATCH = 250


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
