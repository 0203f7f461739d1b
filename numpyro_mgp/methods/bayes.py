"""The ordinary posterior."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from numpyro_mgp.engines import PosteriorPredictive
from numpyro_mgp.functionals import Functional
from numpyro_mgp.jobs.draws import Request, Sampler
from numpyro_mgp.methods.base import Method


@dataclass(frozen=True, eq=False)
class Bayes(Method):
    """The Bayesian posterior, by NUTS.

    Args:
        model: a NumPyro model, or a NUTS or HMC kernel that holds one.
        num_samples: the draws in all four chains together.
        functional: a function of the population, or a list of them.
        log_likelihood: whether to store the terms that ``az.loo`` needs.
        num_warmup, burn_in: as for `PosteriorPredictive`.
        data_sites, global_sites: overrule what `describe` shows.
        coords, dims: ArviZ's labels. Plates name their own dimensions.
        progress_bar: by default, a bar appears once a stage has taken two seconds.
    """

    model: Any
    _: KW_ONLY
    functional: Functional | Sequence[Functional] | None = None
    num_warmup: int = PosteriorPredictive.num_warmup
    burn_in: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._engine()

    def _engine(self) -> PosteriorPredictive:
        return PosteriorPredictive(self.model, num_warmup=self.num_warmup, burn_in=self.burn_in)

    def request(self) -> Request:
        return self._request(self.functional)

    def bind(self, request: Request, args: Any, kwargs: Any) -> Sampler:
        return self._engine().bind(request, args, kwargs)

    def labels(self, bagged: bool) -> dict[str, Any]:
        return {"method": "BayesBag" if bagged else "Bayes"}
