"""The population that an engine's state predicts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.engines.protocol import Engine, defines
from numpyro_mgp.errors import ModelError
from numpyro_mgp.functionals.population import Arrays, Population, Recorded


@dataclass(frozen=True, eq=False)
class EnginePopulation(Population):
    _engine: Engine
    _data: Tree
    _state: Tree

    def _rebound(self) -> Self:
        return replace(self, _data=self._engine.prepare(*self.call.args, **self.call.kwargs))

    def _as_arm(self, is_corrected: bool) -> Self:
        """An engine with no state copies its rows. Any constant can stand in for a model."""
        if jax.tree.leaves(self._state):
            return self
        if not is_corrected:
            raise ModelError(
                f"{type(self._engine).__name__} copies each row's outcome whatever its arm, and "
                "so shows no effect. Pass `randomised=True` or `propensity`, or use a model."
            )
        return replace(self, _data=jax.tree.map(lambda x: x[np.zeros(len(x), int)], self._data))

    def _means(self) -> Arrays:
        engine, data = self._engine, self._data
        if defines(engine, "expected"):
            return self._named(jax.vmap(lambda row: engine.expected(self._state, row))(data))
        return {name: values.mean(0) for name, values in self._draw(data).items()}

    def _recorded(self) -> dict[str, Recorded]:
        observed = self._observed(self._draw(self._data))
        return {k: Recorded(np.asarray(x), np.ones(x.shape, bool)) for k, x in observed.items()}

    def _replicates(self) -> tuple[Arrays, jax.Array]:
        outcomes = self._draw(self._data)
        count = len(next(iter(outcomes.values())))
        return outcomes, jnp.full((count, len(self.row_weights)), 1 / count)

    def _completed(self, rows: jax.Array, simulated: Tree) -> Arrays:
        observed = self._observed(new := self._named(simulated))
        return {name: jnp.concatenate([observed[name], x]) for name, x in new.items()}

    def _observed(self, drawn: Arrays) -> Arrays:
        data = self._data
        named = isinstance(data, Mapping) and set(drawn) <= set(data)
        return {name: data[name] for name in drawn} if named else {"y": jax.tree.leaves(data)[-1]}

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
