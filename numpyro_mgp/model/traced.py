"""A model and its data, traced once into functions of one flat parameter vector."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.data.call import Call, as_arrays
from numpyro_mgp.errors import DataError, ModelError, check_memory
from numpyro_mgp.model import supports
from numpyro_mgp.model.sites import (
    Message,
    constrain,
    is_latent,
    log_jacobian,
    read_site,
    standard_log_prob,
    trace_model,
)

Result = TypeVar("Result")


class SiteInfo(NamedTuple):
    """What is known of a site before any parameter has a value."""

    kind: str  # "latent", "observed", "factor" or "deterministic"
    plates: Mapping[int, str]  # by axis of the value
    family: type | None = None
    shape: tuple[int, ...] = ()  # of its log-density terms
    event_ndim: int = 0
    in_scan: bool = False
    flat: bool = False  # an improper prior
    scaled: bool = False
    support: str = "unknown"


@dataclass(frozen=True)
class Latent:
    """Where a latent site lies in the position, the vector of unconstrained values."""

    index: slice
    shape: tuple[int, ...]


@dataclass(frozen=True)
class TracedModel:
    call: Call
    given: Call  # before its arguments were converted
    latents: Mapping[str, Latent]
    sites: Mapping[str, SiteInfo]
    prior_mean: np.ndarray
    source: Program  # position -> tables by site, as the model wrote it
    program: Program  # the same, with all that the data alone fix computed

    @property
    def size(self) -> int:
        return len(self.prior_mean)

    def names(self, *kinds: str) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind in kinds]

    def latent_at(self, index: int) -> str:
        return next(name for name, at in self.latents.items() if index < at.index.stop)

    def mask_of(self, names: Iterable[str]) -> np.ndarray:
        """Which entries of the position belong to the named latent sites."""
        mask = np.zeros(self.size, bool)
        for name in names:
            mask[self.latents[name].index] = True
        return mask

    @cached_property
    def known(self) -> dict[str, dict[str, Any]]:
        """The program's tables, with None wherever a value depends on the parameters."""
        return self.program.constants

    @cached_property
    def outcomes(self) -> dict[str, np.ndarray]:
        """The observed values that are data, not functions of the parameters."""
        values = {name: self.known["outcomes"][name] for name in self.names("observed")}
        return {name: value for name, value in values.items() if value is not None}

    @cached_property
    def terms(self) -> Program:
        """Position -> the terms of the log density, by site."""
        return without_nan(self.program.select(lambda tables: tables["terms"]))

    def mask(self, name: str) -> np.ndarray:
        """Which of a site's terms count, as far as the data alone decide it."""
        mask = self.known["masks"][name]
        return np.broadcast_to(True if mask is None else mask, self.sites[name].shape)

    def unravel(self, position: jax.Array) -> dict[str, jax.Array]:
        return _unravel(self.latents, position)

    def trace(self, fn: Callable[..., Any], *args: Any) -> Program:
        """Trace ``fn(position, *args)``, another function of the model."""
        position = jax.ShapeDtypeStruct((self.size,), float_dtype())
        return without_nan(Program.trace(fn, position, *args).fold())

    def decentred(self, names: Collection[str]) -> "TracedModel":
        """The same model, with these sites' part of the position in standard units."""
        position = jax.ShapeDtypeStruct((self.size,), float_dtype())
        source = Program.trace(partial(_tables, self.call, self.latents, {}, names), position)
        prior_mean = np.where(self.mask_of(names), 0, self.prior_mean)
        return replace(self, prior_mean=prior_mean, source=source, program=source.fold())

    def initial_position(self, strategy: Callable[..., Any], rng_key: Any) -> np.ndarray:
        """The position that one of NumPyro's ``init_strategy`` functions gives."""
        values = _unconstrained(trace_model(self.call, strategy, rng_key))
        return np.concatenate([np.ravel(values[name]) for name in self.latents])


def trace_call(call: Call) -> TracedModel:
    return replace(on_first_form(call, _trace), given=call)


def on_first_form(call: Call, attempt: Callable[[Call], Result]) -> Result:
    """Try the model on each form of its arguments, until it accepts one."""
    errors = []
    for form in call.forms():
        try:
            return attempt(form)
        except Exception as failure:
            errors.append(failure)
    error = next((e for e in errors if isinstance(e, ModelError | DataError)), errors[0])
    if isinstance(error, ModelError | DataError):
        raise error
    cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
    given = as_arrays(call.arguments, lambda frame: frame)
    shapes = {name: x.shape for name, x in given.items() if hasattr(x, "shape")}
    if re.search("shapes|broadcast|size of plate|invalid|dtype|bounds", cause):
        raise DataError(
            f"The model cannot run on these data ({cause}). The arrays have shapes "
            f"{shapes}. Check that they hold numbers, in rows of one length."
        ) from error
    raise ModelError(
        f"The model cannot run on these arguments ({cause}). Pass the model's own "
        "arguments, as they work for `MCMC.run`."
    ) from error


def without_nan(program: Program) -> Program:
    """Replace NaN in the data by a typical value of its column.

    A NaN that a mask hides from the density would still poison its gradient. Any
    other NaN is refused by ``check_data``.
    """

    def fill(array: jax.Array) -> jax.Array:
        if not array.ndim or not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        missing = np.isnan(values := np.asarray(array))
        if not missing.any():
            return array
        first = np.take_along_axis(values, missing.argmin(0)[None], 0)
        return jax.device_put(np.where(missing, np.where(np.isnan(first), 1, first), values))

    return replace(program, data=tuple(map(fill, program.data)))


def _trace(call: Call) -> TracedModel:
    start = Program.trace(lambda: _unconstrained(trace_model(call, _prior_mean)))
    if not start.shapes:
        raise ModelError(
            "The model has no latent sample site, so there is nothing to infer. "
            "Give each unknown a prior with `numpyro.sample`."
        )
    latents, stop = {}, 0
    for name, aval in start.shapes.items():
        latents[name] = Latent(slice(stop, stop := stop + aval.size), aval.shape)
    sites: dict[str, SiteInfo] = {}
    position = jax.ShapeDtypeStruct((stop,), float_dtype())
    source = Program.trace(partial(_tables, call, latents, sites, ()), position)
    check_memory(
        source.size * float_dtype().itemsize,
        "One evaluation of the model",
        "Check for arrays that broadcast against each other, or use fewer rows.",
    )
    mean = np.concatenate([np.ravel(x) for x in start.fold().constants.values()])
    mean = np.where(np.isfinite(mean), mean, 0)
    return TracedModel(call, call, latents, sites, mean, source, source.fold())


def _tables(
    call: Call,
    latents: Mapping[str, Latent],
    sites: dict[str, SiteInfo],
    decentred: Collection[str],
    position: jax.Array,
) -> dict[str, dict[str, Any]]:
    """All that one run of the model gives. The static part is written to ``sites``."""
    unconstrained = _unravel(latents, position)
    keys = ("terms", "values", "outcomes", "masks", "supported", "bounds")
    tables: dict[str, dict[str, Any]] = {key: {} for key in keys}
    for name, msg in trace_model(call, constrain(unconstrained, decentred)).items():
        if msg["type"] == "deterministic":
            for label, value in _leaves(name, msg["value"]):
                tables["values"][label] = jnp.asarray(value)
                sites[label] = SiteInfo("deterministic", plate_names(msg, jnp.ndim(value)))
        if msg["type"] != "sample":
            continue
        site = read_site(msg)
        terms, kind = site.log_prob(), "observed"
        if isinstance(site.base, dist.Unit):
            kind = "factor"
        elif is_latent(msg):
            kind = "latent"
            terms += log_jacobian(site, unconstrained[name])
            if name in decentred:
                terms = standard_log_prob(site, unconstrained[name])
            if name.endswith("_unobserved") and site.mask is not True:
                # `obs_mask` leaves unused values here, which would drift for ever.
                z = unconstrained[name].reshape(*site.shape, -1)
                terms = jnp.where(site.mask, terms, -0.5 * jnp.sum(z**2, -1))
            tables["values"][name] = site.value
        else:
            tables["outcomes"][name] = value = jnp.asarray(msg["value"])
            tables["supported"][name] = jnp.asarray(site.base.support(value))
        if kind != "factor":
            tables["bounds"][name] = list(map(jnp.asarray, jax.tree.leaves(site.base.support)))
        tables["terms"][name], tables["masks"][name] = terms, jnp.asarray(site.mask)
        batch_ndim = len(site.shape) - site.event_ndim
        sites[name] = SiteInfo(
            kind,
            plate_names(msg, batch_ndim),
            type(site.base),
            site.shape,
            site.event_ndim,
            msg["in_scan"],
            flat=isinstance(site.base, dist.ImproperUniform) or site.mask is False,
            scaled=site.scale is not None,
            support=supports.name_of(site.base.support),
        )
    return tables


def _leaves(name: str, value: Any) -> list[tuple[str, Any]]:
    return [
        (name + jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(value)
    ]


def plate_names(msg: Message, batch_ndim: int) -> dict[int, str]:
    frames = msg["cond_indep_stack"]
    shape = getattr(msg["value"], "shape", ())
    axes = {batch_ndim + frame.dim: frame for frame in frames}
    return {
        axis: frame.name
        for axis, frame in axes.items()
        if 0 <= axis < len(shape) and shape[axis] == frame.size
    }


def _unravel(latents: Mapping[str, Latent], position: jax.Array) -> dict[str, jax.Array]:
    return {name: position[at.index].reshape(at.shape) for name, at in latents.items()}


def _unconstrained(trace: Mapping[str, Message]) -> dict[str, jax.Array]:
    return {
        name: jnp.asarray(dist.biject_to(msg["fn"].support).inv(msg["value"]), float)
        for name, msg in trace.items()
        if is_latent(msg)
    }


def _prior_mean(msg: Message) -> jax.Array:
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
