"""The posterior from the draws that a finished ``MCMC`` has already made."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC
from numpyro.infer.util import unconstrain_fn

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.tracing import Program, map_in_batches, run
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.fitting.bound_model import BoundModel
from numpyro_mgp.fitting.report import report
from numpyro_mgp.jobs import Job
from numpyro_mgp.jobs.draws import Draws
from numpyro_mgp.model.finished_run import FinishedRun, finished_run
from numpyro_mgp.model.numpyro_internals import log_densities
from numpyro_mgp.model.sites import FixedParams
from numpyro_mgp.model.traced import TracedModel

_ROUNDING = 1e-5  # of a float32 log density, as a share of its sites' sizes


@dataclass(frozen=True)
class ReusedSampler(BoundModel):
    finished: FinishedRun

    def sample(self, job: Job) -> Draws:
        model, (draws, stats, num_chains, _) = self.probe.model, self.finished
        latents = {name: draws[name].astype(float_dtype()) for name in model.latents}
        job = replace(job, num_draws=len(next(iter(latents.values()))))
        self.check_size(job.total)

        def take(index: np.ndarray | int) -> tuple[Tree]:
            return ({name: x[index] for name, x in latents.items()},)

        def position(values: Tree) -> jax.Array:
            call = model.call
            free = unconstrain_fn(FixedParams(call), call.args, call.kwargs, values)
            return jnp.concatenate([jnp.ravel(free[name]) for name in model.latents])

        positions = map_in_batches(Program.trace(position, *take(0)), job.total, take)
        found = report(self, job, positions, stats, {"num_chains": num_chains})
        return replace(found, posterior={**found.posterior, **latents})  # spared the round trip


def reused(mcmc: MCMC | object, sampler: BoundModel) -> ReusedSampler | None:
    """None unless it is a finished run of the very posterior that the sampler would draw from."""
    finished = None if sampler.request.design else finished_run(mcmc)
    if finished is None or not _has_density(mcmc, sampler.probe.model):
        return None
    is_whole = set(sampler.probe.model.latents) <= set(finished.draws)
    return ReusedSampler(sampler.probe, sampler.request, finished) if is_whole else None


def _has_density(mcmc: MCMC, model: TracedModel) -> bool:
    """Equal arguments would not show it: data may be edited in place, or read from a global."""
    state = mcmc.last_state
    point, energy = jax.tree.map(
        lambda x: np.asarray(x if mcmc.num_chains == 1 else x[0], float_dtype()),
        (state.z, state.potential_energy),
    )
    if {k: x.shape for k, x in point.items()} != {k: x.shape for k, x in model.latents.items()}:
        return False
    terms = jax.tree.leaves(run(Program.trace(partial(log_densities, model.call), point), point))
    return bool(abs(energy + np.sum(terms)) <= _ROUNDING * np.abs(terms).sum())
