"""The ordinary posterior."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from numpyro_mgp.functionals import Functional
from numpyro_mgp.jobs.sampler import Request
from numpyro_mgp.mcmc.nuts import NUM_WARMUP, NutsSampler, check_nuts_options
from numpyro_mgp.methods.base import Method
from numpyro_mgp.model.kernels import ModelOrKernel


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

    model: ModelOrKernel
    _: KW_ONLY
    functional: Functional | Sequence[Functional] | None = None
    num_warmup: int = NUM_WARMUP
    burn_in: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_nuts_options(self.model, self.num_warmup, self.burn_in)

    def request(self) -> Request:
        return self._request(self.functional)

    def bind(self, request: Request, args: Any, kwargs: Any) -> NutsSampler:
        return NutsSampler.create(self.model, request, args, kwargs, self.num_warmup, self.burn_in)

    def labels(self, bagged: bool) -> dict[str, Any]:
        return {"method": "BayesBag" if bagged else "Bayes"}
