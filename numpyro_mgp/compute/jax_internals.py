"""Every use of JAX that its stable interface does not cover."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
from jax._src.core import InternalMutableArrayEffect, subjaxprs
from jax._src.lax import linalg
from jax._src.state.discharge import discharge_state
from jax.extend import core

Primitive: TypeAlias = core.Primitive
Jaxpr: TypeAlias = core.ClosedJaxpr
Literal: TypeAlias = core.Literal
# A variable's shape, dtype and weak type.
Aval: TypeAlias = Any

_LINEAR_ALGEBRA = {x for x in vars(linalg).values() if isinstance(x, core.Primitive)}
_JAX_FOLDER = str(Path(jax.__file__).parent)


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
    closed = (as_closed(x) for p in params.values() for x in (p if type(p) is tuple else (p,)))
    return (body for body in closed if body is not None)


def calls_batched_lapack(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a jitted function factors or solves several matrices in one operation."""

    def outline(x: Any) -> Any:
        if not isinstance(x, jax.Array | np.ndarray | np.generic):
            return x
        return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=getattr(x, "weak_type", False))

    leaves, tree = jax.tree.flatten((args, kwargs))
    return _traces_batched_lapack(fn, tree, *map(outline, leaves))


@lru_cache(maxsize=256)
def _traces_batched_lapack(fn: Any, tree: Any, *leaves: Any) -> bool:
    def has_one(jaxpr: core.Jaxpr) -> bool:
        return any(
            eqn.primitive in _LINEAR_ALGEBRA
            and any(getattr(x.aval, "ndim", 0) > 2 for x in eqn.invars)
            for eqn in jaxpr.eqns
        ) or any(map(has_one, subjaxprs(jaxpr)))

    args, kwargs = tree.unflatten(leaves)
    return has_one(fn.trace(*args, **kwargs).jaxpr.jaxpr)


def forget_conversions(closed: Jaxpr) -> set[np.dtype]:
    """Make JAX convert a trace's NumPy arrays anew when it next meets them. Returns their dtypes.

    JAX reuses its copy of an array for as long as anything holds that copy, also after
    `enable_x64` or the array's values have changed. A weak reference to the copy ends that.
    """
    equations = closed.jaxpr.eqns
    literals = [a.val for eqn in equations for a in eqn.invars if isinstance(a, core.Literal)]
    dtypes = set()
    for value in (*closed.consts, *literals):
        if type(value).__name__ == "TypedNdArray":
            for reference in weakref.getweakrefs(value):
                if reference.__callback__ is not None:
                    reference.__callback__(reference)
                    dtypes.add(value.dtype)
    nested = (body for eqn in equations for body in bodies(eqn.params))
    return dtypes.union(*map(forget_conversions, nested))


def rule_source(value: Any) -> str | None:
    """Where a derivative rule is written, if the parameter is one."""
    return value.debug_info.func_src_info if hasattr(value, "call_wrapped") else None


def has_foreign_rule(primitive: Primitive, params: Mapping[str, Any]) -> bool:
    """Whether an operation has a derivative rule that may close over a user's values."""
    if primitive.name != "custom_jvp_call":
        return primitive.name == "custom_vjp_call"
    source = rule_source(params["jvp_jaxpr_fun"]) or ""
    # `defjvps` wraps anyone's rules in a function of JAX's own.
    return params["num_consts"] > 0 or _JAX_FOLDER not in source or "custom_derivatives" in source


def without_refs(closed: Jaxpr) -> Jaxpr:
    """The same code with the arrays of `jax.new_ref` as values, so that each write has a result."""
    has_refs = any(isinstance(effect, InternalMutableArrayEffect) for effect in closed.effects)
    return discharge_state(closed) if has_refs else closed
