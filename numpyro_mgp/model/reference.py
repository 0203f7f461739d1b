"""NumPyro's own log density in float64, against which ours is checked."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.tracing import Program, run
from numpyro_mgp.data.call import Call
from numpyro_mgp.data.widening import in_fullest_precision
from numpyro_mgp.errors import ModelError
from numpyro_mgp.model.conversion import check_unambiguous
from numpyro_mgp.model.numpyro_internals import log_densities
from numpyro_mgp.model.site_tables import Latent, unravel
from numpyro_mgp.model.sites import FixedParams, Message, read_site

_FOURTH_POWER_WRAPS = 2**15  # in int64, nearly


@dataclass(frozen=True)
class Reference:
    program: Program  # position -> each site's log density, and the Jacobians
    dtype: np.dtype  # float64, unless the model runs only in float32

    def at(self, positions: np.ndarray) -> list[dict[str, np.ndarray]]:
        with jax.enable_x64(self.dtype == np.float64):
            program = jax.device_put(self.program)
            return [run(program, x.astype(self.dtype)) for x in positions]


class _ArrayOutcomes(Messenger):
    """Gives the distributions their outcomes as arrays, and the model as it passed them."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["is_observed"]:
            msg["given"], msg["value"] = msg["value"], read_site(msg).value

    def postprocess_message(self, msg: Message) -> None:
        if "given" in msg:
            msg["value"] = msg.pop("given")


def trace_reference(given: Call, form: Call, latents: Mapping[str, Latent]) -> Reference:
    """On the arguments as given if NumPyro can run them, and otherwise on our form of them."""
    size, failure = max(at.index.stop for at in latents.values()), None
    for call in (replace(given, params=form.params), form):
        for dtype in dict.fromkeys([np.dtype(np.float64), float_dtype()]):
            with jax.enable_x64(dtype == np.float64):
                for variant in in_fullest_precision(call, _FOURTH_POWER_WRAPS):
                    try:
                        density = partial(_log_densities, variant, latents)
                        program = Program.trace(density, jax.ShapeDtypeStruct((size,), dtype))
                        if call is not form:
                            check_unambiguous(call, call)
                        return Reference(program, dtype)
                    except Exception as error:
                        failure = error
    raise ModelError(
        f"NumPyro cannot compute this model's log density ({failure!r:.200}). Make the model "
        "run under `MCMC(NUTS(model))`."
    ) from failure


def _log_densities(
    call: Call, latents: Mapping[str, Latent], position: jax.Array
) -> dict[str, jax.Array]:
    with handlers.block():
        model = _ArrayOutcomes(FixedParams(call))
        return log_densities(replace(call, model=model), unravel(latents, position))
