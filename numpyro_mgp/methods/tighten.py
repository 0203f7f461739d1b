"""Replace the margin that bagging adds by a small-sample correction."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import overload

import jax
import numpy as np
import xarray as xr

from numpyro_mgp.compute.batching import chunk_size
from numpyro_mgp.data.call import Argument
from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.attributes import Attributes, VariableAttributes
from numpyro_mgp.fits.basis import Basis, Entries, unconstrained
from numpyro_mgp.fits.comparison import Fits
from numpyro_mgp.fits.inference_data import Fit, from_groups, group_of
from numpyro_mgp.fits.ranks import arranged, normal_quantiles, standardised, translated
from numpyro_mgp.fits.reshaping import reshaped, student_factors
from numpyro_mgp.fits.scalars import VarNames, entries, in_brief, listed
from numpyro_mgp.fits.uncertainty import uncertainty
from numpyro_mgp.methods.bag import Bagged
from numpyro_mgp.methods.compare import Comparison

# Why an entry keeps its bagged draws. A constant keeps them too, and needs no reason.
_LOCAL = "it belongs to one unit"
_SUPPORT = "other parameters set its support"
_NOT_FINITE = "it has draws that are NaN, or on the edge of its support"
_DISCRETE = "it is discrete"
_LONE = "it rests on one unit"
_STUCK = "its chains barely move; raise `draws_per_bag`"
_UNEVEN = "some parameters rest on few units, and the fit has no jackknife of them"
_PRIOR = "its prior is strong, and no variance shows the bias that this leaves"
_CONSTANT = "-"
_NOISE = 1.1  # a bagged interval that is within its Monte Carlo error of wide enough is kept


@dataclass(frozen=True, eq=False)
class Tightened:
    """What `tighten` makes of a method."""

    method: Bagged | Comparison
    var_names: VarNames

    def run(self, rng_key: jax.Array, /, *args: Argument, **kwargs: Argument) -> Fit | Fits:
        """Run the method, and return its result tightened.

        All after the key goes to the model. `tighten` has an example.
        """
        return tighten(self.method.run(rng_key, *args, **kwargs), self.var_names)


@overload
def tighten(bagged: Bagged | Comparison, var_names: VarNames = None) -> Tightened: ...
@overload
def tighten(bagged: dict[str, Fit], var_names: VarNames = None) -> Fits: ...
@overload
def tighten(bagged: Fit, var_names: VarNames = None) -> Fit: ...
def tighten(
    bagged: Bagged | Comparison | dict[str, Fit] | Fit, var_names: VarNames = None
) -> Tightened | Fits | Fit:
    """Give each variable the wider of the model's own interval and the jackknife's.

    That removes the margin that bagging adds where data are ample, and widens the interval where
    a variable rests on few units. Draws move by their ranks, so a ratio and its logarithm agree.

    Args:
        bagged: a bagged fit, or the result of `compare`. Or a method from `bag` or `compare`,
            to get a method that tightens its results.
        var_names: the variables to keep; by default, all.

    Returns:
        A fit with the tightened ``posterior``, each draw's ``bag`` and the data. An entry that
        cannot be improved keeps its bagged draws: the posterior's ``kept`` attribute says which
        and why, and so does `summary`. For `compare`, its fits and two more,
        "tightened BayesBag" and "tightened bMGP".

    Raises:
        DataError: if the fit is not as `bag` returned it, or has under 20 bags.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> method = mgp.bag(mgp.MGP(mgp.engines.GaussianMean()))
        >>> bagged = method.run(jax.random.key(0), np.linspace(-3, 3, 200))
        >>> tightened = mgp.tighten(bagged)
        >>> bool(tightened.posterior["mean"].std() < bagged.posterior["mean"].std())
        True
    """
    if isinstance(bagged, Bagged | Comparison):
        return Tightened(bagged, var_names)
    if isinstance(bagged, dict):
        names = [name for name, fit in bagged.items() if Attributes.of(fit).bagging]
        if not names:
            raise DataError("None of the fits is bagged. Pass the result of `compare` or `bag`.")
        return Fits(bagged | {f"tightened {k}": tighten(bagged[k], var_names) for k in names})
    mover = _Mover(Basis.of(bagged))
    posterior = mover.basis.posterior
    names = list(map(str, posterior.data_vars)) if var_names is None else listed(var_names)
    if unknown := [name for name in names if name not in posterior.data_vars]:
        raise DataError(f"The fit has no {unknown}. Choose from {list(posterior.data_vars)}.")
    variables, kept = {}, defaultdict[str, list[str]](list)
    for name in names:
        variables[name], reasons = mover.variable(posterior[name])
        if (is_kept := ~np.isin(reasons, ["", _CONSTANT])).any():
            variables[name].attrs["kept"] = is_kept.astype(np.int8)
            labels = np.array(list(entries(posterior[name])))
            for reason in dict.fromkeys(reasons[is_kept]):
                own = reasons == reason
                kept[reason] += [name] if own.all() else labels[own].tolist()
    note = " ".join(f"{in_brief(labels)}: {reason}." for reason, labels in kept.items())
    groups = {
        "posterior": xr.Dataset(variables, attrs=mover.basis.attrs.as_tightened(note)),
        "sample_stats": group_of(bagged, "sample_stats")[["bag"]],
    }
    groups |= {k: group_of(bagged, k) for k in ("observed_data", "constant_data") if k in bagged}
    return from_groups(groups)


@dataclass(frozen=True, eq=False)
class _Mover:
    """The parameters move together. Every other variable follows them, to its own marginal."""

    basis: Basis

    def variable(self, variable: xr.DataArray) -> tuple[xr.DataArray, np.ndarray]:
        """With the reason, or "", why each entry is as it was."""
        attrs, shape = VariableAttributes.of(variable), variable.shape[2:]
        reason = {"local": _LOCAL}.get(attrs.role or "") or {"unknown": _SUPPORT}.get(
            attrs.support or ""
        )
        if reason or variable.dtype.kind != "f" or not variable.size:
            return variable.copy(), np.full(shape, reason or _DISCRETE, object).ravel()
        rows, restore = unconstrained(variable)
        moved, reasons = rows.copy(), np.full(len(rows), _NOT_FINITE, object)
        if self.basis.attrs.withheld:
            reasons[np.isnan(rows).all(1)] = _LONE
        usable, step = np.flatnonzero(np.isfinite(rows).all(1)), chunk_size(16 * rows.shape[1])
        for block in np.split(usable, range(step, len(usable), step)) if len(usable) else ():
            moved[block], reasons[block] = self._rows(rows[block].astype(float))
        values = restore(moved).astype(variable.dtype)
        if len(rows) != np.prod(shape):  # as for a simplex, whose entries all share the free ones
            reasons = np.full(shape, next(filter(None, reasons), "") * all(reasons), object).ravel()
        values = np.where(reasons.reshape(shape) == "", values, variable.values)
        return variable.copy(data=values), reasons

    def _rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found, x = self.basis.entries(rows), self._x
        wanted, reasons = self._wanted(found)
        new = found.u @ x.T
        # The parameters and the rest of each draw set its rank; the bags doubled the rest too.
        rest = (found.working - found.u @ self.basis.x.T) / np.sqrt(2)
        own = ~found.is_parameter
        new[own] = arranged(wanted[own], np.argsort((new + rest)[own]))
        reasons[np.ptp(rows, 1) == 0] = _CONSTANT
        for i in np.flatnonzero(reasons == ""):
            rows[i] = translated(new[i], np.sort(found.working[i]), np.sort(rows[i]))
        return rows, reasons

    @cached_property
    def _x(self) -> np.ndarray:
        basis = self.basis
        if not len(basis.axes):
            return basis.x
        targets, reasons = self._wanted(basis.contrasts(basis.axes))
        along = self._wanted(basis.contrasts(basis.principal))[0]
        return reshaped(basis.x, basis.principal, along, basis.axes, targets, reasons == "")

    def _wanted(self, found: Entries) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's sorted draws on its working scale, and any reason not to use them."""
        known, ordered = uncertainty(self.basis, found), np.sort(found.working)
        quantiles, (variance, df) = normal_quantiles(ordered.shape[1]), known.total
        sampling = np.sqrt(variance)[:, None] * quantiles * student_factors(df, len(quantiles))
        # The posterior's own skew is what the pooled draws have over its share of their range.
        with np.errstate(all="ignore"):
            shares = np.nan_to_num(known.within / (known.within + known.between)).clip(0.25, 1)
        shapes = [
            np.interp(f**0.5 * quantiles, quantiles, x)
            for f, x in zip(shares, ordered, strict=True)
        ]
        model = np.sqrt(known.model)[:, None] * standardised(np.array(shapes))
        outer = np.where(quantiles < 0, np.minimum(model, sampling), np.maximum(model, sampling))
        wanted = known.centre[:, None] + np.sort(outer)
        tail = ordered.shape[1] // 40
        new, old = (x[:, -1 - tail] - x[:, tail] for x in (wanted, ordered))
        is_narrower = new < _NOISE * old
        jackknife = self.basis.jackknife
        is_blind = bool(jackknife.is_blind) if jackknife else self.basis.attrs.sizes.is_uneven
        reasons = {
            _DISCRETE: found.is_discrete,
            _LONE: known.is_lone,
            _STUCK: known.is_stuck,
            _UNEVEN: is_blind & is_narrower,
            _PRIOR: known.is_informed & is_narrower,
        }
        return wanted, np.select(list(reasons.values()), list(reasons), "").astype(object)
