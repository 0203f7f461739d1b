"""The engine that a model's posterior predictive defines."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from numpyro.infer import NUTS
from numpyro.infer.mcmc import MCMCKernel

from numpyro_mgp.data.call import Call
from numpyro_mgp.errors import DataError, ModelError, check_count
from numpyro_mgp.jobs.draws import Request
from numpyro_mgp.mcmc.kernel import Settings
from numpyro_mgp.mcmc.nuts import NutsSampler
from numpyro_mgp.model.start import read_model


@dataclass(frozen=True)
class PosteriorPredictive:
    """Simulate each new row from the Bayesian posterior predictive of all before it.

    By de Finetti's theorem that is the same as drawing the parameters once from the
    posterior and the rows independently given them, so one NUTS fit serves all paths.

    Args:
        model: a NumPyro model, or a NUTS or HMC kernel that holds one.
        num_warmup: the transitions that adapt each chain on the full data.
        burn_in: the transitions that start each bag. By default the full fit sets it;
            either way it is lengthened if the audit finds it too short.
    """

    model: Any
    _: KW_ONLY
    num_warmup: int = 400
    burn_in: int | None = None

    def __post_init__(self) -> None:
        check_count("num_warmup", self.num_warmup)
        if self.burn_in is not None:
            check_count("burn_in", self.burn_in, minimum=0)
        Settings.from_kernel(self.kernel)

    @property
    def kernel(self) -> Any:
        if isinstance(self.model, MCMCKernel):
            return self.model
        if not callable(self.model):
            raise ModelError(
                f"Expected a NumPyro model or a NUTS kernel, but got {self.model!r}. "
                "Pass the model function itself."
            )
        return NUTS(self.model)

    def bind(self, request: Request, args: Any, kwargs: Any) -> NutsSampler:
        if not request.tail and request.horizon is None:
            raise DataError("`tail=False` stops at the horizon. Pass `horizon` too.")
        if request.record_paths:
            raise DataError(
                "`PosteriorPredictive` draws each limit at once, so it has no paths and no "
                "horizon to check. Leave out `record_paths`."
            )
        kernel = self.kernel
        probe = read_model(Call(kernel.model, args, kwargs))
        settings = Settings.from_kernel(kernel)
        return NutsSampler(probe, request, settings, self.num_warmup, self.burn_in)
