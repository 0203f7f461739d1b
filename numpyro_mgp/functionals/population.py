"""The completed population that a functional is applied to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Args, Argument, Call, Kwargs, on_device
from numpyro_mgp.errors import DataError, ModelError

Arrays = dict[str, jax.Array]
# Simulated outcomes for each row, where no quadrature applies. Their noise is then
# 2/256 of the variance of an outcome's mean, as Dirichlet weights double it.
NUM_REPLICATES = 256


@dataclass(frozen=True, eq=False)
class Population(ABC):
    """One posterior draw of the whole population, as a weighted sample.

    A functional receives one; you never make one. Each *member* has the covariates of one
    observed row and an outcome of its own: see `outcomes`, `weights` and `rows`.

    Attributes:
        call: the model and the arguments of ``run``, which `args` and `kwargs` give as arrays.
        row_weights: each observed row's share of the population. They sum to 1.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> from numpyro_mgp.engines import BayesianBootstrap
        >>> def share(population):
        ...     return {"share": population.weights @ (population.outcomes["y"] > 0)}
        >>> fit = mgp.MGP(BayesianBootstrap(), share).run(jax.random.key(0), np.arange(-9.0, 41))
        >>> round(float(fit.posterior["share"].mean()), 1)
        0.8
    """

    call: Call
    _key: jax.Array
    row_weights: jax.Array
    # Stopped at a horizon: the weights of the observed rows, and the rows simulated.
    _finite: tuple[jax.Array, jax.Array, Tree] | None

    @property
    def args(self) -> Args:
        """The positional arguments of ``run``."""
        return on_device(self.call.args)

    @property
    def kwargs(self) -> Kwargs:
        """The keyword arguments of ``run``."""
        return on_device(dict(self.call.kwargs))

    @property
    def outcomes(self) -> Arrays:
        """Each member's outcome, by site."""
        return self._members[0]

    @property
    def weights(self) -> jax.Array:
        """Each member's share of the population. They sum to 1."""
        return self._members[1]

    @property
    def rows(self) -> jax.Array:
        """The observed row whose covariates each member has."""
        return self._members[2]

    @property
    def is_limit(self) -> bool:
        """Whether the population is infinite, so that its means are ``expected`` ones."""
        return self._finite is None

    @abstractmethod
    def expected(self, **changes: Argument) -> Arrays:
        """Each observed row's expected outcome.

        Args:
            **changes: the model's arguments to replace, by name. A scalar fills the array
                that it replaces, as in ``expected(arm=1)``. If the model centres, scales or
                codes an argument, it keeps the statistics and levels of the fitted data.

        Returns:
            By site, an array whose first axis is the rows. Average it with ``row_weights``.
        """

    @abstractmethod
    def _replicates(self) -> tuple[Arrays, jax.Array]:
        """Outcomes that stand for each row's law, and their shares, by (replicate, row)."""

    @abstractmethod
    def _completed(self, rows: jax.Array, simulated: Tree) -> Arrays:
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


# Any JAX function from a population to a dict of arrays, which become variables of the fit.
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
