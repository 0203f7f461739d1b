"""All four posteriors of one model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.engines import Parametric, PosteriorPredictive
from numpyro_mgp.errors import ModelError
from numpyro_mgp.fits.inference_data import to_inference_data
from numpyro_mgp.functionals import Functional
from numpyro_mgp.jobs.draws import Draws
from numpyro_mgp.methods.bag import Bagged, bag
from numpyro_mgp.methods.bayes import Bayes
from numpyro_mgp.methods.mgp import MGP, AnyEngine
from numpyro_mgp.model.kernels import model_of

_SHARED = ("num_samples", "log_likelihood", "data_sites", "global_sites", "progress_bar")


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` returns."""

    bayes_bag: Bagged
    martingale: MGP
    falls_back: bool

    def run(self, rng_key: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Fit Bayes, BayesBag, MGP and bMGP. All after the key goes to the model."""
        seed, bayes = Seed.from_key(rng_key), self.bayes_bag.method

        def pair(bagged: Bagged) -> tuple[Draws, Draws]:
            # The bagged fit goes first, since it refuses more models.
            draws = _in_own_folder(bagged).sample(seed, args, kwargs)
            return bagged.method.sample(seed, args, kwargs), draws

        posteriors = pair(self.bayes_bag)
        try:
            martingales = pair(replace(self.bayes_bag, method=self.martingale))
        except ModelError as error:
            if not self.falls_back:
                raise
            # This engine's draws have the law of the posterior's, which is at hand.
            fallback = replace(self.martingale, engine=PosteriorPredictive(bayes.model))  # type: ignore[attr-defined]
            plain, bagged = (
                draws.with_attrs(**fallback.labels(bagged), engine_reason=str(error))
                for draws, bagged in zip(posteriors, (False, True), strict=True)
            )
            martingales = plain, bagged
        return {
            draws.attrs["method"]: to_inference_data(
                draws, self.bayes_bag.num_chains, bayes.coords, bayes.dims
            )
            for draws in (*posteriors, *martingales)
        }


def _in_own_folder(bagged: Bagged) -> Bagged:
    if (checkpoint := bagged.placement.checkpoint) is None:
        return bagged
    folder = Path(checkpoint, bagged.method.labels(True)["method"])
    return replace(bagged, placement=replace(bagged.placement, checkpoint=folder))


def compare(
    model: Any,
    engine: AnyEngine | None = None,
    functional: Functional | Sequence[Functional] | None = None,
    *,
    log_likelihood: bool = False,
    **bag_options: Any,
) -> Comparison:
    """Bayes, BayesBag, MGP and bMGP for one model, in one shape.

    Args:
        model: a NumPyro model, or a NUTS or HMC kernel that holds one.
        engine: by default `Parametric`, or `PosteriorPredictive` where that refuses.
            The posterior's ``engine`` attribute says which, and ``engine_reason`` why.
        bag_options: as for `bag`.
    """
    bagged = bag(Bayes(model, functional=functional, log_likelihood=log_likelihood), **bag_options)
    bayes = replace(bagged.method, num_samples=bagged.num_bags * bagged.draws_per_bag)
    default = Parametric(model_of(model), strict=True)
    martingale = MGP(engine or default, functional, **{k: getattr(bayes, k) for k in _SHARED})
    return Comparison(replace(bagged, method=bayes), martingale, falls_back=engine is None)
