"""Every use of JAX that its stable interface does not cover."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import jax
from jax.extend import core

Primitive: TypeAlias = core.Primitive
Jaxpr: TypeAlias = core.ClosedJaxpr
Literal: TypeAlias = core.Literal
# A variable's shape, dtype and weak type.
Aval: TypeAlias = Any


def chosen_device() -> jax.Device | str | None:
    """What `jax.default_device` is set to in this thread: a device, a platform or nothing."""
    return jax.default_device.value


def is_jit(primitive: Primitive) -> bool:
    return primitive is core.primitives.jit_p


def is_jaxpr(value: object) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def as_closed(value: Any) -> Jaxpr | None:
    """An operation's parameter as code with all of its constants, if it is that."""
    if not is_jaxpr(value):
        return None
    closed = value if hasattr(value, "consts") else core.ClosedJaxpr(value, ())
    return closed if len(closed.jaxpr.constvars) == len(closed.consts) else None


def bodies(params: Mapping[str, Any]) -> Iterator[Jaxpr]:
    """The code of an operation's loop, branches or function."""
    closed = map(as_closed, jax.tree.leaves(list(params.values())))
    return (body for body in closed if body is not None)


def rule_source(value: Any) -> str | None:
    """Where a derivative rule is written, if the parameter is one."""
    return value.debug_info.func_src_info if hasattr(value, "call_wrapped") else None
