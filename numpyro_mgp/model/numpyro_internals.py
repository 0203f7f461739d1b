"""Every use of NumPyro that its documented interface does not cover."""

from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.distributions.transforms import Transform
from numpyro.infer import HMC
from numpyro.infer.hmc_util import dual_averaging
from numpyro.infer.util import (
    _guess_max_plate_nesting,
    _unconstrain_reparam,
    _validate_model,
    compute_log_probs,
    potential_energy,
)

from numpyro_mgp.compute.trees import Array
from numpyro_mgp.data.call import Call, Model
from numpyro_mgp.errors import ModelError

__all__ = ["dual_averaging"]


def kernel_option(kernel: HMC, name: str) -> Any:
    """An argument that the kernel was made with, or its ``algo``."""
    return getattr(kernel, f"_{name}")


def log_densities(call: Call, unconstrained: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """What `potential_energy` sums: each site's log density, with the Jacobians as factors."""
    model = handlers.substitute(
        call.model, substitute_fn=partial(_unconstrain_reparam, unconstrained)
    )
    return compute_log_probs(model, call.args, call.kwargs, {})[0]


def enumerated(model: Model, trace: Mapping[str, dict[str, Any]]) -> Model:
    """The model as NUTS runs it if its trace has discrete latents."""
    if find_spec("funsor") is None:
        raise ModelError(
            "The model has discrete latent sites, and NumPyro sums those out with funsor. Run "
            '`pip install "numpyro_mgp[enumerate]"`, or use `dist.MixtureSameFamily`.'
        )
    from numpyro.contrib.funsor import config_enumerate, enum

    _validate_model(trace, plate_warning="error")
    return enum(config_enumerate(model), -_guess_max_plate_nesting(trace) - 1)


def enumerated_log_density(call: Call, unconstrained: dict[str, jax.Array]) -> jax.Array:
    return -potential_energy(call.model, call.args, call.kwargs, unconstrained, enum=True)


def partial_sum(model: Model, call: Call, kept: Sequence[str]) -> jax.Array:
    """An enumerated model's log density, with an axis for each of these hidden plates."""
    import funsor
    from numpyro.contrib.funsor.infer_util import _enum_log_density

    semiring = funsor.ops.logaddexp, funsor.ops.add
    lazy, _, _ = _enum_log_density(model, call.args, call.kwargs, {}, *semiring, False)
    axes = {name: axis - len(kept) for axis, name in enumerate(kept)}
    return funsor.to_data(funsor.optimizer.apply_optimizer(lazy), axes)


def with_outcomes(model: Model, outcomes: Mapping[str, jax.Array]) -> Model:
    """`handlers.substitute`, which in a `scan` would take an enumeration's axis for time's."""

    def value_of(msg: dict[str, Any]) -> jax.Array | None:
        value, step = outcomes.get(msg["name"]), msg.get("infer", {}).get("_scan_current_index")
        if value is None or step is None:
            return value
        return jax.numpy.array(value[step], ndmin=len(msg["fn"].shape()))

    return handlers.substitute(model, substitute_fn=value_of) if outcomes else model


def runs_backwards(msg: dict[str, Any]) -> bool:
    return starts_scan(msg) and msg["args"][4]


def mask_in(d: dist.MaskedDistribution) -> Array | bool:
    return d._mask


def starts_scan(msg: dict[str, Any]) -> bool:
    """Whether a ``control_flow`` message is that of a ``scan``, and not of a ``cond``."""
    return msg["fn"] is scan_wrapper


def is_from_control_flow(msg: dict[str, Any]) -> bool:
    return msg.get("_control_flow_done", False)


def fields_of(node: object) -> dict[str, Any]:
    """A distribution's or a transform's state, without the link from its inverse back to it."""
    return {
        name: value
        for name, value in vars(node).items()
        if name != "_inv" or not isinstance(value, Transform) or value._inv is not node
    }


def holds_components(node: object, field: str) -> bool:
    return isinstance(node, dist.MixtureSameFamily) and field == "_component_distribution"


def set_batch_shape(d: dist.Distribution, shape: tuple[int, ...]) -> None:
    """For a copy whose arrays were replaced, which its constructor has not checked."""
    vars(d).update(_batch_shape=shape, _validate_args=False)
