"""Compiled blocks of parametric paths."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from numpyro_mgp.compute.runtime import call_compiled, jit
from numpyro_mgp.engines.parametric.score_steps import FactoredSteps, ScoreState, ScoreSteps
from numpyro_mgp.engines.paths import Inputs, Paths, path, record
from numpyro_mgp.engines.protocol import Future
from numpyro_mgp.jobs import Job
from numpyro_mgp.jobs.sampler import Request


@dataclass(frozen=True)
class Walk:
    paths: Paths
    steps: ScoreSteps
    index: Any  # of the rows, which is all the data that a step needs
    request: Request

    @classmethod
    def create(cls, sampler: Any, job: Job) -> "Walk":
        size = sampler.probe.model.size
        rank = sampler.horizon * sum(site.row_values for site in sampler.outcomes.values())
        steps, width = ScoreSteps(sampler.outcomes), size**2
        if 0 < 2 * rank < size:
            steps, width = FactoredSteps(sampler.outcomes, rank), 4 * rank * size
        paths = Paths(
            job, sampler.units, sampler.horizon, width, max_bags=sampler.finder.batch_size
        )
        index = np.arange(sampler.structure.rows.count, dtype=np.int32)
        return cls(paths, steps, jax.device_put(index), sampler.request)

    def advance(self, states: ScoreState, inputs: Inputs) -> Any:
        """For `Paths.run`."""
        shape = inputs.key.shape[:2]
        count = shape[0] * shape[1]
        # Flat blocks of one size let a model's bagged and unbagged runs share a program.
        if is_flat := not isinstance(self.steps, FactoredSteps):
            places = np.unravel_index(np.arange(self.paths.room) % count, shape)
            states = jax.tree.map(lambda x: x[places[0]], states)
            inputs = jax.tree.map(lambda x: x[places], inputs)
        request = self.request
        options = request.tail, request.record_paths
        last, drawn, along = call_compiled(_block, self.steps, self.index, states, inputs, *options)
        simulated = {"rows": inputs.rows, "outcomes": drawn and drawn[0]}
        wanted = request.functionals
        results = {"positions": last, "along": along, "simulated": simulated if wanted else None}
        if not is_flat:
            return results
        return jax.tree.map(lambda x: x[:count].reshape(shape + x.shape[1:]), results)


@partial(jit, static_argnames=("tail", "recorded"))
def _block(
    steps: ScoreSteps, index: Any, states: ScoreState, inputs: Inputs, tail: bool, recorded: bool
) -> Any:
    def one(start: ScoreState, key: jax.Array, rows: jax.Array) -> Any:
        first, future = steps.init(start), Future(None, np.inf, index, None) if tail else None
        last, drawn = path(steps, index, first, key, rows, future)
        return last.position, drawn, record(steps, index, first, key, rows) if recorded else None

    by_state = one if inputs.key.ndim == 2 else jax.vmap(one, (None, 0, 0))
    return jax.vmap(by_state)(states, inputs.key, inputs.rows)
