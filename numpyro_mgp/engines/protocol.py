"""What an engine must provide to be run and bagged."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import jax


class Engine(ABC):
    """A predictive rule, as pure JAX functions of a state, which is any pytree.

    A path starts from ``init``, repeats ``draw`` and ``update``, and ends with
    ``estimate``. Each step is given the data of one observed row, chosen by a Pólya
    urn, so that a regression engine has covariates; others may ignore it.
    """

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """Turn the arguments of ``run`` into arrays with one row for each observation.

        By default that is the one argument, or a tuple of several.
        """
        data = (*args, *kwargs.values())
        return data[0] if len(data) == 1 else data

    @abstractmethod
    def init(self, rng_key: jax.Array, data: Any, weights: jax.Array) -> Any:
        """The state after seeing each row ``weights`` times. Weights may be fractional."""

    @abstractmethod
    def draw(self, rng_key: jax.Array, state: Any, row: Any) -> Any:
        """Simulate the next outcome."""

    @abstractmethod
    def update(self, state: Any, row: Any, outcome: Any) -> Any:
        """The state after seeing that outcome."""

    @abstractmethod
    def estimate(self, state: Any) -> Mapping[str, jax.Array]:
        """The posterior's variables, by name."""

    def tail(self, rng_key: jax.Array, state: Any) -> Any:
        """Optional: the state after all the remaining steps, drawn at once."""
        raise NotImplementedError

    def default_horizon(self, num_rows: int) -> int:
        """Steps to simulate. Without a tail, 100 n of them lose 1% of the variance."""
        return 100 if self.has_tail else 100 * num_rows

    @property
    def has_tail(self) -> bool:
        return type(self).tail is not Engine.tail
