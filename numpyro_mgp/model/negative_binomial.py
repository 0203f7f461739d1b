"""NumPyro's negative binomial, with a density that compiles ten times as fast."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import gammaln, xlog1py


class NegativeBinomial(dist.GammaPoisson):
    """The same law without ``betaln``, whose derivative takes XLA tens of seconds."""

    def log_prob(self, value: Any) -> jax.Array:
        shape, rate, y = (jnp.asarray(x, float) for x in (self.concentration, self.rate, value))
        # For a large shape the two log-gammas cancel, and Stirling's series does not.
        small, large = jnp.minimum(shape, 20), jnp.maximum(shape, 10)
        series = (large - 0.5) * jnp.log1p(y / large) + y * (jnp.log(large + y) - 1)
        series -= y / (12 * large * (large + y))
        rising = jnp.where(shape < 15, gammaln(small + y) - gammaln(small), series)
        return rising - gammaln(y + 1) - shape * jnp.log1p(1 / rate) - xlog1py(y, rate)


def streamlined(d: dist.Distribution) -> dist.Distribution:
    if isinstance(d, dist.GammaPoisson) and type(d).__module__.startswith("numpyro."):
        return NegativeBinomial(d.concentration, d.rate)
    return d
