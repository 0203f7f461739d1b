"""NumPyro's own log density in float64, against which ours is checked."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.tracing import Program, run
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Call
from numpyro_mgp.data.forms import forms
from numpyro_mgp.data.widening import largest_integer, on_widest
from numpyro_mgp.errors import ModelError
from numpyro_mgp.model.compound_counts import STREAMLINED
from numpyro_mgp.model.conversion import check_unambiguous
from numpyro_mgp.model.numpyro_internals import enumerated, enumerated_log_density, log_densities
from numpyro_mgp.model.site_tables import Latent, unravel
from numpyro_mgp.model.sites import FixedParams, Message, prior_mean, read_site, trace_model

_FOURTH_POWER_WRAPS = 2**15  # in int64, nearly
# In float64 these give other random numbers, or pass types that their functions do not expect.
_TIED_TO_PRECISION = ("random_bits", "random_gamma", "pure_callback", "io_callback", "ffi_call")


@dataclass(frozen=True)
class Reference:
    program: Program  # position -> each site's log density, and the Jacobians
    dtype: np.dtype  # float64, unless the model runs only in float32
    largest_integer: int  # in the arrays that the model hands to JAX

    def at(self, positions: np.ndarray) -> list[dict[str, np.ndarray]]:
        with jax.enable_x64(self.dtype == np.float64):
            program = jax.device_put(self.program)
            return [run(program, x.astype(self.dtype)) for x in positions]


class _ArrayOutcomes(Messenger):
    """Gives the distributions their outcomes as arrays, and the model as it passed them."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["is_observed"]:
            site = read_site(msg)
            msg["given"], msg["value"] = msg["value"], site.value
            if isinstance(site.base, STREAMLINED):  # NumPyro's take seconds to compile
                msg["fn"], msg["scale"] = site.base.expand(site.shape).mask(site.mask), site.scale

    def postprocess_message(self, msg: Message) -> None:
        if "given" in msg:
            msg["value"] = msg.pop("given")


def trace_reference(
    given: Call, form: Call, latents: Mapping[str, Latent], has_labels: bool
) -> Reference:
    """On the arguments as given if NumPyro can run them, and otherwise on our form of them."""
    untouched = replace(next(forms(given)), params=form.params)
    size = max(at.index.stop for at in latents.values())
    densities = partial(_summed_density if has_labels else _log_densities, latents)
    with suppress(Exception):
        reference = _in_best_precision(untouched, densities, size)
        check_unambiguous(untouched, untouched)
        return reference
    try:
        return _in_best_precision(form, densities, size)
    except Exception as error:
        raise ModelError(
            f"NumPyro cannot compute this model's log density ({error!r:.200}). Make the model "
            "run under `MCMC(NUTS(model))`."
        ) from error


def _in_best_precision(call: Call, densities: Callable[..., Tree], size: int) -> Reference:
    def trace(form: Call) -> Program:
        position = jax.ShapeDtypeStruct((size,), float_dtype())
        return Program.trace(partial(densities, form), position)

    native, largest = float_dtype(), 0
    with suppress(Exception), jax.enable_x64():
        program = on_widest(call, trace, _FOURTH_POWER_WRAPS)
        largest = max((largest_integer(x) for x in program.data if x.ndim), default=0)
        names = {inner.primitive.name for op in program.graph.ops for inner in op.walk()}
        if native == np.float64 or names.isdisjoint(_TIED_TO_PRECISION):
            return Reference(program, float_dtype(), largest)
    return Reference(trace(call), native, largest)


def _log_densities(
    latents: Mapping[str, Latent], call: Call, position: jax.Array
) -> dict[str, jax.Array]:
    with handlers.block():
        model = _ArrayOutcomes(FixedParams(call))
        return log_densities(replace(call, model=model), unravel(latents, position))


def _summed_density(
    latents: Mapping[str, Latent], call: Call, position: jax.Array
) -> dict[str, jax.Array]:
    """With discrete latents NumPyro gives only the total, under a name that no site has."""
    model = enumerated(FixedParams(call), trace_model(call, prior_mean))
    with handlers.block():
        return {"": enumerated_log_density(replace(call, model=model), unravel(latents, position))}
