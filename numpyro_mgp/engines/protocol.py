"""What an engine must provide to be run and bagged."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Argument, Kwargs
from numpyro_mgp.errors import DataError
from numpyro_mgp.functionals.population import NUM_REPLICATES

_NUM_LEVELS = 64


class Future(NamedTuple):
    """The steps that a tail stands for, as `Engine.tail` is given them.

    Attributes:
        num_seen: the rows before them, observed and simulated.
        num_steps: how many they are: infinite, unless the engine sets ``exact_steps``.
        data: what `Engine.prepare` returned.
        shares: each observed row's share of those steps; they sum to 1.

    Example:
        >>> import numpy as np
        >>> future = Future(102, np.inf, np.array([1.0, 3.0]), np.array([0.25, 0.75]))
        >>> float(future.shares @ future.data)  # the mean of the future rows
        2.5
    """

    num_seen: Tree
    num_steps: float
    data: Tree
    shares: Tree


@dataclass(frozen=True)
class Plan:
    """What an engine settles once, from all the data and before any bag.

    Args:
        engine: the engine to run: itself, or a tuned copy.
        covariates: a design matrix, which lets ``weights="auto"`` see rare levels and p near n.
        dims: the dimensions of each of the posterior's variables.
        coords: each dimension's labels.

    Example:
        >>> import jax, numpyro_mgp as mgp
        >>> class Labelled(mgp.engines.GaussianMean):
        ...     def plan(self, data, arguments):
        ...         return Plan(self, dims={"y": ["day"]}, coords={"day": ["Mo", "Tu", "We"]})
        >>> fit = mgp.MGP(Labelled()).run(jax.random.key(0), [1.0, 2.0, 4.0])
        >>> fit.observed_data["y"].dims
        ('day',)
    """

    engine: "Engine"
    covariates: np.ndarray | None = None
    dims: Mapping[str, Sequence[str]] = field(default_factory=dict)
    coords: Mapping[str, ArrayLike] = field(default_factory=dict)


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

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> class RunningMean(Engine):
        ...     def init(self, rng_key, y, weights):
        ...         return weights @ y / weights.sum(), weights.sum()
        ...     def draw(self, rng_key, state, row):
        ...         return state[0] + jax.random.normal(rng_key)
        ...     def update(self, state, row, outcome):
        ...         mean, count = state
        ...         return mean + (outcome - mean) / (count + 1), count + 1
        ...     def estimate(self, state):
        ...         return {"mean": state[0]}
        >>> fit = mgp.MGP(RunningMean(), num_samples=400).run(jax.random.key(0), np.arange(9.0))
        >>> round(float(fit.posterior["mean"].mean()))
        4
    """

    exact_steps: int | None = None
    float64: bool = False
    host_init: bool = False

    @abstractmethod
    def init(self, rng_key: jax.Array, data: Tree, weights: jax.Array) -> Tree:
        """The state after seeing each row ``weights`` times. Weights may be fractional."""

    @abstractmethod
    def draw(self, rng_key: jax.Array, state: Tree, row: Tree) -> Tree:
        """Simulate the next outcome. Functionals see those of a dict that the data name."""

    @abstractmethod
    def update(self, state: Tree, row: Tree, outcome: Tree) -> Tree:
        """The state after seeing that outcome."""

    @abstractmethod
    def estimate(self, state: Tree) -> Mapping[str, jax.Array]:
        """The posterior's variables, by name."""

    def prepare(self, *args: Argument, **kwargs: Argument) -> Tree:
        """Turn the arguments of ``run`` into arrays with one row for each observation.

        By default that is the one argument, or a tuple of several, in the order of their
        positions. Named arguments have no order, so only the last may be named, or the
        pair ``X, y``.
        """
        if not args and set(kwargs) in ({"X", "y"}, {"x", "y"}):
            return tuple(kwargs[name] for name in sorted(kwargs))
        if len(kwargs) > 1:
            raise DataError(
                f"{type(self).__name__} does not say in which order it takes {list(kwargs)}. "
                "Pass them by position, or give the engine a `prepare` that names them."
            )
        data = (*args, *kwargs.values())
        return data[0] if len(data) == 1 else data

    def plan(self, data: Tree, arguments: Kwargs) -> Plan:
        """Check, tune and label, in plain Python. ``arguments`` are as the user gave them."""
        return Plan(self)

    def tail(self, rng_key: jax.Array, state: Tree, future: Future) -> Tree:
        """The state after all the remaining steps, drawn at once."""
        raise NotImplementedError

    def expected(self, state: Tree, row: Tree) -> Tree:
        """The mean of ``draw``, which spares functionals from simulating it."""
        raise NotImplementedError

    def replicate(self, rng_key: jax.Array, state: Tree, data: Tree) -> Tree:
        """Equally likely outcomes by (replicate, row), which make a functional's population."""
        keys = jax.random.split(rng_key, (NUM_REPLICATES, len(jax.tree.leaves(data)[0])))
        return jax.vmap(jax.vmap(self.draw, (0, None, 0)), (0, None, None))(keys, state, data)

    def sample_stats(self, state: Tree) -> Mapping[str, jax.Array]:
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
