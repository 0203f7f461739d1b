"""Remove the margin that bagging adds, where the data allow it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import overload

import jax
import numpy as np
import xarray as xr

from numpyro_mgp.data.call import Argument
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.fits.attributes import Attributes, VariableAttributes, roles
from numpyro_mgp.fits.inference_data import Fit, from_groups, group_of
from numpyro_mgp.fits.scalars import VarNames
from numpyro_mgp.fits.spread import Spread, bagged_posterior, bagging_of, chosen_names
from numpyro_mgp.methods.bag import Bagged
from numpyro_mgp.model import supports


@dataclass(frozen=True, eq=False)
class Tightened:
    """What `tighten` makes of a bagged method."""

    method: Bagged
    var_names: VarNames

    def run(self, rng_key: jax.Array, /, *args: Argument, **kwargs: Argument) -> Fit:
        """Run the bagged method, and return its fit tightened.

        All after the key goes to the model. `tighten` has an example.
        """
        return tighten(self.method.run(rng_key, *args, **kwargs), self.var_names)


@overload
def tighten(bagged: Bagged, var_names: VarNames = None) -> Tightened: ...
@overload
def tighten(bagged: Fit, var_names: VarNames = None) -> Fit: ...
def tighten(bagged: Bagged | Fit, var_names: VarNames = None) -> Tightened | Fit:
    """Shrink a bagged fit's variance from Σ⋆ + Σ₀ to the larger of the two.

    That holds along each generalised eigenvector, on the unconstrained scale, so every
    contrast keeps at least both variances and every draw stays in its support.

    Args:
        bagged: a bagged fit; or a method from `bag`, to get a method that tightens its fits.
        var_names: the variables to keep; by default, all but deterministic and local sites.

    Returns:
        A fit with the tightened ``posterior``, each draw's ``bag`` and the data; or the method.

    Raises:
        DataError: if there are too few units or bags to do without the margin.
        ModelError: if the prior is strong, or a site's support depends on other parameters.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> method = mgp.bag(mgp.MGP(mgp.engines.GaussianMean()))
        >>> bagged = method.run(jax.random.key(0), np.linspace(-3, 3, 200))
        >>> tightened = mgp.tighten(bagged)
        >>> bool(tightened.posterior["mean"].std() < bagged.posterior["mean"].std())
        True
    """
    if isinstance(bagged, Bagged):
        return Tightened(bagged, var_names)
    posterior = bagged_posterior(bagged)
    attrs, names = (
        Attributes.of(posterior),
        chosen_names(posterior, var_names, skipped="deterministic"),
    )
    _check(posterior, names)
    with jax.enable_x64():
        columns, restorers = zip(*(_unconstrain(posterior[name]) for name in names), strict=True)
        values = np.concatenate(columns, 1)
        forward, backward, within = Spread.of(posterior, values).directions()
        wanted = np.maximum(within, attrs.cautious_inflation * (1 - within))
        values += (values - values.mean(0)) @ forward * (np.sqrt(wanted) - 1) @ backward
        parts = np.split(values, np.cumsum([x.shape[1] for x in columns])[:-1], 1)
        tightened = {k: back(x) for k, back, x in zip(names, restorers, parts, strict=True)}
    groups = {
        "posterior": xr.Dataset(tightened, attrs=attrs.as_tightened()),
        "sample_stats": group_of(bagged, "sample_stats")[["bag"]],
    }
    groups |= {k: group_of(bagged, k) for k in ("observed_data", "constant_data") if k in bagged}
    return from_groups(groups)


def _check(posterior: xr.Dataset, names: list[str]) -> None:
    attrs, bags, role_of = Attributes.of(posterior), bagging_of(posterior), roles(posterior)
    if unknown := [name for name in names if name not in posterior.data_vars]:
        raise DataError(f"The fit has no {unknown}. Choose from {list(posterior.data_vars)}.")
    if {"deterministic", "latent"} <= {role_of[name] for name in names} or not names:
        raise DataError(
            f"`var_names` is {names}. Name latent sites or deterministic ones, but not both, "
            "since tightening would leave them inconsistent."
        )
    if bags.size != bags.num_units:
        raise DataError("The fit was bagged with a `size` of its own. Bag it again without one.")
    if cause := attrs.too_small:
        raise DataError(f"{cause} Use the bagged fit as it is.")
    if cause := attrs.too_informed:
        raise ModelError(f"{cause} Widen that prior, or use the bagged fit as it is.")


def _unconstrain(variable: xr.DataArray) -> tuple[np.ndarray, Callable[[np.ndarray], xr.DataArray]]:
    """A variable's draws as rows on the unconstrained scale, and the function back."""
    attrs = VariableAttributes.of(variable)
    values, support = variable.values.astype(float), attrs.support
    known = support not in (None, "real", "unknown")
    transform = supports.bijection(attrs.stored, variable.shape[2:]) if known else None
    free = np.asarray(transform.inv(values)) if transform else values
    if support == "unknown" or not np.isfinite(free).all():
        raise ModelError(
            f"Site '{variable.name}' has a support that other parameters set, or draws on its "
            f"edge, so they cannot be kept inside it. Leave it out of `var_names`."
        )

    def restore(rows: np.ndarray) -> xr.DataArray:
        result = rows.reshape(free.shape)
        if transform:
            result = np.asarray(transform(result))
        elif support is None:  # all that is known of it is where its draws lay
            result = result.clip(values.min((0, 1)), values.max((0, 1)))
        return variable.copy(data=result.astype(np.result_type(variable.dtype, np.float32)))

    return free.reshape(np.prod(free.shape[:2]), -1), restore
