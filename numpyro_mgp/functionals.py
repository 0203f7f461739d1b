"""Features of the completed population, for the ``functional`` option of a method.

A functional is any JAX function from a `Population` to a dict of arrays. Each
function here returns one. ``site`` is needed only if the model has several outcomes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_mgp.errors import DataError
from numpyro_mgp.model.population import Population

__all__ = ["Functional", "Population", "average_effect", "mean", "quantile"]

Functional = Callable[[Population], Mapping[str, Any]]


def mean(site: str | None = None, *, name: str = "mean") -> Functional:
    """The population mean of an outcome."""

    def functional(population: Population) -> dict[str, jax.Array]:
        if population.is_limit:
            weights, values = population.row_weights, population.expected()
        else:
            weights, values = population.weights, population.outcomes
        return {name: _average(weights, _pick(values, site))}

    return functional


def quantile(
    q: float | Sequence[float], site: str | None = None, *, name: str = "quantile"
) -> Functional:
    """The population quantiles of an outcome, at one level or several."""
    levels = np.asarray(q, float)
    if not ((levels > 0) & (levels < 1)).all():
        raise DataError(f"`q` is {q}. Pass levels strictly between 0 and 1.")

    def functional(population: Population) -> dict[str, jax.Array]:
        values = jnp.asarray(_pick(population.outcomes, site), float)
        found = [_quantile(values, population.weights, level) for level in levels.flat]
        return {name: jnp.stack(found).reshape(levels.shape + values.shape[1:])}

    return functional


def average_effect(
    treated: Mapping[str, Any],
    control: Mapping[str, Any],
    site: str | None = None,
    *,
    scale: float = 1.0,
    name: str = "average_effect",
) -> Functional:
    """The mean outcome if everyone were treated, less that if no one were.

    Args:
        treated, control: the model's arguments to replace, by name. A scalar fills
            the array that it replaces, as in ``{"arm": 1}``.
        scale: multiplies the effect, to undo a standardised outcome.
    """

    def functional(population: Population) -> dict[str, jax.Array]:
        with_, without = (_pick(population.expected(**c), site) for c in (treated, control))
        return {name: scale * _average(population.row_weights, with_ - without)}

    return functional


def _pick(values: Mapping[str, jax.Array], site: str | None) -> jax.Array:
    if site is None and len(values) == 1:
        (site,) = values
    if site is None or site not in values:
        raise DataError(f"The functional's `site` is {site!r}. Pass one of {list(values)}.")
    return values[site]


def _average(weights: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.tensordot(weights, values, 1)


def _quantile(values: jax.Array, weights: jax.Array, level: float) -> jax.Array:
    """The least value with ``level`` of the weight at or below it.

    Bisection, which jumps to the nearest members, is far faster than XLA's sort.
    """
    weights = weights.reshape(-1, *(1,) * (values.ndim - 1))

    def narrow(bounds: Any) -> Any:
        low, high = bounds
        # Halving on the arcsinh scale gets through heavy tails quickly.
        middle = jnp.sinh((jnp.arcsinh(low) + jnp.arcsinh(high)) / 2)
        middle = jnp.where((low <= middle) & (middle < high), middle, low)
        below = values <= middle
        enough = jnp.sum(weights * below, 0) >= level
        higher = jnp.where(below, high, values).min(0)
        lower = jnp.where(below, values, low).max(0)
        return jnp.where(enough, low, jnp.minimum(higher, high)), jnp.where(enough, lower, high)

    return lax.while_loop(lambda b: jnp.any(b[0] < b[1]), narrow, (values.min(0), values.max(0)))[1]
