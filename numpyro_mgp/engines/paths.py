"""Predictive resampling: the loop that runs any engine's paths, for any bags."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from numpyro_mgp.bags import Bags
from numpyro_mgp.engines.protocol import Future
from numpyro_mgp.errors import check_memory
from numpyro_mgp.runtime import Seed, as_key, chunk_size, chunks, key_data, parallel_map, stack
from numpyro_mgp.urn import draw_rows, draw_shares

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
    """A run's paths: ``num_draws`` in each bag, of ``num_steps`` single steps."""

    bags: Bags
    num_draws: int
    num_steps: int
    # The further steps for which `Inputs.shares` is wanted; it costs O(n) a path.
    shared_steps: float = 0

    def run(
        self,
        seed: Seed,
        start: Callable[[int, np.ndarray], Any],
        advance: Callable[[Any, Inputs], Any],
        width: int,
        progress_bar: bool | None,
    ) -> Any:
        """The results of every bag's paths in turn.

        Args:
            start: a bag's first state, from its index and weights. It is held only while
                that bag's paths run.
            advance: takes states by bag and inputs by (bag, path), in blocks of one shape.
            width: the values in the largest array that one path needs.
        """
        count, num_draws = self.bags.count, self.num_draws
        room = self.room(width)
        slots = chunks(num_draws, -(-num_draws // -(-num_draws // room)))
        groups = chunks(count, int(np.clip(room // num_draws, 1, -(-count // _MIN_TASKS))))

        def group(members: np.ndarray) -> Any:
            weights = {bag: self.bags.rows(bag) for bag in set(members.tolist())}
            own = {bag: start(bag, rows) for bag, rows in weights.items()}
            states = stack([own[bag] for bag in members])

            def block(slot: np.ndarray) -> Any:
                inputs = [self._inputs(seed[b, slot[0]], weights[b], len(slot)) for b in members]
                return advance(states, stack(inputs))

            if count == 1:
                blocks = parallel_map(block, slots, "Paths", progress_bar)
            else:
                blocks = [block(slot) for slot in slots]
            return jax.tree.map(lambda *x: np.concatenate(x, 1)[:, :num_draws], *blocks)

        if count == 1:
            results = [group(groups[0])]
        else:
            results = parallel_map(group, groups, "Bags", progress_bar)
        return jax.tree.map(
            lambda *x: np.concatenate(x)[:count].reshape(count * num_draws, *x[0].shape[2:]),
            *results,
        )

    def room(self, width: int) -> int:
        """The most paths in one block."""
        return chunk_size(max(width, 4 * self.num_steps))

    def _inputs(self, seed: Seed, weights: np.ndarray, size: int) -> Inputs:
        rng = seed.generator()
        keys, rows = key_data(rng, size), draw_rows(rng, weights, size, self.num_steps)
        if not self.shared_steps:
            return Inputs(keys, rows)
        return Inputs(keys, rows, draw_shares(rng, weights, rows, self.shared_steps))

    def check_size(self, kept: bool) -> None:
        """Refuse paths too long to run. ``kept`` says whether their rows are stored."""
        held = self.bags.count * self.num_draws if kept else 16
        check_memory(
            16 * held * self.num_steps, f"Paths of {self.num_steps:,} steps", "Shorten `horizon`."
        )
