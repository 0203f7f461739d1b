"""The completed population that a functional is applied to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_mgp.data.call import Call, on_device
from numpyro_mgp.errors import DataError, ModelError

Arrays = dict[str, jax.Array]
# Simulated outcomes for each row, where no quadrature applies. Their noise is then
# 2/256 of the variance of an outcome's mean, as Dirichlet weights double it.
NUM_REPLICATES = 256


@dataclass(frozen=True, eq=False)
class Population(ABC):
    """One posterior draw of the whole population, as a weighted sample.

    Each *member* has the covariates of one observed row and an outcome of its own.

    Attributes:
        outcomes: each member's outcome, by site.
        weights: each member's share of the population; they sum to 1.
        rows: the observed row whose covariates each member has.
        row_weights: each observed row's share of the population; they sum to 1.
        args, kwargs: the arguments of ``run``.
    """

    call: Call
    _key: jax.Array
    row_weights: jax.Array
    # Stopped at a horizon: the weights of the observed rows, and the rows simulated.
    _finite: tuple[jax.Array, jax.Array, Any] | None

    @property
    def args(self) -> tuple[Any, ...]:
        return on_device(self.call.args)

    @property
    def kwargs(self) -> dict[str, Any]:
        return on_device(dict(self.call.kwargs))

    @property
    def outcomes(self) -> Arrays:
        return self._members[0]

    @property
    def weights(self) -> jax.Array:
        return self._members[1]

    @property
    def rows(self) -> jax.Array:
        return self._members[2]

    @property
    def is_limit(self) -> bool:
        """Whether the population is infinite, so that its means are ``expected`` ones."""
        return self._finite is None

    @abstractmethod
    def expected(self, **changes: Any) -> Arrays:
        """Each observed row's expected outcome, by site, with some arguments replaced."""

    @abstractmethod
    def _replicates(self) -> tuple[Arrays, jax.Array]:
        """Outcomes that stand for each row's law, and their shares, by (replicate, row)."""

    @abstractmethod
    def _completed(self, rows: jax.Array, simulated: Any) -> Arrays:
        """The observed outcomes, followed by those of the simulated rows."""

    @cached_property
    def _members(self) -> tuple[Arrays, jax.Array, jax.Array]:
        observed = jnp.arange(len(self.row_weights))
        if self._finite is None:
            outcomes, shares = self._replicates()
            outcomes = {name: x.reshape(-1, *x.shape[2:]) for name, x in outcomes.items()}
            return outcomes, (shares * self.row_weights).ravel(), jnp.tile(observed, len(shares))
        counts, rows, simulated = self._finite
        weights = jnp.concatenate([counts, jnp.ones(len(rows))])
        outcomes = self._completed(rows, simulated)
        return outcomes, weights / weights.sum(), jnp.concatenate([observed, rows])


Functional = Callable[[Population], Mapping[str, ArrayLike]]


def apply_functionals(
    functionals: Sequence[Functional], population: Population, taken: Iterable[str]
) -> Arrays:
    values: Arrays = {}
    for functional in functionals:
        result = functional(population)
        if not isinstance(result, Mapping):
            raise DataError("`functional` must return a dict of arrays, by name.")
        if clash := set(result) & {*values, *taken}:
            raise DataError(
                f"`functional` returns {sorted(clash)}, which the posterior or another "
                "functional already uses. Choose another `name`."
            )
        values |= {name: jnp.asarray(x) for name, x in result.items()}
    return values


def check_functionals(values: Mapping[str, np.ndarray]) -> None:
    for name, draws in values.items():
        if not np.isfinite(draws).all():
            raise ModelError(
                f"Functional '{name}' is not finite in some draws. The outcome may have no "
                "mean, as a Cauchy has none: use a quantile. Or a loss may have no single "
                'minimum, as when a bag lacks a rare level: use `weights="dirichlet"`.'
            )
