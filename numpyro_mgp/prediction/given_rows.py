"""A fit, a model and some rows, checked against each other."""

import json
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from numpyro_mgp.data import fingerprint
from numpyro_mgp.data.call import Args, Call, Kwargs
from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.inference_data import Fit, group_of
from numpyro_mgp.jobs.draws import saved_name
from numpyro_mgp.model.kernels import ModelOrKernel, model_of
from numpyro_mgp.prediction.new_rows import Observed, check_new, read_rows
from numpyro_mgp.prediction.replay import Replay, Saved


def read_fit(fit: Fit) -> Saved:
    if isinstance(fit, dict) or not hasattr(fit, "posterior"):
        raise DataError(
            'Pass one fit as InferenceData, such as `fits["Bayes"]` or `az.from_numpyro(mcmc)`.'
        )
    posterior = group_of(fit).transpose("chain", "draw", ...)
    observed = group_of(fit, "observed_data") if "observed_data" in fit else {}
    inputs = posterior.attrs.get("inputs")
    return Saved(
        {str(k): np.concatenate(x.values) for k, x in posterior.data_vars.items()},
        {saved_name(str(k)): x.values for k, x in observed.items()},
        inputs and json.loads(inputs),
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
        saved: Saved,
        args: Args,
        kwargs: Kwargs,
        fresh: Collection[str] = (),
        like: fingerprint.Fingerprint | None = None,
    ) -> "GivenRows":
        """``like`` is the fingerprint of earlier rows, whose order of columns these take too."""
        call = Call(model_of(model), args, kwargs).completed()
        call = fingerprint.align(fingerprint.align(call, like or {}), saved.inputs or {})
        replay = Replay.create(call, saved, fresh)
        if any(0 in outcome.shape for outcome in replay.outcomes.values()):
            raise DataError("The arguments hold no rows. Pass at least one.")
        observed = read_rows(replay)
        are_fitted = _are_fitted(call, saved, observed)
        if not are_fitted:
            check_new(replay, saved, observed)
        return cls(replay, observed, are_fitted, call)


def _are_fitted(call: Call, saved: Saved, observed: dict[str, Observed]) -> bool:
    """A fit from elsewhere records no covariates, so its outcomes and their shapes decide."""
    for name, site in observed.items():
        before = saved.observed.get(saved_name(name), np.zeros(0))
        if before.size != site.value.size and before.size != 1:
            return False
        if np.any(np.abs(site.value.ravel() - before.ravel()) > 1e-5 * np.abs(before.ravel())):
            return False
    return saved.inputs is None or fingerprint.is_part_of(call, saved.inputs)
