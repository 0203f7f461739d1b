"""Run a model on some arguments, with its latent sites set to one draw."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

from numpyro_mgp.compute.trees import Array
from numpyro_mgp.data.call import Call
from numpyro_mgp.errors import DataError
from numpyro_mgp.jobs.draws import saved_name
from numpyro_mgp.model.numpyro_internals import fields_of, set_batch_shape
from numpyro_mgp.model.sites import Message, is_latent, run_model

ModelTrace = dict[str, Message]
Shape = tuple[int, ...]


class Point(NamedTuple):
    """Values for latent sites. Those that it lacks are drawn with the key."""

    values: Mapping[str, Array]  # by the name that a fit gives them
    free: Mapping[str, Array]  # on the unconstrained scale
    key: Array


TraceFn = Callable[[Point], ModelTrace]
# Gives a site of this shape the value that it would otherwise draw.
Filler = Callable[[Message, Shape], Array]


class LatentShapeError(DataError):
    """The arguments give a latent site more or fewer values than the fit has."""


@dataclass(frozen=True)
class Rerun:
    call: Call
    fresh: Collection[str] = ()  # the plates and sites whose latents are not the fit's
    copied: Collection[int] = ()  # the lengths along which the arguments repeat the fit's units

    def is_fresh(self, msg: Message) -> bool:
        return any(
            x in self.fresh for x in (msg["name"], *(f.name for f in msg["cond_indep_stack"]))
        )

    def is_shared(self, msg: Message, point: Point) -> bool:
        """Whether a site takes the fit's value."""
        known = msg["name"] in point.free or saved_name(msg["name"]) in point.values
        return is_latent(msg) and known and not self.is_fresh(msg)

    def __call__(self, point: Point, filler: Filler | None = None) -> ModelTrace:
        def substitute_fn(msg: Message) -> Array | None:
            if not is_latent(msg):
                return None
            name, shape = msg["name"], msg["kwargs"]["sample_shape"] + msg["fn"].shape()
            if name in point.free:
                transform = dist.biject_to(msg["fn"].support)
                return transform(self._sized(msg, point.free[name], transform.inverse_shape(shape)))
            if self.is_shared(msg, point):
                return self._sized(msg, point.values[saved_name(name)], shape)
            return filler(msg, shape) if filler else None

        return run_model(self.call, substitute_fn, cast(jax.Array, point.key))

    def _sized(self, msg: Message, value: Array, shape: Shape) -> Array:
        """The same operations for any size, so that the traces of two calls line up."""
        if value.ndim == len(shape):
            pairs = list(zip(value.shape, shape, strict=True))
            if self.is_fresh(msg):  # new groups come last, and the others' values are not used
                return lax.pad(value, jnp.ones((), value.dtype), [(b - a, 0, 0) for a, b in pairs])
            if all(has == want or (has in self.copied and not want % has) for has, want in pairs):
                for axis, (has, want) in enumerate(pairs):
                    if has in self.copied:
                        value = jnp.take(value, np.arange(want) % has, axis, mode="clip")
                return value
        raise LatentShapeError(
            f"Site '{msg['name']}' has shape {shape} for these arguments, but {value.shape} in the "
            "fit. Pass the columns and levels that the fit had, or use `NewGroups` for new groups."
        )


def map_numbers(
    node: Any,
    path: str,
    visit: Callable[[str, Any], Any],
    resize: Callable[[str, Shape], Shape] = lambda path, shape: shape,
) -> Any:
    """Copy distributions with each array or number, and each batch shape, replaced."""
    if (
        isinstance(node, jax.Array | np.ndarray | np.generic | float | int)
        and type(node) is not bool
    ):
        return visit(path, node)

    def inner(name: object, child: Any) -> Any:
        return map_numbers(child, f"{path}.{name}", visit, resize)

    if type(node) is list:
        return [inner(place, item) for place, item in enumerate(node)]
    if type(node) is dict:
        return {name: inner(name, item) for name, item in node.items()}
    if isinstance(node, dist.ExpandedDistribution):
        shape = resize(path, node.batch_shape)
        return dist.ExpandedDistribution(inner("base", node.base_dist), shape)
    if isinstance(node, dist.Independent):
        return dist.Independent(inner("base", node.base_dist), node.reinterpreted_batch_ndims)
    if not isinstance(node, dist.Distribution | Transform | Constraint) or not fields_of(node):
        return node
    clone = copy.copy(node)
    vars(clone).update(map_numbers(fields_of(node), path, visit, resize))
    if isinstance(node, dist.Distribution):
        set_batch_shape(clone, resize(path, node.batch_shape))
    return clone


def numbers_in(node: Any) -> tuple[dict[str, Any], dict[str, Shape]]:
    """What `map_numbers` would visit and resize, by path."""
    numbers: dict[str, Any] = {}
    shapes: dict[str, Shape] = {}
    map_numbers(node, "", numbers.setdefault, shapes.setdefault)
    return numbers, shapes
