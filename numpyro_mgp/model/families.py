"""Expectations over an outcome's distribution: exact where possible, else by simulation."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import polygamma

from numpyro_mgp.compute.trees import Tree

NUM_NODES = 64


class _Grid(NamedTuple):
    """Where a unimodal density lies, on the unconstrained scale of its support."""

    centre: Tree
    spread: dist.Distribution
    reach: Tree = 45.0  # in units of the spread


def _log_gamma_grid(shape: Tree, rate: Tree) -> _Grid:
    spread = jnp.minimum(shape**-0.5, 1.5)
    return _Grid(jnp.log(shape / rate), spread, jnp.maximum(20, 12 / (shape * spread)))


def _beta_grid(d: dist.Distribution) -> _Grid:
    a, b = d.concentration1, d.concentration0
    return _Grid(jnp.log(a / b), jnp.minimum(jnp.sqrt(1 / a + 1 / b), 1.5), 15.0)


_GRIDS: dict[type, Callable[[dist.Distribution], _Grid]] = {
    dist.Normal: lambda d: _Grid(d.loc, d.scale, 8.0),
    dist.LogNormal: lambda d: _Grid(d.loc, d.scale, 10.0),
    dist.Laplace: lambda d: _Grid(d.loc, d.scale, 20.0),
    dist.Logistic: lambda d: _Grid(d.loc, d.scale, 20.0),
    dist.Gumbel: lambda d: _Grid(d.loc, d.scale, 20.0),
    dist.Cauchy: lambda d: _Grid(d.loc, d.scale, 1e4),
    dist.StudentT: lambda d: _Grid(d.loc, d.scale, 45 + 1e4 ** (1 / jnp.maximum(d.df, 1))),
    dist.HalfNormal: lambda d: _Grid(jnp.log(d.scale), 0.7, 20.0),
    dist.Exponential: lambda d: _log_gamma_grid(1.0, d.rate),
    dist.Gamma: lambda d: _log_gamma_grid(d.concentration, d.rate),
    dist.Weibull: lambda d: _Grid(jnp.log(d.scale), 1 / d.concentration, 20.0),
    dist.Beta: _beta_grid,
    dist.BetaProportion: _beta_grid,
}
_COUNTS = (
    dist.Poisson,
    dist.GammaPoisson,
    dist.BinomialLogits,
    dist.BinomialProbs,
    dist.GeometricLogits,
    dist.GeometricProbs,
)
_FINITE = (dist.BernoulliLogits, dist.BernoulliProbs, dist.CategoricalLogits, dist.CategoricalProbs)
MULTINOMIALS = (dist.MultinomialLogits, dist.MultinomialProbs)
CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)


def is_enumerable(d: dist.Distribution) -> bool:
    return isinstance(d, _FINITE)


def has_nodes(d: dist.Distribution) -> bool:
    return type(d) in _GRIDS or isinstance(d, _COUNTS + _FINITE)


def nodes(d: dist.Distribution, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Outcomes and their probabilities, along a new first axis, for a quadrature.

    ``offsets`` in (0, 1) shift each outcome's grid. Random ones make sums of rough
    functions unbiased, and 0.5 keeps a grid symmetric.
    """
    steps = jnp.arange(NUM_NODES).reshape(-1, *(1,) * offsets.ndim)
    log_widths: Tree
    if is_enumerable(d):
        values = d.enumerate_support(expand=False).reshape(-1, *(1,) * offsets.ndim)
        values, log_widths = (jnp.broadcast_to(values, values.shape[:1] + offsets.shape), 0.0)
    elif isinstance(d, _COUNTS):
        values, log_widths = _count_nodes(d, steps, offsets)
    else:
        centre, spread, reach = _GRIDS[type(d)](d)
        # Evenly spaced in arcsinh: fine near the centre, yet reaching heavy tails.
        t = jnp.arcsinh(reach) * (2 * (steps + offsets) / NUM_NODES - 1)
        transform, z = dist.biject_to(d.support), centre + spread * jnp.sinh(t)
        values = transform(z)
        log_widths = jnp.log(jnp.cosh(t)) + transform.log_abs_det_jacobian(z, values)
    log_weights = d.log_prob(values) + log_widths
    weights = jax.nn.softmax(jnp.where(jnp.isfinite(log_weights), log_weights, -jnp.inf), 0)
    # A node without mass may have overflowed, and 0 × inf would spoil a sum.
    likeliest = jnp.take_along_axis(values, weights.argmax(0, keepdims=True), 0)
    return jnp.where(weights > 0, values, likeliest), weights


def _count_nodes(
    d: dist.Distribution, steps: jax.Array, offsets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One count from each of a row of bins that start one wide and grow as needed."""
    sd = jnp.sqrt(d.variance)
    low = jnp.floor(jnp.maximum(d.mean - 6 * sd, 0))
    high = d.mean + 7 * sd + 8 * d.variance / jnp.maximum(d.mean, 1e-30)
    excess = jnp.maximum(high - low - NUM_NODES, 0)
    power = jnp.clip(1 + 2 * sd / jnp.maximum(d.mean, 1e-30), 1, 5)

    def edge(k: jax.Array) -> jax.Array:
        return low + k + jnp.floor(excess * (k / NUM_NODES) ** power)

    widths = edge(steps + 1) - edge(steps)
    return (edge(steps) + jnp.floor(offsets * widths)).astype(int), jnp.log(widths)


def sample(d: dist.Distribution, rng_key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
    """``d.sample``, but faster or for parameters that are traced."""
    if type(d) in (*MULTINOMIALS, dist.DirichletMultinomial):
        return _sample_counts(d, rng_key, shape + d.batch_shape)
    if type(d) is not dist.StudentT:
        return d.sample(rng_key, shape)
    # Bailey's polar method. NumPyro's gamma rejection loop is many times slower.
    u, v = jax.random.uniform(rng_key, (2, *shape, *d.batch_shape))
    radius = jnp.sqrt(d.df * jnp.expm1(-2 * jnp.log1p(-u) / d.df))
    return d.loc + d.scale * radius * jnp.cos(2 * np.pi * v)


def _sample_counts(d: dist.Distribution, rng_key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """By conditional binomials. NumPyro draws each trial, and so must know their number."""
    if type(d) is dist.DirichletMultinomial:
        rng_key, own = jax.random.split(rng_key)
        probs = jax.random.dirichlet(own, d.concentration, shape)
    else:
        probs = jnp.broadcast_to(_class_probs(d), shape + d.event_shape)
    trials = jnp.broadcast_to(d.total_count, shape).astype(probs.dtype)
    return jax.random.multinomial(rng_key, trials, probs).astype(int)


def _class_probs(d: dist.Distribution) -> jax.Array:
    # Reading `probs` of the logit form would cache a traced value on the distribution.
    return jax.nn.softmax(d.logits) if type(d) is dist.MultinomialLogits else d.probs


def multinomial_moments(d: dist.Distribution) -> tuple[jax.Array, jax.Array]:
    """The mean and the covariance of one outcome's score, by its logits or its probabilities."""
    probs, trials = _class_probs(d), d.total_count
    if type(d) is dist.MultinomialLogits:
        return jnp.zeros_like(probs), trials * (jnp.diag(probs) - jnp.outer(probs, probs))
    inverse = jnp.where(probs > 0, 1 / probs, 0)
    possible = jnp.sign(inverse)
    return trials * possible, trials * (jnp.diag(inverse) - jnp.outer(possible, possible))


def _student_t_information(d: dist.Distribution) -> dict[tuple[str, str], Tree]:
    df, precision = jnp.asarray(d.df, float), d.scale**-2.0
    # The exact form cancels in float32 as df grows, where its expansion is as good.
    exact = (polygamma(1, df / 2) - polygamma(1, (df + 1) / 2)) / 4
    exact -= (df + 5) / (2 * df * (df + 1) * (df + 3))
    expansion = (3.5 - 13 / df + 39.5 / df**2) / df**4
    return {
        ("loc", "loc"): precision * (df + 1) / (df + 3),
        ("scale", "scale"): precision * 2 * df / (df + 3),
        ("df", "scale"): -2 / (d.scale * (df + 1) * (df + 3)),
        ("df", "df"): jnp.where(df < 20, exact, expansion),
    }


def _trigamma(x: Tree) -> jax.Array:
    """By its recurrence and its series, to eight digits. JAX's takes far longer for each row."""
    u = 1 / (jnp.asarray(x, float) + 6)
    series = u + u**2 / 2 + u**3 / 6 - u**5 / 30 + u**7 / 42
    return sum((1 / (x + k) ** 2 for k in range(6)), series)


def _gamma_information(d: dist.Distribution) -> dict[tuple[str, str], Tree]:
    return {
        ("concentration", "concentration"): _trigamma(d.concentration),
        ("concentration", "rate"): -1 / d.rate,
        ("rate", "rate"): d.concentration / d.rate**2,
    }


# The commonest families skip the quadrature. Entries that are left out are zero.
INFORMATION: dict[type, Callable[[dist.Distribution], dict[tuple[str, str], Tree]]] = {
    dist.Normal: lambda d: {("loc", "loc"): d.scale**-2.0, ("scale", "scale"): 2 * d.scale**-2.0},
    dist.StudentT: _student_t_information,
    dist.Gamma: _gamma_information,
    dist.Exponential: lambda d: {("rate", "rate"): d.rate**-2.0},
    dist.Poisson: lambda d: {("rate", "rate"): 1 / jnp.maximum(d.rate, 1e-30)},
}
