"""The engine with no model at all."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_mgp.data import tables
from numpyro_mgp.engines.protocol import Engine, Future, Plan


@dataclass(frozen=True)
class BayesianBootstrap(Engine):
    """Predict a copy of an earlier row. ``run`` takes ``y``, or ``X, y``.

    The limit puts Dirichlet weights on the observed rows. It has no parameters,
    so `MGP` needs a ``functional``.
    """

    float64 = True

    def prepare(self, X: Any = None, y: Any = None) -> dict[str, np.ndarray]:
        if X is not None and y is not None:
            return tables.regression(X, y)
        outcomes = X if y is None else y  # a lone positional argument is the outcome
        return {"y": tables.numbers("y", outcomes)}

    def plan(self, data: Any, arguments: Mapping[str, Any]) -> Plan:
        return Plan(self, data.get("X"))

    def init(self, rng_key: jax.Array, data: Any, weights: jax.Array) -> tuple[()]:
        return ()

    def draw(self, rng_key: jax.Array, state: Any, row: Any) -> jax.Array:
        return row["y"]

    def replicate(self, rng_key: jax.Array, state: Any, data: Any) -> jax.Array:
        return jnp.asarray(data["y"])[None]

    def update(self, state: Any, row: Any, outcome: Any) -> Any:
        return state

    def tail(self, rng_key: jax.Array, state: Any, future: Future) -> Any:
        return state

    def estimate(self, state: Any) -> dict[str, jax.Array]:
        return {}

    def default_horizon(self, num_rows: int) -> int:
        return 0
