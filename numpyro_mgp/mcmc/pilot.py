"""The fit to the data as they are: the posterior itself, and the start of every bag."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from numpyro_mgp.compute.batching import concatenate
from numpyro_mgp.compute.precision import PrecisionError
from numpyro_mgp.compute.runtime import float_dtype, parallel_map
from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.errors import ModelError, warn
from numpyro_mgp.fitting.modes import NEGLIGIBLE, heaviest_mode, warn_of_modes
from numpyro_mgp.mcmc.chain import Chain, ChainDraws
from numpyro_mgp.mcmc.convergence import autocorrelation_time, features, r_hat
from numpyro_mgp.mcmc.kernel import AnyDensity, Settings, given_metric
from numpyro_mgp.mcmc.metric import Metric
from numpyro_mgp.model.rounding import check_resolution, check_rounding
from numpyro_mgp.model.start import find_start, start_by
from numpyro_mgp.model.traced import TracedModel
from numpyro_mgp.structure.density import Densities

NUM_CHAINS = 4
MAX_R_HAT = 1.05
CAREFUL = 0.95  # the target acceptance after divergences
_MIN_DRAWS = 250  # for each chain, below which the checks say little
_MAX_THINNING = 8
_SEPARATE = 1.4  # an R-hat that slow mixing does not reach, and separate modes do


@dataclass(frozen=True)
class Pilot:
    densities: Densities
    chains: list[Chain]
    traces: list[ChainDraws]
    thinning: int = 1

    @property
    def watched(self) -> np.ndarray:
        return np.flatnonzero(self.densities.owners < 0)

    @cached_property
    def features(self) -> np.ndarray:
        return np.stack([features(trace, self.watched) for trace in self.traces])

    @cached_property
    def converged(self) -> bool:
        return bool(r_hat(self.features).max() < MAX_R_HAT)

    @property
    def divergences(self) -> float:
        return float(np.mean([trace.stats["diverging"] > 0 for trace in self.traces]))

    @property
    def log_masses(self) -> np.ndarray:
        """Roughly how much of the posterior lies in the mode that each chain is in."""
        return np.array(
            [
                trace.stats["lp"].mean()
                + np.log(chain.metric.scale[chain.metric.scale > 0]).sum()
                + np.log(chain.metric.stretch).sum()
                for chain, trace in zip(self.chains, self.traces, strict=True)
            ]
        )

    @cached_property
    def autocorrelation_time(self) -> float:
        return self.thinning * autocorrelation_time(self.features)

    @property
    def difficulty(self) -> float:
        """Roughly the transitions that an independent draw takes, marked up for failures."""
        return self.autocorrelation_time * (1 + 1000 * self.divergences + 9 * (not self.converged))

    @property
    def heaviest(self) -> int:
        centres = np.array([trace.positions.mean(0) for trace in self.traces])
        return heaviest_mode(self.log_masses, centres)

    def pooled(self) -> ChainDraws:
        return concatenate(self.traces)


@dataclass(frozen=True)
class PilotRun:
    """Samples from dispersed starts, and tries harder while the checks fail."""

    seed: Seed
    settings: Settings
    num_warmup: int
    num_draws: int  # for each chain
    progress_bar: bool | None

    def start(self, densities: Densities, size: int) -> Pilot:
        """The first attempt, with positions padded to ``size``."""

        def approach(index: int) -> Chain:
            chain = _first_chain(self.seed["start", index], self.settings, densities, size)
            return chain.warm_up(self.seed["approach", index].generator(), self.num_warmup // 4)

        chains = parallel_map(approach, range(NUM_CHAINS))
        centred = densities.centred_at(chains[0].position[: densities.probe.model.size])
        chains = [replace(chain, density=centred()) for chain in chains]
        return self._sample(0, Pilot(centred, chains, []), self.num_warmup * 3 // 4, 0)

    def lengthen(self, pilot: Pilot) -> Pilot:
        """Add the draws that `start` leaves out, so that one start serves any number."""
        if (missing := self.num_draws - _MIN_DRAWS) <= 0:
            return pilot

        def one(index: int) -> tuple[Chain, ChainDraws]:
            chain, more = pilot.chains[index].run(self.seed["more", index].generator(), missing)
            return chain, concatenate([pilot.traces[index], more])

        results = parallel_map(one, range(NUM_CHAINS), "NUTS chains", self.progress_bar)
        return replace(pilot, chains=[r[0] for r in results], traces=[r[1] for r in results])

    def refine(self, pilot: Pilot, one_mode: bool) -> Pilot:
        """With ``one_mode``, chains that settle in different modes all move to the heaviest."""
        for attempt in (1, 2, 3):
            _check_scales(pilot)
            chains, thinning = pilot.chains, pilot.thinning
            if not pilot.converged:
                merge = one_mode and attempt > 1 and r_hat(pilot.features).max() > _SEPARATE
                if merge:
                    warn_of_modes()
                masses, best = pilot.log_masses, chains[pilot.heaviest]
                light = merge | (masses < masses.max() - NEGLIGIBLE)
                chains = [best if x else chain for x, chain in zip(light, chains, strict=True)]
                thinning = int(np.clip(pilot.autocorrelation_time / 4, thinning, _MAX_THINNING))
            careless = self.settings.adapt_step_size and chains[0].target_accept_prob < CAREFUL
            if careless and pilot.divergences > 0:
                chains = [replace(chain, target_accept_prob=CAREFUL) for chain in chains]
            elif pilot.converged:
                return pilot
            pilot = replace(pilot, chains=chains, thinning=thinning)
            pilot = self._sample(attempt, pilot, self.num_warmup, self.num_draws)
        _check_scales(pilot)
        _check_converged(pilot)
        return pilot

    def _sample(self, attempt: int, pilot: Pilot, num_warmup: int, num_draws: int) -> Pilot:
        def one(index: int) -> tuple[Chain, ChainDraws]:
            rng = self.seed[attempt, index].generator()
            chain = pilot.chains[index].warm_up(rng, num_warmup)
            return chain.run(rng, max(num_draws, _MIN_DRAWS), thinning=pilot.thinning)

        results = parallel_map(one, range(NUM_CHAINS), "NUTS chains", self.progress_bar)
        pilot = replace(pilot, chains=[r[0] for r in results], traces=[r[1] for r in results])
        model, weight = pilot.densities.probe.model, mean_weight(pilot.chains[0].density)
        check_rounding(model, *_place(pilot.traces[pilot.heaviest], model), weight)
        return pilot


def mean_weight(density: AnyDensity) -> float:
    return float(np.concatenate([np.ravel(x) for x in density.weights.values()]).mean())


def _check_converged(pilot: Pilot) -> None:
    worst = r_hat(pilot.features)
    if np.isinf(worst[:-1]).any():
        if float_dtype() != np.float64:
            raise PrecisionError("A chain on the full data cannot move in float32.")
        raise ModelError(
            "A chain on the full data cannot move, even after longer tuning. A scale may be "
            "collapsing onto a perfect fit: check the outcome, or give the scale a prior "
            "that keeps it from zero."
        )
    if not pilot.converged:
        warn(
            f"The chains on the full data disagree (R-hat {worst.max():.2f}), so the posterior "
            "has several modes or mixes badly. Order the components of a mixture, tighten "
            "the priors, or raise `num_warmup`."
        )


def _first_chain(seed: Seed, settings: Settings, densities: Densities, size: int) -> Chain:
    model, rng = densities.probe.model, seed.generator()
    if settings.init_strategy is None:
        position = find_start(model, rng)
    else:
        position = start_by(settings.init_strategy, model, rng)
    metric = given_metric(settings, model.latents, position)
    metric = metric or Metric.diagonal(position, np.ones(model.size))
    if size > model.size or settings.adapt_mass_matrix:
        metric = metric.take(np.arange(model.size), size)
    return Chain(
        settings,
        densities(),
        metric,
        metric.centre.astype(float),
        settings.step_size,
        settings.target_accept_prob,
    )


def _check_scales(pilot: Pilot) -> None:
    """Refuse a posterior that has no mass to find, or that rounding would distort."""
    model, pooled = pilot.densities.probe.model, pilot.pooled()
    positions, gradients = (x[:, : model.size] for x in pooled[:2])
    flat = model.mask_of(name for name in model.latents if model.sites[name].flat)
    # In a proper posterior the gradient pulls back by about one unit in each SD.
    with np.errstate(all="ignore"):
        pull = positions.std(0) * gradients.std(0)
        adrift = flat & ~(pull > 0.05) | ~(np.abs(positions).max(0) < 1e15)
    if adrift.any():
        raise ModelError(
            f"Site '{model.latent_at(int(adrift.argmax()))}' drifts without limit, so the "
            "data do not identify it and the posterior is improper. Give it a proper prior."
        )
    check_resolution(model, *_place(pooled, model))


def _place(trace: ChainDraws, model: TracedModel) -> tuple[np.ndarray, np.ndarray]:
    """Where some draws lie, and the typical size of the gradient there."""
    size = model.size
    return trace.positions[:, :size].mean(0), np.median(np.abs(trace.gradients[:, :size]), axis=0)
