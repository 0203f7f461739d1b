"""A model whose outcome is tilted by a weight on its values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from types import ModuleType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from numpyro_mgp.compute.trees import Array
from numpyro_mgp.data.call import Argument, Model
from numpyro_mgp.errors import ModelError
from numpyro_mgp.model import families
from numpyro_mgp.model.numpyro_internals import mask_in
from numpyro_mgp.model.sites import Message

# From an array of outcomes to a weight of at least 0 for each.
LabelWeight: TypeAlias = Callable[[Array], Array]


@dataclass(frozen=True)
class ExponentialTilt:
    """The label weight exp(``beta`` (y − ``centre``)). Call it on an array of outcomes.

    Args:
        beta: the log of the weight's ratio for each unit of the outcome.
        centre: only keeps the weight from overflowing.

    Example:
        >>> import numpy as np, numpyro_mgp as mgp
        >>> mgp.ExponentialTilt(np.log(2), centre=10)(np.array([9, 10, 11]))
        array([0.5, 1. , 2. ])
    """

    beta: float
    centre: float = 0.0

    def __call__(self, y: Array) -> Array:
        return _namespace(y).exp(self.beta * (y - self.centre))


@dataclass(frozen=True)
class ClassWeights:
    """The label weight ``weights[y]``. Call it on an array of classes, coded from 0.

    Args:
        weights: each class's share of the target over its share of the source.

    Example:
        >>> import numpy as np, numpyro_mgp as mgp
        >>> mgp.ClassWeights((0.4, 1.6))(np.array([1, 0, 1]))
        array([1.6, 0.4, 1.6])
    """

    weights: tuple[float, ...]

    def __call__(self, y: Array) -> Array:
        xp = _namespace(y)
        return xp.asarray(self.weights)[xp.asarray(y).astype(int)]


def _namespace(y: Array) -> ModuleType:
    return jnp if isinstance(y, jax.Array) else np


def tilt(model: Model, label_weight: LabelWeight, site: str = "y") -> Model:
    """Multiply an outcome's density by a label weight, and renormalise it.

    Fitting the result tilts the posterior in training, which treats the training rows as
    draws from the target population.

    Args:
        model: a NumPyro model.
        label_weight: w(y), such as `ExponentialTilt`, `ClassWeights` or a function
            that is written with ``jax.numpy``.
        site: the outcome's name.

    Returns:
        A model with the same arguments.

    Example:
        >>> import numpyro, numpyro.distributions as dist, numpyro_mgp as mgp
        >>> def model(y=None):
        ...     numpyro.sample("y", dist.Normal(0, 2), obs=y)
        >>> tilted = mgp.tilt(model, mgp.ExponentialTilt(0.5))
        >>> float(numpyro.handlers.trace(tilted).get_trace(1.0)["y"]["fn"].mean)
        2.0
    """

    @wraps(model, updated=())
    def tilted(*args: Argument, **kwargs: Argument) -> object:
        with (handler := _Tilt(site, label_weight)):
            result = model(*args, **kwargs)
        if not handler.found:
            raise ModelError(f"The model has no site '{site}'. Pass `tilt` the outcome's `site`.")
        return result

    return tilted


class _Tilt(Messenger):
    def __init__(self, site: str, weight: LabelWeight) -> None:
        super().__init__()
        self.site, self.weight, self.found = site, weight, False

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["name"] == self.site:
            msg["fn"], self.found = self._tilted(msg["fn"]), True

    def _tilted(self, fn: dist.Distribution) -> dist.Distribution:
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
        if isinstance(self.weight, ExponentialTilt) and type(fn) is dist.Normal:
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

    def __init__(self, base_dist: dist.Distribution, weight: LabelWeight) -> None:
        self.base_dist, self.weight = base_dist, weight
        super().__init__(base_dist.batch_shape, validate_args=False)

    @property
    def support(self) -> dist.constraints.Constraint:
        return self.base_dist.support

    def _nodes(self, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
        values, shares = families.nodes(self.base_dist, offsets)
        return values, shares * self.weight(values)

    def log_prob(self, value: Array) -> jax.Array:
        total = self._nodes(jnp.full(self.batch_shape, 0.5))[1].sum(0)
        return self.base_dist.log_prob(value) + jnp.log(self.weight(value) / total)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        first, second = jax.random.split(key)
        values, masses = self._nodes(jax.random.uniform(first, sample_shape + self.batch_shape))
        picks = jax.random.categorical(second, jnp.log(masses), axis=0)
        return jnp.take_along_axis(values, picks[None], 0)[0]
