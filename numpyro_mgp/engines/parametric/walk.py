"""Compiled blocks of parametric paths."""

from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from numpyro_mgp.compute.runtime import call_compiled, jit
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.engines.parametric.likelihood import SiteLikelihood
from numpyro_mgp.engines.parametric.score_steps import FactoredSteps, ScoreState, ScoreSteps
from numpyro_mgp.engines.paths import PathInputs, path, record
from numpyro_mgp.engines.protocol import Future
from numpyro_mgp.engines.schedule import Schedule


@dataclass(frozen=True)
class Walk:
    steps: ScoreSteps
    width: int  # the values in the largest array that one path needs
    index: jax.Array  # of the rows, which is all the data that a step needs
    schedule: Schedule

    @classmethod
    def create(
        cls, outcomes: dict[str, SiteLikelihood], size: int, num_rows: int, schedule: Schedule
    ) -> "Walk":
        rank = schedule.single * sum(site.row_values for site in outcomes.values())
        index = jax.device_put(np.arange(num_rows, dtype=np.int32))
        if 0 < 2 * rank < size:
            return cls(FactoredSteps(outcomes, rank), 4 * rank * size, index, schedule)
        return cls(ScoreSteps(outcomes), size**2, index, schedule)

    def advance(self, states: ScoreState, inputs: PathInputs, room: int) -> dict[str, Tree]:
        shape = inputs.key.shape[:2]
        count = shape[0] * shape[1]
        # Flat blocks of one size let a model's bagged and unbagged runs share a program.
        if is_flat := not isinstance(self.steps, FactoredSteps):
            places = np.unravel_index(np.arange(room) % count, shape)
            states = jax.tree.map(lambda x: x[places[0]], states)
            inputs = jax.tree.map(lambda x: x[places], inputs)
        options = bool(self.schedule.rest), self.schedule.is_recorded
        last, drawn, along = call_compiled(_block, self.steps, self.index, states, inputs, *options)
        simulated = {"rows": inputs.rows, "outcomes": drawn and drawn[0]}
        kept = simulated if self.schedule.keeps_rows else None
        results = {"estimate": last, "paths": along, "simulated": kept}
        if not is_flat:
            return results
        return jax.tree.map(lambda x: x[:count].reshape(shape + x.shape[1:]), results)


@partial(jit, static_argnames=("tail", "recorded"))
def _block(
    steps: ScoreSteps,
    index: jax.Array,
    states: ScoreState,
    inputs: PathInputs,
    tail: bool,
    recorded: bool,
) -> Tree:
    def one(start: ScoreState, key: jax.Array, rows: jax.Array) -> Tree:
        first, future = steps.init(start), Future(None, np.inf, index, None) if tail else None
        last, drawn = path(steps, index, first, key, rows, future)
        return last.position, drawn, record(steps, index, first, key, rows) if recorded else None

    by_state = one if inputs.key.ndim == 2 else jax.vmap(one, (None, 0, 0))
    return jax.vmap(by_state)(states, inputs.key, inputs.rows)
