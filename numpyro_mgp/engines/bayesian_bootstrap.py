"""The engine with no model at all."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data import tables
from numpyro_mgp.data.call import Argument, Kwargs
from numpyro_mgp.engines.protocol import Engine, Future, Plan


@dataclass(frozen=True)
class BayesianBootstrap(Engine):
    """Predict a copy of an earlier row. ``run`` takes ``y``, or ``X, y``.

    The limit puts Dirichlet weights on the observed rows. It has no parameters,
    so `MGP` needs a ``functional``.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> method = mgp.MGP(BayesianBootstrap(), mgp.functionals.mean(), num_samples=400)
        >>> fit = method.run(jax.random.key(0), np.arange(21.0))
        >>> round(float(fit.posterior["mean"].mean()))
        10
    """

    float64 = True

    def prepare(self, X: Argument = None, y: Argument = None) -> dict[str, np.ndarray]:
        if X is not None and y is not None:
            return tables.regression(X, y)
        outcomes = X if y is None else y  # a lone positional argument is the outcome
        return {"y": tables.numbers("y", outcomes)}

    def plan(self, data: Tree, arguments: Kwargs) -> Plan:
        return Plan(self, data.get("X"))

    def init(self, rng_key: jax.Array, data: Tree, weights: jax.Array) -> tuple[()]:
        return ()

    def draw(self, rng_key: jax.Array, state: Tree, row: Tree) -> jax.Array:
        return row["y"]

    def replicate(self, rng_key: jax.Array, state: Tree, data: Tree) -> jax.Array:
        return jnp.asarray(data["y"])[None]

    def update(self, state: Tree, row: Tree, outcome: Tree) -> Tree:
        return state

    def tail(self, rng_key: jax.Array, state: Tree, future: Future) -> Tree:
        return state

    def estimate(self, state: Tree) -> dict[str, jax.Array]:
        return {}

    def default_horizon(self, num_rows: int) -> int:
        return 0
