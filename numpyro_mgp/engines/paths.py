"""Predictive resampling: the loop that runs any engine's paths, for any bags."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from numpyro_mgp.compute.batching import chunk_size, chunks, padded, stack
from numpyro_mgp.compute.runtime import parallel_map
from numpyro_mgp.compute.seeds import Seed, as_key, key_data
from numpyro_mgp.engines.protocol import Future
from numpyro_mgp.errors import check_memory
from numpyro_mgp.jobs import Job
from numpyro_mgp.resampling.units import Units
from numpyro_mgp.resampling.urn import draw_rows, draw_shares

_NUM_RECORDED = 41
_MIN_TASKS = 8


def path(
    engine: Any, data: Any, state: Any, key: jax.Array, rows: jax.Array, future: Future | None
) -> tuple[Any, Any]:
    """One path's last state, and its outcomes if no tail follows them."""

    def step(state: Any, inputs: Any) -> Any:
        state, outcome = _step(engine, data, state, *inputs)
        return state, None if future else outcome

    keys, outcomes = jax.random.split(as_key(key), len(rows) + 1), None
    if len(rows):
        state, outcomes = lax.scan(step, state, (keys[1:], rows))
    return engine.tail(keys[0], state, future) if future else state, outcomes


def recorded_steps(horizon: int) -> np.ndarray:
    """Where a path is recorded: most often at its start, where it moves most."""
    return np.unique(np.ceil(horizon * np.linspace(0, 1, _NUM_RECORDED) ** 2).astype(np.int32))


def record(engine: Any, data: Any, state: Any, key: jax.Array, rows: jax.Array) -> Any:
    """The estimates along the same path, at the recorded steps."""
    keys, stops = jax.random.split(as_key(key), len(rows) + 1), recorded_steps(len(rows))

    def stretch(state: Any, bounds: Any) -> Any:
        def step(i: jax.Array, state: Any) -> Any:
            return _step(engine, data, state, keys[i + 1], rows[i])[0]

        state = lax.fori_loop(bounds[0], bounds[1], step, state)
        return state, engine.estimate(state)

    return lax.scan(stretch, state, (np.append(stops[:1], stops[:-1]), stops))[1]


def _step(engine: Any, data: Any, state: Any, rng_key: jax.Array, index: jax.Array) -> Any:
    row = jax.tree.map(lambda column: column[index], data)
    outcome = engine.draw(rng_key, state, row)
    return engine.update(state, row, outcome), outcome


class Inputs(NamedTuple):
    """What the host draws for one path."""

    key: Any
    rows: Any
    shares: Any = None


@dataclass(frozen=True)
class Paths:
    """A job's paths, each of ``num_steps`` single steps."""

    job: Job
    units: Units
    num_steps: int
    width: int  # the values in the largest array that one path needs
    # The further steps for which `Inputs.shares` is wanted; it costs O(n) a path.
    shared_steps: float = 0
    max_bags: int | None = None  # in one block, if their starts set a limit

    @property
    def room(self) -> int:
        """The most paths in one block."""
        return chunk_size(max(self.width, 4 * self.num_steps))

    @property
    def batch_size(self) -> int:
        """The bags in one block."""
        bags = self.job.bags_of(self.units)
        most = min(
            -(-bags.count // _MIN_TASKS), self.max_bags or chunk_size(len(bags.units.of_row))
        )
        return int(np.clip(self.room // self.job.num_draws, 1, most))

    def run(
        self, weights: dict[int, np.ndarray], states: list[Any], advance: Callable[..., Any]
    ) -> Any:
        """Results by (bag, path), for up to ``batch_size`` bags.

        Args:
            weights: of the rows, by bag.
            states: where the same bags' paths start.
            advance: takes states by bag and inputs by (bag, path), in blocks of one shape.
        """
        job, num_draws = self.job, self.job.num_draws
        slots = chunks(num_draws, -(-num_draws // -(-num_draws // self.room)))
        first = stack(padded(states, self.batch_size))

        def block(slot: np.ndarray) -> Any:
            seeds = {bag: job.seed["paths", bag, slot[0]] for bag in weights}
            inputs = [self._inputs(seeds[bag], weights[bag], len(slot)) for bag in weights]
            return advance(first, stack(padded(inputs, self.batch_size)))

        blocks = parallel_map(block, slots, "Paths", job.bags is None and job.tasks.progress_bar)
        return jax.tree.map(lambda *x: np.concatenate(x, 1)[: len(states), :num_draws], *blocks)

    def _inputs(self, seed: Seed, weights: np.ndarray, size: int) -> Inputs:
        rng = seed.generator()
        keys, rows = key_data(rng, size), draw_rows(rng, weights, size, self.num_steps)
        if not self.shared_steps:
            return Inputs(keys, rows)
        return Inputs(keys, rows, draw_shares(rng, weights, rows, self.shared_steps))


def check_length(num_steps: int, num_held: int = 16) -> None:
    """Refuse paths too long to run, when the rows of this many are held at once."""
    check_memory(16 * num_held * num_steps, f"Paths of {num_steps:,} steps", "Shorten `horizon`.")
