"""Take a batch of distributions apart into arrays, and build one of them from its share."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.constraints import Constraint, is_dependent
from numpyro.distributions.transforms import Transform

from numpyro_mgp.model.numpyro_internals import fields_of, holds_components, set_batch_shape

# Called with an array's path and how many of its last axes belong to one distribution.
Visit = Callable[[str, Any, int], Any]


def splittable(d: dist.Distribution) -> dist.Distribution:
    """The same law, in a form whose arrays all say which of their axes are a batch's."""
    if type(d) is dist.LowRankMultivariateNormal:
        return dist.MultivariateNormal(d.loc, scale_tril=d.scale_tril)
    return d


def parameters(d: dist.Distribution, shape: tuple[int, ...]) -> dict[str, jax.Array]:
    """Every array that a distribution holds, broadcast over ``shape``."""
    found = {}

    def visit(path: str, array: Any, ndim: int) -> None:
        own = jnp.shape(array)[max(jnp.ndim(array) - ndim, 0) :]
        found[path] = jnp.broadcast_to(array, shape + own)

    _walk(d, "", 0, visit)
    return found


def cell(template: dist.Distribution, values: dict[str, Any]) -> dist.Distribution:
    """The distribution of one outcome, from one entry of each of ``parameters``."""
    return _walk(template, "", 0, lambda path, *_: values[path])


def _walk(node: Any, path: str, ndim: int, visit: Visit) -> Any:
    """Copy a distribution with its arrays replaced and its batch shape cut to ``ndim``."""
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        return visit(path, node, ndim)
    if isinstance(node, list):
        return [_walk(item, f"{path}.{i}", ndim, visit) for i, item in enumerate(node)]
    if isinstance(node, dist.ExpandedDistribution):
        base = _walk(node.base_dist, f"{path}.base", ndim, visit)
        return base if base is None else base.expand(_last(node.batch_shape, ndim))
    if not isinstance(node, dist.Distribution | Transform | Constraint):
        return node
    fields = {
        name: _walk(value, f"{path}.{name}".lstrip("."), ndim + _own_ndim(node, name), visit)
        for name, value in fields_of(node).items()
    }
    if isinstance(node, Constraint) and not fields:
        return node  # these are singletons
    clone = copy.copy(node)
    vars(clone).update(fields)
    if isinstance(node, dist.Distribution):
        set_batch_shape(clone, _last(node.batch_shape, ndim))
    return clone


def _last(shape: Sequence[int], ndim: int) -> tuple[int, ...]:
    return tuple(shape[max(len(shape) - ndim, 0) :])


def _own_ndim(node: Any, field: str) -> int:
    """The trailing axes of a field that are not batch axes of the node."""
    if isinstance(node, dist.Independent):
        return node.reinterpreted_batch_ndims
    if holds_components(node, field):
        return 1
    if field == "transforms":
        return node.event_dim
    for owner in (node, *type(node).__mro__):
        constraints = getattr(owner, "arg_constraints", None)
        if isinstance(constraints, dict) and field in constraints:
            return 0 if is_dependent(constraints[field]) else constraints[field].event_dim
    return int(field == "probs" and isinstance(node, dist.CategoricalLogits))
