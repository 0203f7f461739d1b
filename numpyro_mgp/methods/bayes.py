"""The ordinary posterior."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from numpyro_mgp.data.call import Args, Kwargs
from numpyro_mgp.functionals import Functional
from numpyro_mgp.jobs.draws import Attrs
from numpyro_mgp.jobs.sampler import Request
from numpyro_mgp.mcmc.nuts import NUM_WARMUP, NutsSampler, check_nuts_options
from numpyro_mgp.mcmc.reuse import ReusedSampler, reused
from numpyro_mgp.mcmc.routes import bind_posterior
from numpyro_mgp.methods.base import Method
from numpyro_mgp.model.finished_run import own_arguments
from numpyro_mgp.model.kernels import ModelOrKernel


@dataclass(frozen=True, eq=False)
class Bayes(Method):
    """The Bayesian posterior, by MCMC.

    Args:
        model: a NumPyro model, or a NUTS or HMC kernel that holds one. A kernel runs itself.
            A model gets independence Metropolis if its posterior passes the checks for that,
            and otherwise NUTS; the posterior's ``sampler`` attribute says which. A finished
            ``MCMC`` gives its kernel, the default arguments and, if they are for these, its draws.
        num_samples: the draws in all four chains together.
        functional: a function of the population, or a list of them. See `functionals`.
        log_likelihood: whether to store the terms that ``az.loo`` needs.
        num_warmup: the transitions that adapt each NUTS chain on the full data.
        burn_in: under `bag`, the transitions that start each bag; by default, five
            autocorrelation times. An audit lengthens one that is too short. A number selects NUTS.
        data_sites: the sites that are data, where `describe` shows others: their names,
            lists of those that share rows, as in ``[["a"], ["b"]]``, or each one's row
            axis or axes, as in ``{"y": 0}``.
        global_sites: the latent sites that all units share, where `describe` shows
            them as local.
        coords: ArviZ's labels, by dimension. A plate names its own dimension.
        dims: ArviZ's dimensions, by variable.
        progress_bar: by default, a bar appears once a stage has taken two seconds.

    `run` returns ArviZ's InferenceData, with the groups ``posterior``, ``sample_stats``
    and ``observed_data``.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(y):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 100))
        ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
        >>> fit = mgp.Bayes(model).run(jax.random.key(0), np.linspace(1, 3, 100))
        >>> mu = fit.posterior["mu"]
        >>> print(mu.shape, f"{mu.mean():.1f} ± {mu.std():.1f}")
        (4, 500) 2.0 ± 0.1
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

    def bind(self, request: Request, args: Args, kwargs: Kwargs) -> NutsSampler | ReusedSampler:
        args, kwargs = own_arguments(self.model, args, kwargs)
        sampler = bind_posterior(self.model, request, args, kwargs, self.num_warmup, self.burn_in)
        return reused(self.model, sampler) or sampler

    def labels(self, bagged: bool) -> Attrs:
        return {"method": "BayesBag" if bagged else "Bayes"}
