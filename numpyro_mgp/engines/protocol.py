"""What an engine must provide to be run and bagged."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_mgp.functionals.population import NUM_REPLICATES

_NUM_LEVELS = 64


class Future(NamedTuple):
    """The steps that a tail stands for."""

    num_seen: Any  # the rows before them, observed and simulated
    num_steps: float  # infinite, unless the engine sets `exact_steps`
    data: Any
    shares: Any  # of each observed row among those steps; they sum to 1


@dataclass(frozen=True)
class Plan:
    """What an engine settles once, from all the data and before any bag."""

    engine: "Engine"  # itself, or a tuned copy
    covariates: np.ndarray | None = None  # lets `weights="auto"` see rare levels and p near n
    dims: Mapping[str, Sequence[str]] = field(default_factory=dict)
    coords: Mapping[str, Any] = field(default_factory=dict)


class Engine(ABC):
    """A predictive rule, as pure JAX functions of a state, which is any pytree.

    A path starts from ``init``, repeats ``draw`` and ``update``, and ends with
    ``estimate``. Each step is given the data of one observed row, chosen by a Pólya
    urn, so that a regression engine has covariates; others may ignore it.

    Attributes:
        exact_steps: if set, ``tail`` can stand for any number of steps, and does so
            for all after this many.
        float64: whether to run in double precision, whatever JAX is set to.
        host_init: whether ``init`` is plain Python, on NumPy arrays and a raw key.
    """

    exact_steps: int | None = None
    float64: bool = False
    host_init: bool = False

    @abstractmethod
    def init(self, rng_key: jax.Array, data: Any, weights: jax.Array) -> Any:
        """The state after seeing each row ``weights`` times. Weights may be fractional."""

    @abstractmethod
    def draw(self, rng_key: jax.Array, state: Any, row: Any) -> Any:
        """Simulate the next outcome. Functionals see those of a dict that the data name."""

    @abstractmethod
    def update(self, state: Any, row: Any, outcome: Any) -> Any:
        """The state after seeing that outcome."""

    @abstractmethod
    def estimate(self, state: Any) -> Mapping[str, jax.Array]:
        """The posterior's variables, by name."""

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """Turn the arguments of ``run`` into arrays with one row for each observation.

        By default that is the one argument, or a tuple of several.
        """
        data = (*args, *kwargs.values())
        return data[0] if len(data) == 1 else data

    def plan(self, data: Any, arguments: Mapping[str, Any]) -> Plan:
        """Check, tune and label, in plain Python. ``arguments`` are as the user gave them."""
        return Plan(self)

    def tail(self, rng_key: jax.Array, state: Any, future: Future) -> Any:
        """The state after all the remaining steps, drawn at once."""
        raise NotImplementedError

    def expected(self, state: Any, row: Any) -> Any:
        """The mean of ``draw``, which spares functionals from simulating it."""
        raise NotImplementedError

    def replicate(self, rng_key: jax.Array, state: Any, data: Any) -> Any:
        """Equally likely outcomes by (replicate, row), which make a functional's population."""
        keys = jax.random.split(rng_key, (NUM_REPLICATES, len(jax.tree.leaves(data)[0])))
        return jax.vmap(jax.vmap(self.draw, (0, None, 0)), (0, None, None))(keys, state, data)

    def sample_stats(self, state: Any) -> Mapping[str, jax.Array]:
        """Diagnostics of a start. A false ``converged`` raises a warning."""
        return {}

    def default_horizon(self, num_rows: int) -> int:
        """Steps to simulate. Without a tail, 100 n of them lose 1% of the variance."""
        return 100 if defines(self, "tail") else 100 * num_rows


def defines(engine: Engine, method: str) -> bool:
    return getattr(type(engine), method) is not getattr(Engine, method)


def spaced_levels(rng_key: jax.Array, num_rows: int) -> jax.Array:
    """Uniform levels by (replicate, row), evenly spaced so that few are enough."""
    offsets = jax.random.uniform(rng_key, (num_rows,), np.float32, 1e-4, 1 - 1e-4)
    return (offsets + np.arange(_NUM_LEVELS, dtype=np.float32)[:, None]) / _NUM_LEVELS


def spaced_normals(rng_key: jax.Array, num_rows: int) -> jax.Array:
    return 2**0.5 * jax.lax.erf_inv(2 * spaced_levels(rng_key, num_rows) - 1)
