"""A model and its data, traced once into functions of one flat parameter vector."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.tracing.dependence import Dependence
from numpyro_mgp.compute.trees import Array, Tree
from numpyro_mgp.data.call import Call, map_items
from numpyro_mgp.errors import ModelError, check_memory
from numpyro_mgp.model.conversion import first_form, on_first_form
from numpyro_mgp.model.numpyro_internals import is_from_control_flow, with_outcomes
from numpyro_mgp.model.reference import Reference, trace_reference
from numpyro_mgp.model.site_tables import Latent, SiteInfo, site_tables, unravel
from numpyro_mgp.model.sites import LatentFn, Message, is_label, is_latent, prior_mean, trace_model

__all__ = ["TracedModel", "on_first_form", "trace_call", "without_nan"]


@dataclass(frozen=True)
class TracedModel:
    call: Call
    given: Call  # before its arguments were converted
    latents: Mapping[str, Latent]
    sites: Mapping[str, SiteInfo]
    prior_mean: np.ndarray
    source: Program  # position -> tables by site, as the model wrote it
    program: Program  # the same, with all that the data alone fix computed
    reference: Reference | None = None  # NumPyro's own density, of the same position

    @property
    def size(self) -> int:
        return len(self.prior_mean)

    @property
    def params(self) -> Mapping[str, Tree]:
        """The values at which the run holds the model's `param` sites."""
        return self.call.params or {}

    @property
    def position_shape(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.size,), float_dtype())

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
    def known(self) -> dict[str, dict[str, Tree]]:
        """The program's tables, with None wherever a value depends on the parameters."""
        return self.program.constants

    @cached_property
    def outcomes(self) -> dict[str, np.ndarray]:
        """The observed values that are data, not functions of the parameters."""
        values = {
            name: self.known["outcomes"].get(name) for name in self.names("observed", "summed")
        }
        return {name: value for name, value in values.items() if value is not None}

    @cached_property
    def terms(self) -> Program:
        """Position -> the terms of the log density, by site."""
        return without_nan(self.program.select(lambda tables: tables["terms"]))

    @cached_property
    def dependence(self) -> Dependence:
        """Which entries of the position each term depends on."""
        return Dependence.of(self.terms)

    def mask(self, name: str) -> np.ndarray:
        """Which of a site's terms count, as far as the data alone decide it."""
        mask = self.known["masks"][name]
        return np.broadcast_to(True if mask is None else mask, self.sites[name].shape)

    def unravel(self, position: jax.Array) -> dict[str, jax.Array]:
        return unravel(self.latents, position)

    def trace(self, fn: Callable[..., Tree], *args: Tree) -> Program:
        """Trace ``fn(position, *args)``, another function of the model."""
        return without_nan(Program.trace(fn, self.position_shape, *args).fold())

    def terms_by_site(self, call: Call, outcomes: Tree) -> Program:
        """Unconstrained values, and new values for these ``outcomes``, -> terms, all by site.

        Unlike `terms`, its derivatives by one site leave the code of the others alone.
        """

        def terms(values: Tree, outcomes: Tree) -> Tree:
            given = replace(call, model=with_outcomes(call.model, outcomes))
            return site_tables(given, values, {})["terms"]

        values = jax.eval_shape(self.unravel, self.position_shape)
        return without_nan(Program.trace(terms, values, outcomes).fold())

    def decentred(self, names: Collection[str]) -> "TracedModel":
        """The same model, with these sites' part of the position in standard units."""
        source = Program.trace(
            lambda x: site_tables(self.call, self.unravel(x), {}, names), self.position_shape
        )
        prior_mean = np.where(self.mask_of(names), 0, self.prior_mean)
        return replace(
            self, prior_mean=prior_mean, source=source, program=source.fold(), reference=None
        )

    def initial_position(self, strategy: LatentFn, rng_key: jax.Array) -> np.ndarray:
        """The position that one of NumPyro's ``init_strategy`` functions gives."""
        sites = count()

        def latent_fn(msg: Message) -> Array | None:
            own = msg["kwargs"]["rng_key"]  # which only a site in a `scan` has by now
            key = jax.random.fold_in(rng_key, next(sites)) if own is None else own
            value = strategy(msg | {"kwargs": msg["kwargs"] | {"rng_key": key}})
            return None if value is None else jnp.asarray(value, float)

        values = _unconstrained(trace_model(self.call, latent_fn, rng_key))
        parts = (np.broadcast_to(values[name], at.shape) for name, at in self.latents.items())
        return np.concatenate([np.ravel(part) for part in parts])


def trace_call(call: Call) -> TracedModel:
    model = first_form(call, _trace)
    reference = trace_reference(call, model.call, model.latents, bool(model.names("label")))
    return replace(model, given=call, reference=reference)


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
    means, params = _initial_values(call)
    call = replace(call, params=params)
    if not means:
        raise ModelError(
            "The model has no latent sample site, so there is nothing to infer. "
            "Give each unknown a prior with `numpyro.sample`."
        )
    latents, stop = {}, 0
    for name, x in means.items():
        latents[name] = Latent(slice(stop, stop := stop + x.size), x.shape)
    sites: dict[str, SiteInfo] = {}
    position = jax.ShapeDtypeStruct((stop,), float_dtype())
    source = Program.trace(lambda x: site_tables(call, unravel(latents, x), sites), position)
    check_memory(
        source.size * float_dtype().itemsize,
        "One evaluation of the model",
        "Check for arrays that broadcast against each other, or use fewer rows.",
    )
    mean = np.concatenate([np.ravel(x) for x in means.values()])
    mean = np.where(np.isfinite(mean), mean, 0)
    return TracedModel(call, call, latents, sites, mean, source, source.fold())


def _initial_values(call: Call) -> tuple[dict[str, np.ndarray], dict[str, Tree]]:
    """The unconstrained prior means, and the initial values of the `param` sites."""
    params: dict[str, Tree] = {}
    computed: list[jax.Array] = []

    def is_traced(x: Tree) -> bool:
        return isinstance(x, jax.core.Tracer)

    def on_leaves(fn: Callable[[Tree], Tree]) -> dict[str, Tree]:
        return map_items(partial(jax.tree.map, lambda x: fn(x) if is_traced(x) else x), params)

    def run() -> Tree:
        trace = trace_model(call, prior_mean)
        for name, msg in trace.items():
            if (
                msg["type"] == "param"
                and msg["value"] is not None
                and not is_from_control_flow(msg)
            ):
                params[name] = msg["value"]
        on_leaves(computed.append)
        return _unconstrained(trace), computed

    means, values = Program.trace(run).fold().constants
    arrays = iter(jax.device_put(values))
    return means, on_leaves(lambda _: next(arrays))


def _unconstrained(trace: Mapping[str, Message]) -> dict[str, jax.Array]:
    return {
        name: jnp.asarray(dist.biject_to(msg["fn"].support).inv(msg["value"]), float)
        for name, msg in trace.items()
        if is_latent(msg) and not is_label(msg)
    }
