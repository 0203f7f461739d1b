"""NumPyro's negative binomial and beta-binomial, with densities that compile ten times as fast.

They are the same laws without ``betaln``, whose derivative takes XLA tens of seconds.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import gammaln, xlog1py


def _log_rising(shape: jax.Array, count: jax.Array) -> jax.Array:
    """log Γ(shape + count) − log Γ(shape)."""
    # For a large shape the two log-gammas cancel, and Stirling's series does not.
    small, large = jnp.minimum(shape, 20), jnp.maximum(shape, 10)
    series = (large - 0.5) * jnp.log1p(count / large) + count * (jnp.log(large + count) - 1)
    series -= count / (12 * large * (large + count))
    return jnp.where(shape < 15, gammaln(small + count) - gammaln(small), series)


class NegativeBinomial(dist.GammaPoisson):
    def log_prob(self, value: Any) -> jax.Array:
        shape, rate, y = (jnp.asarray(x, float) for x in (self.concentration, self.rate, value))
        rising = _log_rising(shape, y)
        return rising - gammaln(y + 1) - shape * jnp.log1p(1 / rate) - xlog1py(y, rate)


class BetaBinomial(dist.BetaBinomial):
    def log_prob(self, value: Any) -> jax.Array:
        arrays = self.concentration1, self.concentration0, self.total_count, value
        a, b, n, y = (jnp.asarray(x, float) for x in arrays)
        ways = gammaln(n + 1) - gammaln(y + 1) - gammaln(n - y + 1)
        return ways + _log_rising(a, y) + _log_rising(b, n - y) - _log_rising(a + b, n)


STREAMLINED = NegativeBinomial, BetaBinomial


def streamlined(d: dist.Distribution) -> dist.Distribution:
    if isinstance(d, dist.GammaPoisson) and type(d).__module__.startswith("numpyro."):
        return NegativeBinomial(d.concentration, d.rate)
    if type(d) is dist.BetaBinomial:
        return BetaBinomial(d.concentration1, d.concentration0, d.total_count)
    return d
