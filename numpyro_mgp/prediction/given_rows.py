"""A fit, a model and some rows, checked against each other."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import xarray as xr

from numpyro_mgp.compute.precision import require_precision
from numpyro_mgp.data import fingerprint
from numpyro_mgp.data.call import Args, Argument, Call, Kwargs
from numpyro_mgp.data.columns import INDEX, Column, are_equal, columns_of
from numpyro_mgp.data.record import GROUP, read_record, record
from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.attributes import Attributes
from numpyro_mgp.fits.inference_data import Fit, as_fit, from_groups, group_of, is_fit
from numpyro_mgp.fitting.preprocessing import Rerun, hold_preprocessing
from numpyro_mgp.jobs.draws import saved_name
from numpyro_mgp.model.conversion import on_first_form
from numpyro_mgp.model.kernels import ModelOrKernel, model_of
from numpyro_mgp.prediction.fitted_params import with_fitted_params
from numpyro_mgp.prediction.new_rows import Observed, check_shared_latents, read_rows
from numpyro_mgp.prediction.replay import Replay, Saved


def record_arguments(fit: Fit, model: ModelOrKernel, /, *args: Argument, **kwargs: Argument) -> Fit:
    """Give a fit the record of its arguments that this library's own fits have.

    A fit from ``az.from_numpyro``, or one that version 0.2 saved, needs it to predict new
    rows with a model that centres, scales or codes its arguments.

    Args:
        fit: InferenceData, which is left as it is.
        model: the model that made the fit, or its kernel.
        *args, **kwargs: the arguments that it was fitted to, with the outcomes.

    Returns:
        A copy of the fit whose ``constant_data`` group holds them.

    Example:
        >>> import arviz as az, jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(year, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     numpyro.sample("y", dist.Normal(slope * (year - year.min()), 0.1), obs=y)
        >>> kernel, key, year = numpyro.infer.NUTS(model), jax.random.key(0), np.arange(2000, 2020)
        >>> mcmc = numpyro.infer.MCMC(kernel, num_warmup=100, num_samples=100, progress_bar=False)
        >>> mcmc.run(key, year, year - 2000.0)
        >>> fit = mgp.record_arguments(az.from_numpyro(mcmc), model, year, year - 2000.0)
        >>> drawn = mgp.predict(key, model, fit, np.array([2020, 2021]))["predictions"]["y"]
        >>> drawn.mean(["chain", "draw"]).values.round()
        array([20., 21.]...)
    """
    saved, call = read_fit(fit := as_fit(fit)), Call(model_of(model), args, kwargs)
    if saved.inputs and not fingerprint.is_part_of(call, saved.inputs):
        raise DataError("These are not the arguments that the model was fitted to. Pass those.")
    groups = {name: group_of(fit, name) for name in fit}
    inputs = fingerprint.to_attr(call)
    groups["posterior"] = groups["posterior"].assign_attrs(inputs=inputs)
    return from_groups(groups | {GROUP: xr.Dataset(record(call))})


def read_fit(fit: Fit) -> Saved:
    if not is_fit(fit := as_fit(fit)):
        raise DataError(
            'Pass one fit as InferenceData, such as `fits["Bayes"]` or `az.from_numpyro(mcmc)`.'
        )
    posterior = group_of(fit).transpose("chain", "draw", ...)
    if withheld := Attributes.of(fit).withheld:
        raise DataError(f"{withheld} Predict from that fit.")
    observed = group_of(fit, "observed_data") if "observed_data" in fit else {}
    return Saved(
        {saved_name(str(k)): np.concatenate(x.values) for k, x in posterior.data_vars.items()},
        {saved_name(str(k)): x.values for k, x in observed.items()},
        Attributes.of(fit).fingerprint,
        read_record(group_of(fit, GROUP)) if GROUP in fit else None,
    )


@dataclass(frozen=True)
class GivenRows:
    replay: Replay
    observed: dict[str, Observed]
    are_fitted: bool
    given: Call  # before its arguments were converted

    @classmethod
    def read(
        cls,
        model: ModelOrKernel,
        fit: Fit,
        args: Args,
        kwargs: Kwargs,
        fresh: Collection[str] = (),
        like: fingerprint.Fingerprint | None = None,
    ) -> "GivenRows":
        """``like`` is the fingerprint of earlier rows, whose order of columns these take too."""
        require_precision((attrs := Attributes.of(fit)).precision)
        saved, call = read_fit(fit), Call(model_of(model), args, kwargs).completed()
        call = fingerprint.align(fingerprint.align(call, like or {}), saved.inputs or {})
        is_old = attrs.method is not None and attrs.precision is None
        rerun = Rerun(with_fitted_params(call, saved.record, is_old), fresh)
        if saved.record:
            on_first_form(call, lambda _: None)  # for its check of the precision
            trace = hold_preprocessing(rerun, saved.record.columns, saved.points, bool(fresh))
            replay = Replay.create(trace, rerun, saved)
        else:
            replay = on_first_form(
                rerun.call, lambda x: Replay.create(Rerun(x, fresh), rerun, saved)
            )
        observed = read_rows(replay)
        are_fitted = _are_fitted(call, saved, observed)
        # With neither covariates nor outcomes to go by, other rows may be just as many.
        is_known = saved.inputs is not None or any(x.is_seen.any() for x in observed.values())
        if not (are_fitted and is_known):
            check_shared_latents(replay, saved)
            if not saved.record:
                hold_preprocessing(rerun, None, saved.points)
        return cls(replay, observed, are_fitted, call)


def _are_alike(first: Column, second: Column) -> bool:
    """Numbers may have come in another precision."""
    if all(fingerprint.is_numeric(x.values) for x in (first, second)):
        return fingerprint.digest(first.values) == fingerprint.digest(second.values)
    return are_equal(first, second)


def _are_fitted(call: Call, saved: Saved, observed: dict[str, Observed]) -> bool:
    """A fit from elsewhere records no covariates, so its outcomes and their shapes decide."""
    for name, site in observed.items():
        before = saved.observed.get(saved_name(name), np.zeros(0))
        if before.size != site.value.size and before.size != 1:
            return False
        if np.any(np.abs(site.value.ravel() - before.ravel()) > 1e-5 * np.abs(before.ravel())):
            return False
    known = saved.record.columns if saved.record else {}
    for path, column in columns_of(call).items():
        if path in known and INDEX not in path and not _are_alike(column, known[path]):
            return False
    return saved.inputs is None or fingerprint.is_part_of(call, saved.inputs)
