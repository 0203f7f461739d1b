"""What a finished ``numpyro.infer.MCMC`` holds."""

from typing import NamedTuple

import jax
import numpy as np
from numpyro.infer import MCMC

from numpyro_mgp.data.call import Args, Call, Kwargs

# NumPyro's fields, under ArviZ's names.
_STATS = {
    "diverging": "diverging",
    "energy": "energy",
    "num_steps": "n_steps",
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
}


class FinishedRun(NamedTuple):
    """Arrays with one draw in each row, and each chain's in turn."""

    draws: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    num_chains: int
    call: Call | None  # None for a kernel that has no model


def finished_run(mcmc: object) -> FinishedRun | None:
    """None for anything else, and for an ``MCMC`` that has not run."""
    if not isinstance(mcmc, MCMC) or mcmc.last_state is None:
        return None
    try:
        draws, fields = jax.device_get((mcmc.get_samples(), mcmc.get_extra_fields()))
    except AssertionError:  # it has only warmed up
        return None
    draws = draws if isinstance(draws, dict) else {"x": draws}
    draws = {name: x for name, x in draws.items() if isinstance(x, np.ndarray) and len(x)}
    stats = {name: fields[field] for field, name in _STATS.items() if field in fields}
    model = getattr(mcmc.sampler, "model", None)
    call = model and Call(model, *_arguments(mcmc), params={})
    return FinishedRun(draws, stats, mcmc.num_chains, call) if draws else None


def own_arguments(model: object, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Those given or, if there are none, those that a finished ``MCMC`` ran on."""
    is_finished = isinstance(model, MCMC) and model.last_state is not None
    return _arguments(model) if is_finished and not (args or kwargs) else (args, kwargs)


def _arguments(mcmc: MCMC) -> tuple[Args, Kwargs]:
    return mcmc._args, mcmc._kwargs
