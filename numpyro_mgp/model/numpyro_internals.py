"""Every use of NumPyro that its documented interface does not cover."""

from functools import partial
from typing import Any

import jax
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.distributions.transforms import Transform
from numpyro.infer import HMC
from numpyro.infer.hmc_util import dual_averaging
from numpyro.infer.util import _unconstrain_reparam, compute_log_probs

from numpyro_mgp.compute.trees import Array
from numpyro_mgp.data.call import Call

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
