"""Prediction for groups that the fit has not seen."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import jax
import numpy as np
from scipy.special import softmax

from numpyro_mgp.compute.precision import precise
from numpyro_mgp.compute.seeds import KEY, Seed, as_key
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Argument
from numpyro_mgp.errors import DataError, ModelError, warn
from numpyro_mgp.fits.inference_data import Fit
from numpyro_mgp.fitting.means import mean_of
from numpyro_mgp.jobs.draws import Draws, saved_name
from numpyro_mgp.model.kernels import ModelOrKernel
from numpyro_mgp.model.sites import read_site
from numpyro_mgp.prediction.given_rows import GivenRows
from numpyro_mgp.prediction.local_latents import LocalLatents
from numpyro_mgp.prediction.predict import deterministic, for_each_draw, labelled, outcomes

_MIN_SHARE = 0.2  # of the proposals, below which picking one by weight is biased
_MIN_ESS = 100


@dataclass(frozen=True, eq=False)
class NewGroups:
    """Predict for groups that the fit has not seen.

    `predict` draws fresh local latents for each posterior draw, shared by a group's rows.

    Args:
        model: the model that made the fit, or its kernel.
        fit: any fit of the model.
        local: the name of the groups' plate, or the latent sites whose first axis they are.
        update: let the new groups' data move the global parameters too, by resampling the
            draws. That is exact for an ordinary posterior.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(group, y=None):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 10))
        ...     with numpyro.plate("groups", group.max() + 1):
        ...         level = numpyro.sample("level", dist.Normal(mu, 1))
        ...     numpyro.sample("y", dist.Normal(level[group], 1), obs=y)
        >>> key, rng, group = jax.random.key(0), np.random.default_rng(0), np.arange(60) // 3
        >>> y = rng.normal(rng.normal(size=(2, 20))[:, group])
        >>> fit = mgp.Bayes(model).run(key, group, y[0])
        >>> prediction = mgp.NewGroups(model, fit, "groups").predict(key, group)
        >>> sorted(prediction["predictions"].data_vars)
        ['level', 'y', 'y_mean']
    """

    model: ModelOrKernel
    fit: Fit
    local: str | Sequence[str]
    _: KW_ONLY
    update: bool = False

    @precise
    def predict(self, rng_key: jax.Array, /, *args: Argument, **kwargs: Argument) -> Fit:
        """Simulate the new groups' latents and outcomes, once for each of the fit's draws.

        Args:
            rng_key: a JAX key.
            *args, **kwargs: the model's arguments, with the groups coded from 0 as in a data
                set of their own. Outcomes that are given inform their group's latents; put
                NaN where there is none.

        Returns:
            InferenceData. ``predictions`` has each outcome, its noiseless ``<site>_mean``, the
            local latents and the deterministic sites; with ``update``, its attribute ``ess`` is
            the effective sample size. ``predictions_constant_data`` has each row's
            ``<site>_group`` and whether it was ``<site>_given``. `NewGroups` has an example.
        """
        seed = Seed.from_key(rng_key)
        names = [self.local] if isinstance(self.local, str) else self.local
        rows = GivenRows.read(self.model, self.fit, args, kwargs, names)
        replay, latents = rows.replay, LocalLatents(rows.replay)
        if not replay.local:
            raise ModelError(
                f"No latent site is in {list(names)}. Name the groups' plate, or their sites "
                f"among {list(replay.draws)}."
            )
        owners = latents.owners
        seen = {name: site.is_seen for name, site in rows.observed.items()}
        informed = any((owners[name][x] >= 0).any() for name, x in seen.items()) or any(
            (owners[name] >= 0).any() for name in replay.factors
        )

        def draw(values: Tree, key: jax.Array) -> Tree:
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
            f"Reweighted by the new data, the draws have an effective sample size of {ess:.0f}. "
            "Update on fewer groups at a time, or add their rows to the data and fit again."
        )
    places = (np.arange(count) + seed.generator().random()) / count
    return np.searchsorted(np.cumsum(weights)[:-1], places), float(ess)
