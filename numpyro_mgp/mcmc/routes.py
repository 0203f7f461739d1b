"""Which sampler a posterior gets."""

from numpyro.infer.mcmc import MCMC, MCMCKernel

from numpyro_mgp.data.call import Args, Call, Kwargs
from numpyro_mgp.jobs.sampler import Request
from numpyro_mgp.mcmc.kernel import Settings
from numpyro_mgp.mcmc.nuts import NutsSampler
from numpyro_mgp.mcmc.shortcut.shortcut_sampler import ShortcutSampler
from numpyro_mgp.model.kernels import ModelOrKernel, as_kernel
from numpyro_mgp.model.start import read_model


def bind_posterior(
    model: ModelOrKernel,
    request: Request,
    args: Args,
    kwargs: Kwargs,
    num_warmup: int,
    burn_in: int | None,
) -> NutsSampler:
    """A given kernel runs itself, and so does NUTS if its bags are given a ``burn_in``."""
    kernel = as_kernel(model)
    probe = read_model(Call(kernel.model, args, kwargs))
    is_chosen = isinstance(model, MCMCKernel | MCMC) or burn_in is not None
    kind = NutsSampler if is_chosen else ShortcutSampler
    return kind(probe, request, model, Settings.from_kernel(kernel), num_warmup, burn_in)
