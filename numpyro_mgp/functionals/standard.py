"""Means, quantiles and minimisers of a population."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from numpyro_mgp.compute.minimise import minimise
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data import tables
from numpyro_mgp.data.call import Argument, as_arrays
from numpyro_mgp.errors import DataError
from numpyro_mgp.functionals.population import Functional, Population, pick


def mean(site: str | None = None, *, name: str = "mean") -> Functional:
    """The population mean of an outcome.

    Args:
        site: the outcome, if the model has several.
        name: the variable's name in the fit.

    Returns:
        A functional, for a method's ``functional`` option. It has the shape of one outcome.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> from numpyro_mgp.engines import BayesianBootstrap
        >>> method = mgp.MGP(BayesianBootstrap(), mgp.functionals.mean())
        >>> fit = method.run(jax.random.key(0), np.linspace(0, 6, 50))
        >>> fit.posterior["mean"].mean(["chain", "draw"]).values.round()
        np.float...(3.0)
    """

    def functional(population: Population) -> dict[str, jax.Array]:
        if population.is_limit:
            weights, values = population.row_weights, population.expected()
        else:
            weights, values = population.weights, population.outcomes
        return {name: jnp.tensordot(weights, pick(values, site), 1)}

    return functional


def quantile(
    q: float | Sequence[float], site: str | None = None, *, name: str = "quantile"
) -> Functional:
    """The population quantiles of an outcome.

    Args:
        q: a level strictly between 0 and 1, or several.
        site: the outcome, if the model has several.
        name: the variable's name in the fit.

    Returns:
        A functional, for a method's ``functional`` option. Several levels make its first axis.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> from numpyro_mgp.engines import BayesianBootstrap
        >>> method = mgp.MGP(BayesianBootstrap(), mgp.functionals.quantile([0.25, 0.75]))
        >>> fit = method.run(jax.random.key(0), np.linspace(0, 4, 50))
        >>> fit.posterior["quantile"].mean(["chain", "draw"]).values.round()
        array([1., 3.]...)
    """
    levels = np.asarray(q, float)
    if not ((levels > 0) & (levels < 1)).all():
        raise DataError(f"`q` is {q}. Pass levels strictly between 0 and 1.")

    def functional(population: Population) -> dict[str, jax.Array]:
        values = jnp.asarray(pick(population.outcomes, site), float)
        found = [_quantile(values, population.weights, level) for level in levels.flat]
        return {name: jnp.stack(found).reshape(levels.shape + values.shape[1:])}

    return functional


def least_squares(
    covariates: int | str | Argument = 0,
    site: str | None = None,
    *,
    intercept: bool = False,
    name: str = "least_squares",
) -> Functional:
    """The coefficients of the population's best linear predictor of an outcome.

    Args:
        covariates: an argument of ``run``, by position or name, or the matrix itself.
        site: the outcome, if the model has several.
        intercept: whether to put a column of ones first.
        name: the variable's name in the fit.

    Returns:
        A functional, for a method's ``functional`` option. It has one value for each column.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> from numpyro_mgp.engines import BayesianBootstrap
        >>> method = mgp.MGP(BayesianBootstrap(), mgp.functionals.least_squares(intercept=True))
        >>> fit = method.run(jax.random.key(0), x := np.arange(20.0), 1 + 2 * x)
        >>> fit.posterior["least_squares"].mean(["chain", "draw"]).values.round()
        array([1., 2.]...)
    """

    def functional(population: Population) -> dict[str, jax.Array]:
        X = tables.design(_covariates(population, covariates))
        X = np.insert(X, 0, 1, 1) if intercept else X
        # Factorised once in float64, so that raw units cost the draws no precision.
        basis, triangle = np.linalg.qr(X)
        if len(X) < X.shape[1] or np.any(
            np.abs(np.diag(triangle)) <= 1e-9 * np.linalg.norm(X, axis=0)
        ):
            raise DataError(
                "The columns of `covariates` are linearly dependent, so least squares has "
                "no single answer. Remove a column, or leave out `intercept`."
            )
        rows = jnp.asarray(basis)
        if population.is_limit:
            weights, values = population.row_weights, population.expected()
        else:
            weights, values, rows = population.weights, population.outcomes, rows[population.rows]
        lower = jnp.linalg.cholesky(rows.T * weights @ rows)
        regular = jnp.diag(lower).min() ** 2 > 100 * jnp.finfo(lower.dtype).eps / len(X)
        solution = jax.scipy.linalg.cho_solve((lower, True), rows.T * weights @ pick(values, site))
        return {name: jnp.where(regular, jnp.asarray(np.linalg.inv(triangle)) @ solution, jnp.nan)}

    return functional


def minimizer(
    loss: Callable[..., jax.Array],
    init: Tree,
    covariates: int | str | Argument | None = None,
    site: str | None = None,
    *,
    name: str = "minimizer",
) -> Functional:
    """The parameters that minimise the population's mean loss, by a local search.

    Args:
        loss: one member's, as ``loss(params, y)``, or ``loss(params, y, x)`` with covariates.
            Write it with ``jax.numpy``.
        init: where to start: an array, or a dict of them, which then names the results.
        covariates: an argument of ``run``, by position or name, or the array itself.
        site: the outcome, if the model has several.
        name: the variable's name in the fit.

    Returns:
        A functional, for a method's ``functional`` option. It has the shape of ``init``.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> from numpyro_mgp.engines import BayesianBootstrap
        >>> def loss(centre, y):
        ...     return jax.numpy.hypot(1, y - centre)
        >>> method = mgp.MGP(BayesianBootstrap(), mgp.functionals.minimizer(loss, 0.0))
        >>> fit = method.run(jax.random.key(0), np.linspace(0, 6, 50))
        >>> fit.posterior["minimizer"].mean(["chain", "draw"]).values.round()
        np.float...(3.0)
    """

    def functional(population: Population) -> dict[str, jax.Array]:
        members = [pick(population.outcomes, site)]
        if covariates is not None:
            members.append(jnp.asarray(_covariates(population, covariates))[population.rows])
        named = init if isinstance(init, Mapping) else {name: init}
        start, unravel = ravel_pytree({k: jnp.asarray(x, float) for k, x in named.items()})

        def losses(theta: jax.Array) -> jax.Array:
            params = unravel(theta) if named is init else unravel(theta)[name]
            return jax.vmap(lambda *member: jnp.sum(loss(params, *member)))(*members)

        return unravel(minimise(losses, population.weights, start, len(population.row_weights)))

    return functional


def _covariates(population: Population, which: Argument) -> np.ndarray:
    call = population.call
    if isinstance(which, int | str):
        given = {k: x for k, x in call.arguments.items() if x is not None}
        key = [*call.positions, *call.kwargs][which:][:1] if isinstance(which, int) else [which]
        if not key or key[0] not in given:
            raise DataError(f"`covariates` is {which!r}. Name one of {list(given)}.")
        which = given[key[0]]
    values = as_arrays(which)
    values = (
        tables.design(values)
        if isinstance(values, Mapping)
        else tables.numbers("covariates", values)
    )
    if values.shape[:1] != population.row_weights.shape:
        raise DataError(
            f"`covariates` has shape {values.shape}, but the data have "
            f"{len(population.row_weights)} rows. Pass the covariates of every row."
        )
    return values


def _quantile(values: jax.Array, weights: jax.Array, level: float) -> jax.Array:
    """The least value with ``level`` of the weight at or below it.

    Bisection, which jumps to the nearest members, is far faster than XLA's sort.
    """
    weights = weights.reshape(-1, *(1,) * (values.ndim - 1))

    def narrow(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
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
