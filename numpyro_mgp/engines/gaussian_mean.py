"""The running mean of Normal outcomes."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import polygamma

from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data import tables
from numpyro_mgp.data.call import Argument, Kwargs
from numpyro_mgp.engines.protocol import Engine, Future, Plan, spaced_normals
from numpyro_mgp.errors import DataError, check_positive


class MeanState(NamedTuple):
    mean: jax.Array
    scale: jax.Array
    num_seen: jax.Array


@dataclass(frozen=True)
class GaussianMean(Engine):
    """Predict from N(running mean, kappa × sample variance). ``run`` takes ``y``.

    The posterior's one variable is ``mean``.

    Args:
        kappa: scales the predictive variance; below 1, the engine is overconfident.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> fit = mgp.MGP(GaussianMean()).run(jax.random.key(0), np.arange(21.0))
        >>> round(float(fit.posterior["mean"].mean()))
        10
    """

    kappa: float = 1.0

    exact_steps = 0
    float64 = True
    host_init = True

    def __post_init__(self) -> None:
        check_positive("kappa", self.kappa)

    def prepare(self, y: Argument) -> dict[str, np.ndarray]:
        return {"y": tables.outcome(y)}

    def plan(self, data: Tree, arguments: Kwargs) -> Plan:
        if not np.ptp(data["y"]):
            raise DataError("`y` is constant, so it has no variance to predict with. Check it.")
        return Plan(self)

    def init(self, rng_key: Tree, data: Tree, weights: Tree) -> MeanState:
        count = weights.sum()
        mean = weights @ data["y"] / count
        variance = weights @ (data["y"] - mean) ** 2 / (count - 1)
        return MeanState(mean, np.sqrt(self.kappa * variance), count)

    def expected(self, state: MeanState, row: Tree) -> jax.Array:
        return state.mean

    def draw(self, rng_key: jax.Array, state: MeanState, row: Tree) -> jax.Array:
        return state.mean + state.scale * jax.random.normal(rng_key)

    def replicate(self, rng_key: jax.Array, state: MeanState, data: Tree) -> jax.Array:
        return state.mean + state.scale * spaced_normals(rng_key, len(data["y"]))

    def update(self, state: MeanState, row: Tree, outcome: jax.Array) -> MeanState:
        count = state.num_seen + 1
        return MeanState(state.mean + (outcome - state.mean) / count, state.scale, count)

    def tail(self, rng_key: jax.Array, state: MeanState, future: Future) -> MeanState:
        """The steps are independent and Normal, with variances that go as 1/i²."""
        count = state.num_seen + future.num_steps
        beyond = 0 if np.isinf(future.num_steps) else polygamma(1, count + 1)
        spread = state.scale * jnp.sqrt(polygamma(1, state.num_seen + 1) - beyond)
        return MeanState(state.mean + spread * jax.random.normal(rng_key), state.scale, count)

    def estimate(self, state: MeanState) -> dict[str, jax.Array]:
        return {"mean": state.mean}
