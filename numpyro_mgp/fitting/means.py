"""The mean of the outcomes that a site simulates, which is not always NumPyro's ``mean``."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from numpyro_mgp.functionals.population import NUM_REPLICATES
from numpyro_mgp.model import families
from numpyro_mgp.model.sites import Site, simulate

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)


def mean_of(site: Site, key: jax.Array) -> jax.Array:
    if families.is_enumerable(site.base):
        values, weights = families.nodes(site.base, jnp.zeros(site.shape))
        return jnp.sum(values * weights, 0)
    try:
        return jnp.broadcast_to(_exact_mean(site.base), site.shape + site.base.event_shape)
    except NotImplementedError:
        return simulate(site, jax.random.fold_in(key, 1), (NUM_REPLICATES,)).mean(0)


def parts_of(d: dist.Distribution) -> list[dist.Distribution]:
    """A distribution, and all that it wraps or mixes."""
    fields = jax.tree.leaves(vars(d), lambda x: isinstance(x, dist.Distribution))
    return [d, *(part for x in fields if isinstance(x, dist.Distribution) for part in parts_of(x))]


def _exact_mean(d: dist.Distribution) -> jax.Array:
    if type(d) is dist.VonMises:
        return _angle_mean(d.loc, d.concentration)
    if _is_bounded_cauchy(d):
        loc, scale = d.base_dist.loc, d.base_dist.scale
        a, b = (d.low - loc) / scale, (d.high - loc) / scale
        return loc + scale * jnp.log(jnp.hypot(1, b) / jnp.hypot(1, a)) / jnp.arctan2(
            b - a, 1 + a * b
        )
    if any(_is_direction(part) or _is_bounded_cauchy(part) for part in parts_of(d)):
        raise NotImplementedError
    return d.mean


def _is_bounded_cauchy(d: dist.Distribution) -> bool:
    """NumPyro gives it no mean, though it has one."""
    return isinstance(d, dist.TwoSidedTruncatedDistribution) and type(d.base_dist) is dist.Cauchy


def _is_direction(d: dist.Distribution) -> bool:
    """NumPyro's ``mean`` is then the mean direction, and no average of the outcomes."""
    support = getattr(d.support, "base_constraint", d.support)
    return type(support) in (type(constraints.circular), type(constraints.sphere))


def _angle_mean(loc: jax.Array, concentration: jax.Array) -> jax.Array:
    """The mass that passes ±π comes back 2π away."""
    centre = (loc + np.pi) % (2 * np.pi) - np.pi
    start = np.pi - jnp.abs(centre)
    half = jnp.minimum(np.pi - start, 10 / jnp.sqrt(concentration)) / 2
    angles = start[..., None] + half[..., None] * (1 + _NODES)
    kappa = jnp.asarray(concentration, float)[..., None]
    density = jnp.exp(-2 * kappa * jnp.sin(angles / 2) ** 2) / jax.scipy.special.i0e(kappa)
    return centre - jnp.sign(centre) * half * (density @ _WEIGHTS)
