"""Run a model under handlers, and read each site as a table of log-density terms."""

import copy
from collections.abc import Callable, Collection, Mapping
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from numpyro_mgp.compute.trees import Array
from numpyro_mgp.data.call import Argument, Call, as_arrays, map_items
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.model import families
from numpyro_mgp.model.compound_counts import streamlined
from numpyro_mgp.model.numpyro_internals import is_from_control_flow, mask_in, starts_scan

Message = dict[str, Any]
# Gives a site's value, or None to leave it to be drawn.
LatentFn = Callable[[Message], Array | None]

_HANDLER_MASK = "masked_by_handler"


class Site(NamedTuple):
    """A sample site with its plates, masks and ``to_event`` taken off."""

    base: dist.Distribution
    value: Array
    shape: tuple[int, ...]  # of its terms
    mask: Any  # True, False or an array that broadcasts to the terms
    scale: Array | float | None
    event_ndim: int  # trailing axes of the terms that `to_event` joined
    masks_jacobian: bool = False  # as `handlers.mask` does, and `Distribution.mask` does not

    def log_prob(self) -> jax.Array:
        base = self.base if self.mask is True else self.base.mask(self.mask)
        terms = jnp.broadcast_to(base.log_prob(self.value), self.shape)
        return terms if self.scale is None else terms * self.scale


class _Control(Messenger):
    """Refuses what no method supports, and notes the sites that a ``scan`` holds."""

    def __init__(self) -> None:
        super().__init__()
        self.in_scan = False

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise ModelError(
                f"Plate '{msg['name']}' is subsampled, so a fit would see one batch of "
                "the data. Remove `subsample_size`."
            )
        if msg["type"] == "control_flow":
            self.in_scan = starts_scan(msg)
        elif "name" in msg:
            msg["in_scan"] = self.in_scan and is_from_control_flow(msg)


class FixedParams(Messenger):
    """Gives `param` sites and `prng_key` the same values in every run of a call."""

    def __init__(self, call: Call) -> None:
        super().__init__(call.model)
        self.params, self.count = call.params, count()

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "param" and msg["name"] in (self.params or {}):
            # A copy, since `random_flax_module` writes into its parameters.
            msg["value"] = map_items(lambda x: x, (self.params or {})[msg["name"]])
        if msg["type"] != "prng_key" or msg["value"] is not None:
            return
        if self.params is not None:
            msg["value"] = jax.random.key(0)  # as under NumPyro's MCMC
        elif msg["kwargs"]["rng_key"] is None:
            msg["value"] = jax.random.key(next(self.count))


def trace_model(
    call: Call, latent_fn: LatentFn, rng_key: jax.Array | int = 0
) -> dict[str, Message]:
    """Trace the model, with ``latent_fn`` giving each latent value, or None to draw it.

    Labels, the discrete latents, are always drawn.
    """

    def substitute_fn(msg: Message) -> Any:
        if not is_latent(msg) or is_label(msg):
            return None
        if numpyro.get_mask() is not None:
            msg["infer"] = msg["infer"] | {_HANDLER_MASK: True}  # which a `scan` passes on too
        return latent_fn(msg)

    trace = run_model(call, substitute_fn, rng_key)
    _check_labels(call, trace)
    return trace


def run_model(call: Call, substitute_fn: LatentFn, rng_key: jax.Array | int) -> dict[str, Message]:
    # `block` keeps these runs from any handlers that the caller has open.
    with handlers.block(), handlers.trace() as trace, _Control():
        model = handlers.substitute(FixedParams(call), substitute_fn=substitute_fn)
        handlers.seed(model, rng_key)(*call.args, **call.kwargs)
    for msg in trace.values():
        if msg["type"] == "sample" and msg["is_observed"]:
            msg["value"] = _as_array(msg["value"])
    return trace


def _as_array(value: Argument) -> Array:
    value = as_arrays(value)
    return jnp.asarray(value) if isinstance(value, list | tuple) else value


def is_latent(msg: Message) -> bool:
    return msg["type"] == "sample" and not msg["is_observed"]


def is_label(msg: Message) -> bool:
    return is_latent(msg) and msg["fn"].support.is_discrete


def constrain(values: Mapping[str, Array], decentred: Collection[str] = ()) -> LatentFn:
    """A ``latent_fn`` for values on the unconstrained scale, standardised if decentred."""

    def latent_fn(msg: Message) -> Any:
        value = values.get(msg["name"])
        if msg["name"] in decentred:
            base = read_site(msg | {"value": value}).base
            return base.loc + base.scale * value
        return None if value is None else dist.biject_to(msg["fn"].support)(value)

    return latent_fn


def prior_mean(msg: Message) -> jax.Array:
    """The prior's mean where it has one, and otherwise the middle of its support."""
    fn = msg["fn"]
    shape = msg["kwargs"]["sample_shape"] + fn.shape()
    transform = dist.biject_to(fn.support)
    middle = transform(jnp.zeros(transform.inverse_shape(shape)))
    try:
        mean = jnp.broadcast_to(fn.mean, shape)
    except NotImplementedError:
        return middle
    return jnp.where(jnp.isfinite(mean), mean, middle)


def read_site(msg: Message) -> Site:
    fn, value = msg["fn"], _as_array(msg["value"])
    outer, masks = fn, []
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution | dist.MaskedDistribution):
        if isinstance(fn, dist.MaskedDistribution):
            masks.append((mask_in(fn), fn.event_dim))
        fn = fn.base_dist

    def widen(array: Any, event_dim: int) -> Any:
        if array is None or np.ndim(array) == 0:
            return array
        return jnp.reshape(array, jnp.shape(array) + (1,) * (event_dim - fn.event_dim))

    mask: Any = True
    for item, event_dim in masks:
        mask = widen(item, event_dim) if mask is True else mask & widen(item, event_dim)
    batch = outer.shape()[: len(outer.shape()) - fn.event_dim]
    given = np.shape(value)[: np.ndim(value) - fn.event_dim]
    scale = widen(msg["scale"], outer.event_dim)
    shape = _term_shape(msg["name"], given, batch, np.shape(scale))
    if jnp.result_type(value) == np.bool_ or not fn.support.is_discrete:
        value = jnp.asarray(value, int if fn.support.is_discrete else float)
    elif isinstance(fn, dist.CategoricalLogits | dist.CategoricalProbs):
        # Labels read from a file are often floats, with NaN under a mask.
        is_float = jnp.issubdtype(jnp.result_type(value), jnp.floating)
        value = jnp.asarray(jnp.nan_to_num(value) if is_float else value, int)
    event_ndim, hidden = outer.event_dim - fn.event_dim, _HANDLER_MASK in msg["infer"]
    return Site(streamlined(fn), value, shape, mask, scale, event_ndim, hidden)


def uncensored(site: Site) -> Site:
    """The site of the outcome before censoring. An interval's lower end stands for its value."""
    if not isinstance(site.base, families.CENSORED):
        return site
    value = site.value[..., 0] if site.base.event_dim else site.value
    return site._replace(base=site.base.base_dist, value=value)


def simulate(site: Site, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
    base = site.base
    extra = len(site.shape) - len(base.batch_shape)
    if site.shape[extra:] == base.batch_shape:
        return families.sample(base, key, shape + site.shape[:extra])
    return base.expand(site.shape).sample(key, shape)


def standard_log_prob(site: Site, standardised: jax.Array) -> jax.Array:
    """The terms of a decentred site."""
    base = copy.copy(site.base)
    base.loc, base.scale = 0.0, 1.0
    return base.log_prob(standardised)


def log_jacobian(site: Site, unconstrained: jax.Array) -> jax.Array:
    """The change-of-variables term of a latent site, in the shape of its terms.

    In NumPyro it is a `factor` beside the site, so the same handlers scale and mask it.
    """
    transform = dist.biject_to(site.base.support)
    terms = transform.log_abs_det_jacobian(unconstrained, site.value)
    terms = jnp.sum(terms, tuple(range(len(site.shape), jnp.ndim(terms))))
    terms = jnp.where(site.mask, terms, 0) if site.masks_jacobian else terms
    return terms if site.scale is None else terms * site.scale


def _term_shape(name: str, given: tuple[int, ...], *others: tuple[int, ...]) -> tuple[int, ...]:
    try:
        shape = np.broadcast_shapes(given, *others)
    except ValueError:
        shape = None
    # A number may be broadcast, as in `obs=0`; an array that is would count twice.
    if shape is None or (given and np.prod(given) < np.prod(shape)):
        raise DataError(
            f"Site '{name}' has values of shape {given} but a distribution of shape "
            f"{others[0]}. Give the outcome, the covariates and the plate one length, "
            "and flatten an (n, 1) column that is meant as a vector."
        )
    return shape


def _check_labels(call: Call, trace: Mapping[str, Message]) -> None:
    for name, msg in ((name, msg) for name, msg in trace.items() if is_label(msg)):
        unset = [key for key, value in call.arguments.items() if value is None]
        is_summable = msg["fn"].has_enumerate_support
        has_data = any(x.get("is_observed") for x in trace.values())
        if unset and (name in unset or not (has_data and is_summable)):
            raise DataError(
                f"Site '{name}' is discrete and has no observed values, and the arguments "
                f"{unset} are None. Pass the outcome to `run`."
            )
        if not is_summable:
            raise ModelError(
                f"Site '{name}' is a discrete latent whose values cannot be listed, so NUTS cannot "
                "sum it out. Give it a finite support, such as a `dist.Categorical`'s."
            )
