"""Predictive resampling: the loop that runs any engine's paths, for any bags."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from numpyro_mgp.bags import Bags
from numpyro_mgp.errors import check_memory
from numpyro_mgp.runtime import (
    Seed,
    as_key,
    chunk_size,
    chunks,
    concatenate,
    key_data,
    parallel_map,
    stack,
)
from numpyro_mgp.urn import draw_rows


def path(engine: Any, data: Any, state: Any, key: jax.Array, rows: jax.Array, tail: bool) -> Any:
    """One path's estimate, and its outcomes if it stops at the horizon."""

    def step(state: Any, inputs: Any) -> Any:
        rng_key, index = inputs
        row = jax.tree.map(lambda column: column[index], data)
        outcome = engine.draw(rng_key, state, row)
        return engine.update(state, row, outcome), None if tail else outcome

    keys = jax.random.split(as_key(key), len(rows) + 1)
    state, outcomes = lax.scan(step, state, (keys[1:], rows))
    return engine.estimate(engine.tail(keys[0], state) if tail else state), outcomes


def run_paths(
    seed: Seed,
    paths: Callable[[Any, np.ndarray, np.ndarray], Any],
    states: list[Any],
    bags: Bags,
    num_draws: int,
    horizon: int,
    progress_bar: bool | None,
) -> Any:
    """Call ``paths(states, keys, rows)`` on batches of every bag's paths in turn."""
    total = bags.count * num_draws
    width = sum(leaf.size for leaf in jax.tree.leaves(states[0]))
    stacked = stack(states)

    def batch(draws: np.ndarray) -> Any:
        inputs, owners = [], draws // num_draws
        for bag in np.unique(owners):
            own, weights = draws[owners == bag], bags.units.to_rows(bags[bag])
            rng = seed[own[0]].generator()
            inputs.append((key_data(rng, len(own)), draw_rows(rng, weights, len(own), horizon)))
        batch_states = jax.tree.map(lambda leaf: leaf[owners], stacked)
        return paths(batch_states, *concatenate(inputs))

    size = chunk_size(max(width, 4 * horizon))
    results = parallel_map(batch, chunks(total, size), "Paths", progress_bar)
    return jax.tree.map(lambda x: x[:total], concatenate(results))


def check_paths(bags: Bags, num_draws: int, horizon: int, state_size: int, kept: bool) -> None:
    """Refuse paths too large to run. ``kept`` says whether their rows are stored."""
    steps = horizon * (bags.count * num_draws if kept else 16)
    check_memory(16 * steps, f"Paths of {horizon:,} steps", "Shorten `horizon`.")
    check_memory(
        8 * bags.count * state_size,
        f"The states of {bags.count:,} bags",
        "Use fewer bags, or a model with fewer parameters.",
    )
