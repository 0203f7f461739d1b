"""A site's support as attributes that netCDF can store, and the way back."""

from collections.abc import Sequence

import numpy as np
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform

from numpyro_mgp.jobs.draws import Attrs

# By the bounds that each has, in the order in which JAX flattens them.
_BOUNDED = {
    "greater_than": ("lower_bound",),
    "less_than": ("upper_bound",),
    "interval": ("lower_bound", "upper_bound"),
}
_FIXED = (
    *("real", "positive", "unit_interval", "circular", "simplex", "l1_ball"),
    *("ordered_vector", "positive_ordered_vector", "corr_cholesky", "corr_matrix"),
    *("lower_cholesky", "positive_definite"),
)


def name_of(support: constraints.Constraint) -> str:
    """NumPyro's name for a constraint, or "unknown"."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if isinstance(support, constraints.zero_sum):
        return "real"  # linear maps of the draws keep a linear constraint
    fixed = (name for name in _FIXED if support is getattr(constraints, name))
    bounded = (name for name in _BOUNDED if isinstance(support, getattr(constraints, name)))
    return next(fixed, None) or next(bounded, "unknown")


def is_scale(name: str) -> bool:
    """Whether a support of this name is that of scales, variances or correlations."""
    return name in ("positive", "greater_than", "positive_definite") or name.startswith(
        ("corr", "lower")
    )


def to_attrs(name: str, bounds: Sequence[np.ndarray | None], shape: tuple[int, ...]) -> Attrs:
    """A bound of None depends on other parameters."""
    if name not in _BOUNDED:
        return {"support": name}
    known = [bound for bound in bounds if bound is not None]
    if not len(known) == len(bounds) == len(_BOUNDED[name]):
        return {"support": "unknown"}
    flat = [np.broadcast_to(x, shape).ravel() if np.size(x) > 1 else x.item() for x in known]
    return {"support": name, **dict(zip(_BOUNDED[name], flat, strict=True))}


def bijection(attrs: Attrs, shape: tuple[int, ...]) -> Transform:
    """The transform from the unconstrained scale to a support that `to_attrs` described."""
    name = attrs["support"]
    bounds = [np.resize(attrs[key], shape).astype(float) for key in _BOUNDED.get(name, ())]
    return biject_to(getattr(constraints, name)(*bounds) if bounds else getattr(constraints, name))
