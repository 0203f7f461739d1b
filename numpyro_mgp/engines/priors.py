"""Priors on the coefficients of `SparseRegression`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_mgp.errors import DataError, check_positive


@dataclass(frozen=True)
class Ridge:
    """A Normal prior for `SparseRegression`.

    Args:
        variance: each coefficient is N(0, ``variance``).

    Example:
        >>> from numpyro_mgp.engines import SparseRegression
        >>> SparseRegression(Ridge(4.0)).prior
        Ridge(variance=4.0)
    """

    variance: float = 1.0

    def __post_init__(self) -> None:
        check_positive("variance", self.variance)

    @property
    def ladder(self) -> np.ndarray:
        return np.array([self.variance], float)

    def precision(self, beta: jax.Array, rung: jax.Array) -> jax.Array:
        return jnp.full_like(beta, 1 / rung)

    def curvature(self, beta: jax.Array) -> jax.Array:
        return jnp.full_like(beta, 1 / self.variance)


@dataclass(frozen=True)
class SpikeSlab:
    """A prior for `SparseRegression` that holds most coefficients near zero.

    Args:
        slab_variance: an active coefficient is N(0, ``slab_variance``).
        spike_variance: any other is N(0, ``spike_variance``).
        slab_prob: the prior probability that a coefficient is active.

    Example:
        >>> from numpyro_mgp.engines import SparseRegression
        >>> SparseRegression(SpikeSlab(slab_prob=0.05), df=4).prior
        SpikeSlab(slab_variance=1.0, spike_variance=0.0005, slab_prob=0.05)
    """

    slab_variance: float = 1.0
    spike_variance: float = 0.0005
    slab_prob: float = 0.1

    def __post_init__(self) -> None:
        for name in ("slab_variance", "spike_variance", "slab_prob"):
            check_positive(name, getattr(self, name))
        if not (self.spike_variance < self.slab_variance and self.slab_prob < 1):
            raise DataError(
                f"{self} is not a spike and a slab. Pass a `spike_variance` below "
                "`slab_variance`, and a `slab_prob` below 1."
            )

    @property
    def ladder(self) -> np.ndarray:
        """Spike variances for EM, from half the slab's down. A narrow one at once would
        trap every coefficient at zero.
        """
        decades = 10.0 ** np.arange(np.log10(self.slab_variance / self.spike_variance))
        rungs = self.spike_variance * np.outer(decades, [1, 2]).ravel()
        return rungs[: max(np.sum(rungs <= 0.5001 * self.slab_variance), 1)][::-1]

    def precision(self, beta: jax.Array, rung: jax.Array) -> jax.Array:
        """EM's expected precision, when the spike's variance is ``rung``."""
        slab = self._in_slab(beta, rung)
        return slab / self.slab_variance + (1 - slab) / rung

    def curvature(self, beta: jax.Array) -> jax.Array:
        """Minus the second derivative of the log density, which may be negative."""
        spike = jnp.asarray(self.spike_variance)
        slab, gap = self._in_slab(beta, spike), 1 / spike - 1 / self.slab_variance
        return self.precision(beta, spike) - (beta * gap) ** 2 * slab * (1 - slab)

    def _in_slab(self, beta: jax.Array, spike: jax.Array) -> jax.Array:
        odds = self.slab_prob / (1 - self.slab_prob) * jnp.sqrt(spike / self.slab_variance)
        return jax.nn.sigmoid(jnp.log(odds) + beta**2 * (1 / spike - 1 / self.slab_variance) / 2)
