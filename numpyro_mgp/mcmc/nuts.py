"""The posterior of a model by NUTS, for the data as they are or for their bags."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from numpyro.infer.mcmc import MCMCKernel

from numpyro_mgp.compute import runtime
from numpyro_mgp.compute.batching import chunk_size, concatenate
from numpyro_mgp.compute.precision import PrecisionError
from numpyro_mgp.compute.runtime import parallel_map
from numpyro_mgp.compute.sharing import shared
from numpyro_mgp.errors import DataError, ModelError, check_count, check_memory, warn
from numpyro_mgp.fitting.bound_model import BoundModel
from numpyro_mgp.fitting.expansion import FullData
from numpyro_mgp.fitting.integration import by_best_route
from numpyro_mgp.fitting.report import report
from numpyro_mgp.jobs import Job
from numpyro_mgp.jobs.draws import Attrs, Draws
from numpyro_mgp.jobs.sampler import Identity
from numpyro_mgp.mcmc.bag_chains import Tuning, tuning_from
from numpyro_mgp.mcmc.bagged import sample_bags
from numpyro_mgp.mcmc.centring import Decentred, decentre
from numpyro_mgp.mcmc.kernel import Settings
from numpyro_mgp.mcmc.pilot import NUM_CHAINS, Pilot, PilotRun
from numpyro_mgp.model.kernels import ModelOrKernel, as_kernel
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.urn import draw_rows
from numpyro_mgp.structure.density import Densities

NUM_WARMUP = 400
_DIFFICULT = 6.0  # an easy posterior has an autocorrelation time near 3
_MAX_DIVERGENT = 0.01  # of transitions


class Sampled(NamedTuple):
    """Draws on the unconstrained scale, in the form of the model that the user wrote."""

    positions: np.ndarray
    stats: dict[str, np.ndarray]
    attrs: Attrs
    full_data: np.ndarray | None = None  # in a bagged run, draws from the ordinary posterior


def check_nuts_options(model: ModelOrKernel, num_warmup: int, burn_in: int | None) -> None:
    as_kernel(model)
    check_count("num_warmup", num_warmup)
    if burn_in is not None:
        check_count("burn_in", burn_in, minimum=0)


@dataclass(frozen=True)
class NutsSampler(BoundModel):
    given: ModelOrKernel
    settings: Settings
    num_warmup: int
    burn_in: int | None

    @property
    def identity(self) -> Identity:
        parts = super().identity
        return parts._replace(
            settings=(parts.settings, self.settings, self.num_warmup, self.burn_in)
        )

    def sample(self, job: Job) -> Draws:
        may_choose = not isinstance(self.given, MCMCKernel) and self.burn_in is None
        positions, stats, attrs, draws = by_best_route(self, job, type(self).positions, may_choose)
        full_data = None if draws is None else FullData.of(draws)
        return report(self, job, positions, stats, attrs, self._simulated(job), full_data)

    def positions(self, job: Job) -> Sampled:
        self.check_size(job.total)
        sampled = self.draw(job)
        stats = sampled.stats
        divergent = stats["diverging"].mean() / sampled.attrs["thinning"]
        if divergent > _MAX_DIVERGENT:
            warn(
                f"{divergent:.0%} of the transitions diverged, even with smaller steps, so "
                "the tails may be wrong. Use a non-centred form or tighter priors."
            )
        counts = {"diverging": stats["diverging"] > 0, "n_steps": stats["n_steps"].astype(int)}
        return sampled._replace(stats=stats | counts)

    def draw(self, job: Job) -> Sampled:
        return self.by_kernel(job)

    def by_kernel(self, job: Job, bags: np.ndarray | None = None) -> Sampled:
        """For all of the job's bags, or for these."""
        # Near a variance of zero, rounding a centred effect would swamp the gradient.
        if self.marginal and bags is None and runtime.float_dtype() != np.float64:
            raise PrecisionError("NUTS needs the gradient of an integrated model in float64.")
        if job.bags:
            tuning = job.tasks.once("pilot", lambda: self._tuning(job))
            width = (
                min(chunk_size(self.probe.model.terms.size), 64) if runtime.on_accelerator() else 1
            )
            positions, stats, attrs = sample_bags(self, job, tuning, self.burn_in, width, bags)
            decentred, target = tuning["decentred"], tuning["target_accept_prob"]
            full_data = tuning["starts"][:, : self.probe.model.size]
        else:
            pilot, decentred = self._pilot(job)
            shares = map(len, np.array_split(np.arange(job.num_draws), NUM_CHAINS))
            kept = [
                (trace.positions[:share], {k: x[:share] for k, x in trace.stats.items()})
                for trace, share in zip(pilot.traces, shares, strict=True)
            ]
            (positions, stats), attrs = concatenate(kept), {"thinning": pilot.thinning}
            target, full_data = pilot.chains[0].target_accept_prob, None
        attrs = {"sampler": self.settings.algo, **attrs, "target_accept_prob": target}
        if decentred and (form := self._decentred):
            positions, full_data = jax.tree.map(form.recentre, (positions, full_data))
            attrs["decentred"] = ", ".join(form.sites)
        return Sampled(positions, stats, attrs, full_data)

    def densities(self, decentred: bool, bagged: bool) -> Densities:
        probe = self._decentred.probe if decentred and self._decentred else self.probe
        return Densities.create(probe, self.structure if bagged else None, self._rates(bagged))

    @cached_property
    def _decentred(self) -> Decentred | None:
        return decentre(self.probe)

    def _rates(self, bagged: bool) -> dict[str, float]:
        """The learning rate of each data site."""
        request = self.request
        if request.learning_rate == 1:
            return {}
        if bagged and (local := self.structure.local_sites):
            raise ModelError(
                f"Sites {local} have values for each unit, so a learning rate cannot be bagged "
                "with them. Pass `integrated=True`, or use `Bayes`."
            )
        if request.log_likelihood and not bagged:
            raise DataError("LOO needs an ordinary posterior, so leave out `log_likelihood`.")
        if doubt := self.observed.doubt():
            raise doubt
        return dict.fromkeys(self.observed.data_sites, request.learning_rate)

    def _tuning(self, job: Job) -> Tuning:
        pilot, decentred = self._pilot(job)
        return tuning_from(job.seed["tune"], pilot) | {"decentred": decentred}

    def _pilot(self, job: Job) -> tuple[Pilot, bool]:
        """The full-data fit, and whether the model's non-centred form sampled better."""
        settings, bagged = self.settings, job.bags is not None
        seed, draws = job.data_seed["pilot"], 0 if bagged else -(-job.num_draws // NUM_CHAINS)
        run = PilotRun(seed, settings, self.num_warmup, draws, job.tasks.progress_bar)
        size = _position_size(self.densities(False, bagged), job.bags)

        def start(decentred: bool) -> Pilot:
            densities = self.densities(decentred, bagged)
            # Copies of latents, and trials split by outcome, make the bags' program another one.
            is_apart = bagged and bool(densities.layered or self.structure.trial_sites)
            name = "pilot", seed, self.num_warmup, self.request.learning_rate, decentred, is_apart
            return shared(name, partial(run.start, densities, size), self.probe, self.given)

        pilot, decentred = start(False), False
        # A start or a metric that the user gave belongs to the form that they wrote.
        free = settings.init_strategy is None and settings.adapt_mass_matrix
        if free and pilot.difficulty > _DIFFICULT and self._decentred:
            other = start(True)
            if other.difficulty < pilot.difficulty:
                pilot, decentred = other, True
        return run.refine(run.lengthen(pilot), one_mode=bagged), decentred

    def _simulated(self, job: Job) -> dict[str, np.ndarray] | None:
        """The rows of a population that stops at the horizon."""
        horizon = self.request.horizon
        if self.request.tail or not self.request.functionals or horizon is None:
            return None
        bags = job.bags_of(self.units)
        check_memory(32 * job.total * horizon, "The paths", "Shorten `horizon`.")

        def rows(bag: int) -> np.ndarray:
            rng = job.seed["rows", bag].generator()
            return draw_rows(rng, bags.rows(bag), job.num_draws, horizon)

        return {"rows": concatenate(parallel_map(rows, bags.indices))}


def _position_size(densities: Densities, bags: Bags | None) -> int:
    """Room for the local latents of nearly any bag, so that one program serves all."""
    owners = densities.owners
    if bags is None or not densities.layered:
        return len(owners)
    sizes = np.bincount(owners[owners >= 0], minlength=bags.units.count)
    picks = bags.quotas.sum()
    likely = picks * sizes.mean() + 5 * np.sqrt(picks) * sizes.std() + sizes.max()
    return int((owners < 0).sum() + max(sizes.sum(), min(likely, picks * sizes.max())))
