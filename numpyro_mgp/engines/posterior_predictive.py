"""The engine that a model's posterior predictive defines."""

from dataclasses import KW_ONLY, dataclass

from numpyro_mgp.data.call import Args, Kwargs
from numpyro_mgp.engines.schedule import Schedule
from numpyro_mgp.errors import DataError
from numpyro_mgp.jobs.sampler import Request
from numpyro_mgp.mcmc.nuts import NUM_WARMUP, NutsSampler, check_nuts_options
from numpyro_mgp.mcmc.routes import bind_posterior
from numpyro_mgp.model.kernels import ModelOrKernel


@dataclass(frozen=True)
class PosteriorPredictive:
    """Simulate each new row from the Bayesian posterior predictive of all before it.

    By de Finetti's theorem that is the same as drawing the parameters once from the
    posterior and the rows independently given them, so one MCMC fit serves all paths.
    ``run`` takes the model's arguments, and the posterior's variables are its sites.

    Args:
        model: a NumPyro model, or a NUTS or HMC kernel that holds one.
        num_warmup: the transitions that adapt each chain on the full data.
        burn_in: the transitions that start each bag. By default the full fit sets it;
            either way it is lengthened if the audit finds it too short.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(y):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 100))
        ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
        >>> fit = mgp.MGP(PosteriorPredictive(model)).run(jax.random.key(0), np.arange(9.0))
        >>> round(float(fit.posterior["mu"].mean()))
        4
    """

    model: ModelOrKernel
    _: KW_ONLY
    num_warmup: int = NUM_WARMUP
    burn_in: int | None = None

    def __post_init__(self) -> None:
        check_nuts_options(self.model, self.num_warmup, self.burn_in)

    def bind(self, request: Request, args: Args, kwargs: Kwargs) -> NutsSampler:
        Schedule.settle(request, "PosteriorPredictive", 0)
        if request.record_paths:
            raise DataError(
                "`PosteriorPredictive` draws each limit at once, so it has no paths and no "
                "horizon to check. Leave out `record_paths`."
            )
        return bind_posterior(self.model, request, args, kwargs, self.num_warmup, self.burn_in)
