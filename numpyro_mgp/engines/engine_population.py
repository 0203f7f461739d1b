"""The population that an engine's state predicts."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Argument
from numpyro_mgp.engines.protocol import Engine, defines
from numpyro_mgp.errors import ModelError
from numpyro_mgp.functionals.population import Arrays, Population


@dataclass(frozen=True, eq=False)
class EnginePopulation(Population):
    _engine: Engine
    _data: Tree
    _state: Tree

    def expected(self, **changes: Argument) -> Arrays:
        engine, data = self._engine, self._data
        if changes:
            call = self.call.changed(changes)
            data = engine.prepare(*call.args, **call.kwargs)
        if defines(engine, "expected"):
            return self._named(jax.vmap(lambda row: engine.expected(self._state, row))(data))
        return {name: values.mean(0) for name, values in self._draw(data).items()}

    def _replicates(self) -> tuple[Arrays, jax.Array]:
        outcomes = self._draw(self._data)
        count = len(next(iter(outcomes.values())))
        return outcomes, jnp.full((count, len(self.row_weights)), 1 / count)

    def _completed(self, rows: jax.Array, simulated: Tree) -> Arrays:
        data, new = self._data, self._named(simulated)
        named = isinstance(data, Mapping) and set(new) <= set(data)
        observed = data if named else {"y": jax.tree.leaves(data)[-1]}
        return {name: jnp.concatenate([observed[name], x]) for name, x in new.items()}

    def _draw(self, data: Tree) -> Arrays:
        return self._named(self._engine.replicate(self._key, self._state, data))

    def _named(self, outcome: Tree) -> Arrays:
        if isinstance(outcome, jax.Array):
            return {"y": outcome}
        named = isinstance(outcome, Mapping) and isinstance(self._data, Mapping)
        if named and set(outcome) & set(self._data):
            return {name: x for name, x in outcome.items() if name in self._data}
        raise ModelError(
            f"A functional cannot tell the outcome in what {type(self._engine).__name__} draws. "
            "Make `draw` return one array, or a dict whose names are those of `prepare`'s."
        )
