"""Features of an outcome's distribution: survival, restricted means and class probabilities."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax.scipy.special import gammainc, gammaln, log_ndtr, ndtr

from numpyro_mgp.data import tables
from numpyro_mgp.data.call import as_arrays
from numpyro_mgp.data.columns import columns_of
from numpyro_mgp.errors import DataError
from numpyro_mgp.functionals.features import Features, Labelling
from numpyro_mgp.functionals.population import Functional, Population, Statistic, pick


def survival(
    times: float | Sequence[float], site: str | None = None, *, name: str = "survival"
) -> Functional:
    """The share of the population whose outcome, before any censoring, exceeds each time.

    Args:
        times: one time, or several, in the units of the outcome.
        site: the outcome, if the model has several.
        name: the variable's name in the fit.

    Returns:
        A functional, for a method's ``functional`` option. Several times make its last axis,
        ``<name>_time``.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(time, censored):
        ...     law = dist.Exponential(numpyro.sample("rate", dist.HalfNormal(10)))
        ...     numpyro.sample("y", dist.RightCensoredDistribution(law, censored), obs=time)
        >>> time = -np.log(np.linspace(0.001, 0.999, 400))
        >>> method = mgp.Bayes(model, functional=mgp.functionals.survival([0.5, 1.2]))
        >>> fit = method.run(jax.random.key(0), time.clip(0, 1), time > 1)
        >>> fit.posterior["survival"].mean(["chain", "draw"]).values.round(1)
        array([0.6, 0.3]...)
    """
    points = _points("times", times)
    # Averaging the complement keeps a survival of 1 exact.
    statistic = Statistic(points.ravel(), jnp.less_equal, _cdf, points.max())

    def functional(population: Population) -> Features:
        return _along(name, 1 - population._average(statistic, site), "time", points)

    return functional


def restricted_mean(
    horizon: float | Sequence[float], site: str | None = None, *, name: str = "restricted_mean"
) -> Functional:
    """The mean time up to a horizon, before any censoring: the area under `survival`.

    Args:
        horizon: a positive time, or several, in the units of the outcome.
        site: the outcome, if the model has several.
        name: the variable's name in the fit.

    Returns:
        A functional, for a method's ``functional`` option. Several horizons make its last axis,
        ``<name>_horizon``.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> method = mgp.MGP(mgp.engines.BayesianBootstrap(), mgp.functionals.restricted_mean(4))
        >>> fit = method.run(jax.random.key(0), np.linspace(0, 8, 200))
        >>> round(float(fit.posterior["restricted_mean"].mean()))
        3
    """
    points = _points("horizon", horizon)
    if points.min() <= 0:
        raise DataError(f"`horizon` is {horizon}. Pass a positive time.")
    statistic = Statistic(points.ravel(), jnp.minimum, _limited_mean, points.max())

    def functional(population: Population) -> Features:
        return _along(name, population._average(statistic, site), "horizon", points)

    return functional


def probabilities(site: str | None = None, *, name: str = "probabilities") -> Functional:
    """The share of the population in each class of a binary, categorical or ordinal outcome.

    Args:
        site: the outcome, if the model has several.
        name: the variable's name in the fit.

    Returns:
        A functional, for a method's ``functional`` option. Its last axis, ``<name>_class``, has
        the classes' codes, or their names if the model took them from a categorical column.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> method = mgp.MGP(mgp.engines.BayesianBootstrap(), mgp.functionals.probabilities())
        >>> fit = method.run(jax.random.key(0), np.repeat([0, 1, 2], [20, 30, 50]))
        >>> fit.posterior["probabilities"].mean(["chain", "draw"]).values.round(1)
        array([0.2, 0.3, 0.5]...)
    """

    def functional(population: Population) -> Features:
        classes = population._classes(site)
        shares = population._average(Statistic(classes, jnp.equal, _mass), site)
        shares = jnp.where(jnp.abs(shares.sum(-1, keepdims=True) - 1) < 1e-3, shares, jnp.nan)
        axis = "class", _class_names(population, site, classes)
        cause = "The outcome takes values beyond the observed classes. Use `survival`."
        return Features({name: shares}, {name: Labelling({shares.ndim - 1: axis}, {}, cause)})

    return functional


def _points(option: str, values: float | Sequence[float]) -> np.ndarray:
    points = tables.numbers(option, as_arrays(values))
    if points.ndim > 1 or not points.size:
        raise DataError(f"`{option}` has shape {points.shape}. Pass a number, or a list of them.")
    return points


def _along(name: str, values: jax.Array, meaning: str, points: np.ndarray) -> Features:
    if not points.ndim:
        return Features({name: values[..., 0]}, {})
    axes = {values.ndim - 1: (meaning, points.tolist())}
    return Features({name: values}, {name: Labelling(axes)})


def _class_names(population: Population, site: str | None, classes: np.ndarray) -> list[object]:
    values, seen, _ = pick(population._recorded(), site)
    for column, _ in columns_of(population._given).values():
        is_coded = isinstance(column, pd.Categorical) and len(column.categories) == len(classes)
        if is_coded and column.shape == values.shape and (column.codes == values)[seen].all():
            return list(column.categories)
    return classes.tolist()


def _mass(d: dist.Distribution, value: jax.Array) -> jax.Array:
    return jnp.exp(d.log_prob(value))


def _cdf(d: dist.Distribution, time: jax.Array) -> jax.Array:
    """NumPyro's is defined only on the support, and for some counts not as a step function."""
    if type(d) is dist.Weibull:  # a power costs four times as much
        return 1 - jnp.exp(-jnp.exp(d.concentration * (jnp.log(time.clip(0)) - jnp.log(d.scale))))
    if d.support.is_discrete or d.event_shape:
        raise NotImplementedError
    low, high = (
        getattr(d.support, "lower_bound", -np.inf),
        getattr(d.support, "upper_bound", np.inf),
    )
    time = jnp.broadcast_to(time, d.batch_shape)
    inside = d.cdf(jnp.where((low < time) & (time < high), time, d.support.feasible_like(time)))
    return jnp.where(time <= low, 0, jnp.where(time >= high, 1, inside))


def _limited_mean(d: dist.Distribution, horizon: jax.Array) -> jax.Array:
    """E min(Y, horizon)."""
    if type(d) is dist.Exponential:
        return -jnp.expm1(-d.rate * horizon) / d.rate
    if type(d) is dist.Weibull:
        power = 1 / d.concentration
        share = gammainc(power, (horizon / d.scale) ** d.concentration)
        return d.scale * jnp.exp(gammaln(1 + power)) * share
    if type(d) is dist.LogNormal:
        z = (jnp.log(horizon) - d.loc) / d.scale
        return jnp.exp(d.loc + d.scale**2 / 2 + log_ndtr(z - d.scale)) + horizon * ndtr(-z)
    raise NotImplementedError
