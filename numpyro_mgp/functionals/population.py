"""The completed population that a functional is applied to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Args, Argument, Call, Kwargs, on_device
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.functionals.features import Labelling, Labellings, labels_of
from numpyro_mgp.functionals.interventions import intervene

Arrays = dict[str, jax.Array]
Value = TypeVar("Value")
# Simulated outcomes for each row, where no quadrature applies. Their noise is then
# 2/256 of the variance of an outcome's mean, as Dirichlet weights double it.
NUM_REPLICATES = 256


class Statistic(NamedTuple):
    """A function of an outcome and a point, such as whether it exceeds a time."""

    points: np.ndarray
    of_outcome: Callable[[jax.Array, jax.Array], jax.Array]
    # Its expectation, which raises NotImplementedError where there is no closed form.
    of_law: Callable[[Distribution, jax.Array], jax.Array]
    reach: float = np.inf  # it is the same for all outcomes beyond this

    def at(self, outcomes: jax.Array) -> jax.Array:
        """By point, which comes first since XLA is then eight times as fast."""
        values = jax.vmap(self.of_outcome, (None, 0))(outcomes, jnp.asarray(self.points))
        return jnp.asarray(values, float)


class Recorded(NamedTuple):
    """A site's data, with the rows along the first axis."""

    values: np.ndarray
    seen: np.ndarray  # which of them no mask hides
    censored: jax.Array | None = None  # which of them are only lower bounds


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
    # Shares that vary as a new sample's would, and no more: a bag's own, or else `row_weights`.
    _sampling_weights: jax.Array = field(kw_only=True)
    _given: Call = field(kw_only=True)  # before its data frames were converted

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

    def under(self, /, **changes: Argument) -> Self:
        """The population if some arguments were changed, to give to any functional.

        Args:
            **changes: the model's arguments to replace, or columns of its data frames and dicts,
                by name. A scalar fills the array that it replaces, as in ``under(arm=1)``. If the
                model centres, scales or codes an argument, it keeps the statistics and levels of
                the fitted data.
        """
        # Checking a change traces the model several times, and effects often share their control.
        is_plain = all(map(np.isscalar, changes.values()))
        known, key = (self._arms, repr(changes)) if is_plain else ({}, "")
        if key not in known:
            call, given = intervene(self.call, self._given, changes)
            known[key] = replace(self, call=call, _given=given, _finite=None)._rebound()
        return replace(known[key])  # without any members that another trace has made

    @cached_property
    def _arms(self) -> dict[str, Self]:
        return {}

    def expected(self, /, **changes: Argument) -> Arrays:
        """Each observed row's expected outcome.

        Args:
            **changes: as for `under`.

        Returns:
            By site, an array whose first axis is the rows. Average it with ``row_weights``.
        """
        return (self.under(**changes) if changes else self)._means()

    def _average(self, statistic: Statistic, site: str | None) -> jax.Array:
        """With the statistic's points last."""
        if self.is_limit:
            weights, values = self.row_weights, self._expectations(statistic, site)
        else:
            weights, values = self.weights, statistic.at(pick(self.outcomes, site))
        return jnp.moveaxis(jnp.tensordot(values, weights, (1, 0)), 0, -1)

    def _expectations(self, statistic: Statistic, site: str | None) -> jax.Array:
        """By (point, row)."""
        outcomes, shares = self._replicates()
        return jnp.einsum("kn,pkn...->pn...", shares, statistic.at(pick(outcomes, site)))

    def _classes(self, site: str | None) -> np.ndarray:
        """The values that an outcome can take."""
        return np.unique(pick(self._recorded(), site).values)

    def _as_arm(self, is_corrected: bool) -> Self:
        """Itself, as the outcome model of one arm of an effect."""
        return self

    @abstractmethod
    def _rebound(self) -> Self:
        """Itself, with all that follows from a changed call."""

    @abstractmethod
    def _means(self) -> Arrays: ...

    @abstractmethod
    def _recorded(self) -> dict[str, Recorded]: ...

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


def pick(values: Mapping[str, Value], site: str | None) -> Value:
    if site is None and len(values) == 1:
        (site,) = values
    if site is None or site not in values:
        raise DataError(f"The functional's `site` is {site!r}. Pass one of {list(values)}.")
    return values[site]


def apply_functionals(
    functionals: Sequence[Functional], population: Population, taken: Iterable[str]
) -> tuple[Arrays, Labellings]:
    values: Arrays = {}
    labels: dict[str, Labelling] = {}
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
        labels |= labels_of(result)
    return values, Labellings(labels)


def check_functionals(values: Mapping[str, np.ndarray], labels: Mapping[str, Labelling]) -> None:
    for name, draws in values.items():
        if not np.isfinite(draws).all():
            cause = labels.get(name, Labelling()).not_finite
            raise ModelError(f"Functional '{name}' is not finite in some draws. {cause}")
