"""One path of predictive resampling, as a pure function."""

from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax import lax

from numpyro_mgp.compute.seeds import as_key
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.engines.protocol import Future
from numpyro_mgp.engines.schedule import recorded_steps


class Rule(Protocol):
    """The part of an `Engine` that a path uses."""

    def draw(self, rng_key: jax.Array, state: Tree, row: Tree) -> Tree: ...

    def update(self, state: Tree, row: Tree, outcome: Tree) -> Tree: ...

    def tail(self, rng_key: jax.Array, state: Tree, future: Future) -> Tree: ...

    def estimate(self, state: Tree) -> Tree: ...


class PathInputs(NamedTuple):
    """What the host draws for one path."""

    key: Tree
    rows: Tree
    shares: Tree = None


def path(
    rule: Rule, data: Tree, state: Tree, key: jax.Array, rows: jax.Array, future: Future | None
) -> tuple[Tree, Tree]:
    """One path's last state, and its outcomes if no tail follows them."""

    def step(state: Tree, inputs: tuple[jax.Array, jax.Array]) -> tuple[Tree, Tree]:
        state, outcome = _step(rule, data, state, *inputs)
        return state, None if future else outcome

    keys, outcomes = jax.random.split(as_key(key), len(rows) + 1), None
    if len(rows):
        state, outcomes = lax.scan(step, state, (keys[1:], rows))
    return rule.tail(keys[0], state, future) if future else state, outcomes


def record(rule: Rule, data: Tree, state: Tree, key: jax.Array, rows: jax.Array) -> Tree:
    """The estimates along the same path, at the recorded steps."""
    keys, stops = jax.random.split(as_key(key), len(rows) + 1), recorded_steps(len(rows))

    def stretch(state: Tree, bounds: Tree) -> tuple[Tree, Tree]:
        def step(i: jax.Array, state: Tree) -> Tree:
            return _step(rule, data, state, keys[i + 1], rows[i])[0]

        state = lax.fori_loop(bounds[0], bounds[1], step, state)
        return state, rule.estimate(state)

    return lax.scan(stretch, state, (np.append(stops[:1], stops[:-1]), stops))[1]


def _step(
    rule: Rule, data: Tree, state: Tree, rng_key: jax.Array, index: jax.Array
) -> tuple[Tree, Tree]:
    row = jax.tree.map(lambda column: column[index], data)
    outcome = rule.draw(rng_key, state, row)
    return rule.update(state, row, outcome), outcome
