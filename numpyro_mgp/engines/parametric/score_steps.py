"""The parametric predictive rule: steps along the score, scaled by the information."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from numpyro_mgp.compute.seeds import as_key
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.engines.parametric.likelihood import BATCH, SiteLikelihood
from numpyro_mgp.engines.protocol import Future


class ScoreState(NamedTuple):
    position: Tree
    root: Tree  # root @ root.T is the inverse of the precision P


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScoreSteps:
    """The steps of a path. A row's data is its index, since the model holds the rest."""

    outcomes: dict[str, SiteLikelihood]

    def init(self, state: ScoreState) -> Tree:
        return state

    def draw(self, rng_key: jax.Array, state: ScoreState, row: jax.Array) -> Tree:
        """An outcome for each cell, and a key for any information that is simulated."""
        drawn = {}
        for i, (name, site) in enumerate(self.outcomes.items()):
            values, mask = site.cells(state.position, row)
            keys = _keys(rng_key if i == 0 else jax.random.fold_in(rng_key, i), len(mask))
            drawn[name] = jax.vmap(site.draw)(keys, values)
        return drawn, jax.random.key_data(jax.random.fold_in(rng_key, len(drawn)))

    def update(self, state: ScoreState, row: jax.Array, outcome: Tree) -> ScoreState:
        pieces = self._pieces(state.position, jnp.eye(len(state.position)), row, outcome)
        return lax.scan(rank_one, state, pieces, unroll=len(pieces[1]) < 4)[0]

    def _pieces(self, position: jax.Array, directions: jax.Array, row: Tree, outcome: Tree) -> Tree:
        drawn, key = outcome
        pieces = [
            _innovations(site, as_key(key), position, directions, row, drawn[name])
            for name, site in self.outcomes.items()
        ]
        return tuple(jnp.concatenate(parts) for parts in zip(*pieces, strict=True))

    def tail(self, rng_key: jax.Array, state: ScoreState, future: Future) -> ScoreState:
        noise = jax.random.normal(rng_key, state.position.shape)
        return state._replace(position=state.position + state.root @ noise)

    def estimate(self, state: ScoreState) -> jax.Array:
        return state.position


class Factored(NamedTuple):
    """A state whose root is root @ (I − leftᵀ @ right), with ``count`` rows of each filled."""

    position: Tree
    root: Tree
    left: Tree
    right: Tree
    count: Tree

    def turned(self, vector: jax.Array) -> jax.Array:
        return _less_updates(vector, self.right, self.left)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FactoredSteps(ScoreSteps):
    """The same steps, for far more parameters than a path has updates of rank one.

    A bag's paths then share their first root, and each stores only its updates.
    """

    rank: int = field(metadata={"static": True})

    def init(self, state: ScoreState) -> Factored:
        empty = jnp.zeros((self.rank, len(state.position)))
        return Factored(*state, empty, empty, 0)

    def update(self, state: Tree, row: jax.Array, outcome: Tree) -> Tree:
        def add(state: Factored, piece: Tree) -> Tree:
            whitened = _less_updates(piece[0], state.left, state.right)
            gain = state.turned(whitened)
            step, fall = _step_and_fall(whitened, gain, piece[1])
            left = lax.dynamic_update_index_in_dim(state.left, fall, state.count, 0)
            right = lax.dynamic_update_index_in_dim(state.right, whitened, state.count, 0)
            return state._replace(left=left, right=right, count=state.count + 1), step

        state, steps = lax.scan(add, state, self._pieces(state.position, state.root, row, outcome))
        return state._replace(position=state.position + state.root @ steps.sum(0))

    def tail(self, rng_key: jax.Array, state: Tree, future: Future) -> Tree:
        noise = state.turned(jax.random.normal(rng_key, state.position.shape))
        return state._replace(position=state.position + state.root @ noise)


def _less_updates(vector: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """(I − secondᵀ @ first) @ vector, by sums, which a CPU does faster than batched products."""
    return vector - jnp.sum(jnp.sum(first * vector, 1, keepdims=True) * second, 0)


def _keys(rng_key: jax.Array, count: int) -> jax.Array:
    return jax.random.key_data(rng_key[None] if count == 1 else jax.random.split(rng_key, count))


def _innovations(
    site: SiteLikelihood,
    rng_key: jax.Array,
    position: jax.Array,
    directions: jax.Array,
    row: jax.Array,
    outcomes: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Write a row's score as Σ g·u, with uncorrelated u of unit variance.

    The row's information is then Σ g gᵀ.
    """
    values, mask, jacobian = site.linearise(position, directions, row)
    size = jacobian.shape[1]
    # Enough draws that the simulated information has full rank.
    rounds = 2 + size // 4

    def one(key: jax.Array, values: Tree, jacobian: jax.Array, outcome: jax.Array) -> Tree:
        mean, information = site.information(as_key(key), values, rounds)
        score = site.score(values, outcome) - mean
        if site.simulated:  # the noise in the mean has added to the variance
            score *= (1 + 1 / (rounds * BATCH)) ** -0.5
        floor = 1e-4 * jnp.diag(information)

        def eliminate(carry: Tree, k: jax.Array) -> Tree:
            # A Cholesky step that skips redundant parameters, such as one of K logits.
            information, score = carry
            pivot = information[k, k]
            inverse = jnp.where(pivot > floor[k], lax.rsqrt(pivot), 0)
            column, u = information[k] * inverse, score[k] * inverse
            carry = information - jnp.outer(column, column), score - column * u
            return carry, (jacobian @ column, u)

        return lax.scan(eliminate, (information, score), jnp.arange(size), unroll=size < 4)[1]

    factors, innovations = jax.vmap(one, (0, 0, 2, 0))(
        _keys(rng_key, len(mask)), values, jacobian, outcomes
    )
    factors = jnp.where(mask[:, None, None], factors, 0).reshape(-1, len(position))
    return factors, jnp.where(mask[:, None], innovations, 0).ravel()


def rank_one(state: ScoreState, piece: Tree) -> tuple[ScoreState, None]:
    """Add g gᵀ to P, and take a step whose covariance is the fall in P⁻¹.

    Updating a square root of P⁻¹ keeps it positive definite in float32.
    """
    factor, innovation = piece
    whitened = factor @ state.root
    step, fall = _step_and_fall(whitened, state.root @ whitened, innovation)
    return ScoreState(state.position + step, state.root - jnp.outer(fall, whitened)), None


def _step_and_fall(whitened: jax.Array, gain: jax.Array, innovation: jax.Array) -> Tree:
    norm = jnp.sqrt(1 + whitened @ whitened)
    return gain * innovation / norm, gain / (norm * (norm + 1))
