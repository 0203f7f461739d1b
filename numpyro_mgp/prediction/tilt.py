"""A model whose outcome is tilted by a weight on its values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from numpyro_mgp.errors import ModelError
from numpyro_mgp.model import families
from numpyro_mgp.model.numpyro_internals import mask_in


@dataclass(frozen=True)
class ExponentialTilt:
    """The weight exp(``beta`` (y − ``centre``)). The centre only keeps it from overflowing."""

    beta: float
    centre: float = 0.0

    def __call__(self, y: Any) -> Any:
        return _namespace(y).exp(self.beta * (y - self.centre))


@dataclass(frozen=True)
class ClassWeights:
    """The weight ``weights[y]`` of class y."""

    weights: tuple[float, ...]

    def __call__(self, y: Any) -> Any:
        xp = _namespace(y)
        return xp.asarray(self.weights)[xp.asarray(y).astype(int)]


def _namespace(y: Any) -> Any:
    return jnp if isinstance(y, jax.Array) else np


def tilt(model: Callable[..., Any], label_weight: Any, site: str = "y") -> Callable[..., Any]:
    """The model in which ``site`` has its density times ``label_weight(y)``, renormalised.

    Fitting it tilts the posterior in training, which treats the training rows as draws
    from the target population. ``label_weight`` must be written with ``jax.numpy``.
    """

    @wraps(model, updated=())
    def tilted(*args: Any, **kwargs: Any) -> Any:
        with (handler := _Tilt(site, label_weight)):
            result = model(*args, **kwargs)
        if not handler.found:
            raise ModelError(f"The model has no site '{site}'. Pass `tilt` the outcome's `site`.")
        return result

    return tilted


class _Tilt(Messenger):
    def __init__(self, site: str, weight: Any) -> None:
        super().__init__()
        self.site, self.weight, self.found = site, weight, False

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] == self.site:
            msg["fn"], self.found = self._tilted(msg["fn"]), True

    def _tilted(self, fn: Any) -> Any:
        if isinstance(fn, dist.MaskedDistribution):
            return self._tilted(fn.base_dist).mask(mask_in(fn))
        if isinstance(fn, dist.ExpandedDistribution):
            return self._tilted(fn.base_dist).expand(fn.batch_shape)
        if isinstance(fn, dist.Independent):
            return self._tilted(fn.base_dist).to_event(fn.reinterpreted_batch_ndims)
        if families.is_enumerable(fn):
            values = fn.enumerate_support(expand=False)
            logits = jnp.moveaxis(fn.log_prob(values) + jnp.log(self.weight(values)), 0, -1)
            return dist.CategoricalLogits(logits, validate_args=False)
        exponential = isinstance(self.weight, ExponentialTilt)
        if exponential and type(fn) is dist.Normal:
            return dist.Normal(fn.loc + self.weight.beta * fn.scale**2, fn.scale)
        heavy = isinstance(fn, dist.StudentT | dist.Cauchy)
        if not families.has_nodes(fn) or (exponential and heavy):
            raise ModelError(
                f"The {type(fn).__name__} at site '{self.site}' cannot be renormalised under "
                "this weight. Use the model as it is, with `tilt_predictive=True`."
            )
        return _Tilted(fn, self.weight)


class _Tilted(dist.Distribution):
    """Normalised, and drawn from, by the quadrature of its base distribution."""

    pytree_data_fields = ("base_dist",)
    pytree_aux_fields = ("weight",)

    def __init__(self, base_dist: Any, weight: Any) -> None:
        self.base_dist, self.weight = base_dist, weight
        super().__init__(base_dist.batch_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.base_dist.support

    def _nodes(self, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
        values, shares = families.nodes(self.base_dist, offsets)
        return values, shares * self.weight(values)

    def log_prob(self, value: Any) -> jax.Array:
        total = self._nodes(jnp.full(self.batch_shape, 0.5))[1].sum(0)
        return self.base_dist.log_prob(value) + jnp.log(self.weight(value) / total)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        first, second = jax.random.split(key)
        values, masses = self._nodes(jax.random.uniform(first, sample_shape + self.batch_shape))
        picks = jax.random.categorical(second, jnp.log(masses), axis=0)
        return jnp.take_along_axis(values, picks[None], 0)[0]
