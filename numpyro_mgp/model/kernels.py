"""A model, or a NumPyro kernel or ``MCMC`` that holds one."""

from typing import TypeAlias

from numpyro.infer import HMC, MCMC, NUTS
from numpyro.infer.mcmc import MCMCKernel

from numpyro_mgp.data.call import Model
from numpyro_mgp.errors import ModelError

ModelOrKernel: TypeAlias = Model | HMC | MCMC


def as_kernel(model: ModelOrKernel) -> HMC:
    model = model.sampler if isinstance(model, MCMC) else model
    if not isinstance(model, MCMCKernel):
        if not callable(model):
            raise ModelError(
                f"Expected a NumPyro model or a NUTS kernel, but got {model!r}. "
                "Pass the model function itself."
            )
        return NUTS(model)
    if type(model) not in (HMC, NUTS) or model.model is None:
        raise ModelError(
            f"{type(model).__name__} is not a NUTS or HMC kernel built from a model, "
            "so its rows cannot be found. Pass the model, or `NUTS(model)`."
        )
    return model


def model_of(model: ModelOrKernel) -> Model:
    return as_kernel(model).model
