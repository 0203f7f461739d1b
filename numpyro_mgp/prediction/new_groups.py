"""Prediction for groups that the fit has not seen."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import numpy as np
from scipy.special import softmax

from numpyro_mgp.compute.seeds import KEY, Seed, as_key
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.errors import DataError, ModelError, warn
from numpyro_mgp.jobs.draws import Draws, saved_name
from numpyro_mgp.model.sites import mean_of, read_site
from numpyro_mgp.prediction.given_rows import GivenRows, read_fit
from numpyro_mgp.prediction.local_latents import LocalLatents
from numpyro_mgp.prediction.predict import deterministic, for_each_draw, labelled, outcomes

_MIN_SHARE = 0.2  # of the proposals, below which picking one by weight is biased
_MIN_ESS = 100


@dataclass(frozen=True, eq=False)
class NewGroups:
    """Draw fresh local latents for each posterior draw, shared by all of a group's rows.

    Args:
        local: the name of the groups' plate, or the latent sites whose first axis they are.
        update: let the new groups' data move the global parameters too, by resampling the
            draws. That is exact for an ordinary posterior.
    """

    model: Any
    fit: Any
    local: str | Sequence[str]
    _: KW_ONLY
    update: bool = False

    def predict(self, rng_key: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Predict for the groups in these arguments, coded from 0 as in a data set of their own.

        Outcomes that are given inform their group's latents; put NaN where there is none.

        Returns:
            ``predictions``: each outcome, its noiseless ``<site>_mean``, the local latents and
            the deterministic sites. ``predictions_constant_data`` has each row's group.
        """
        seed = Seed.from_key(rng_key)
        names = [self.local] if isinstance(self.local, str) else self.local
        rows = GivenRows.read(self.model, read_fit(self.fit), args, kwargs, names)
        replay, latents = rows.replay, LocalLatents(rows.replay)
        if not replay.local:
            raise ModelError(
                f"No latent site is in {list(names)}. Name the groups' plate, or their sites "
                f"among {list(replay.draws)}."
            )
        owners = latents.owners
        seen = {
            name: site.mask & ~np.isnan(site.value).reshape(*site.mask.shape, -1).any(-1)
            for name, site in rows.observed.items()
        }
        informed = any((owners[name][x] >= 0).any() for name, x in seen.items()) or any(
            (owners[name] >= 0).any() for name in replay.factors
        )

        def draw(values: Any, key: Any) -> Any:
            keys = jax.random.split(as_key(key), 4)
            z, *checks = latents.given_data(values, keys[0]) if informed else [None]
            trace = replay.trace(values, keys[1], None if z is None else latents.unpack(z))
            means = {f"{k}_mean": mean_of(read_site(trace[k]), keys[2]) for k in replay.outcomes}
            own = {name: trace[name]["value"] for name in replay.local}
            return outcomes(replay, trace, keys[3]) | means | own | deterministic(trace), checks

        drawn, checks = for_each_draw(replay, Program.trace(draw, replay.take(0), KEY), seed)
        attrs = _check(*checks) if informed else {}
        if informed and self.update:
            picks, attrs["ess"] = _resample(seed["update"], checks[0].sum(1, float))
            drawn = {name: x[picks] for name, x in drawn.items()}
        table = {}
        for name in replay.outcomes:
            dims = [f"{saved_name(name)}_dim_{axis}" for axis in range(seen[name].ndim)]
            table[f"{saved_name(name)}_group"] = dims, owners[name]
            table[f"{saved_name(name)}_given"] = dims, seen[name].astype(np.int8)
        plates = {f"{name}_mean": x.plates for name, x in replay.outcomes.items()}
        rest = Draws({}, plates=plates, attrs=attrs, tables={"predictions_constant_data": table})
        return labelled(self.fit, rows, "predictions", drawn, rest)


def _check(evidence: np.ndarray, shares: np.ndarray) -> dict[str, float]:
    if not np.isfinite(evidence).all():
        raise DataError(
            f"The given outcomes of group {np.isfinite(evidence).all(0).argmin()} have no density "
            "under some draws. Check that they lie in the model's support."
        )
    share = shares.mean(0)
    if share.min() < _MIN_SHARE:
        raise ModelError(
            f"The latents of group {share.argmin()} are too many, or too far from Gaussian, to "
            "draw given its data. Add its rows to the data, fit again and use `predict`."
        )
    return {"proposal_efficiency": float(share.min())}


def _resample(seed: Seed, evidence: np.ndarray) -> tuple[np.ndarray, float]:
    weights, count = softmax(evidence), len(evidence)
    if (ess := 1 / np.sum(weights**2)) < _MIN_ESS:
        warn(
            f"The new data leave the fit's draws worth {ess:.0f}. Update on fewer groups at a "
            "time, or add their rows to the data and fit again."
        )
    places = (np.arange(count) + seed.generator().random()) / count
    return np.searchsorted(np.cumsum(weights)[:-1], places), float(ess)
