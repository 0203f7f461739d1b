"""The fit to the data as they are: the posterior itself, and the start of every bag."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from numpyro_mgp.errors import ModelError, ReliabilityWarning
from numpyro_mgp.mcmc.chain import Chain, Trace
from numpyro_mgp.mcmc.diagnostics import autocorrelation_time, features, r_hat
from numpyro_mgp.mcmc.kernel import Settings, given_metric
from numpyro_mgp.mcmc.metric import Metric
from numpyro_mgp.model.density import Densities
from numpyro_mgp.model.start import check_precision, find_start
from numpyro_mgp.runtime import (
    Seed,
    as_key,
    concatenate,
    key_data,
    parallel_map,
)

NUM_CHAINS = 4
MAX_R_HAT = 1.05
CAREFUL = 0.95  # the target acceptance after divergences
_MIN_DRAWS = 200  # for each chain, below which the checks say little
_MAX_THINNING = 8
_NEGLIGIBLE = 10.0  # a mode this far below another in log mass holds no draws


@dataclass(frozen=True)
class Pilot:
    densities: Densities
    chains: list[Chain]
    traces: list[Trace]
    thinning: int = 1

    @property
    def watched(self) -> np.ndarray:
        return np.flatnonzero(self.densities.owners < 0)

    @property
    def features(self) -> np.ndarray:
        return np.stack([features(trace, self.watched) for trace in self.traces])

    @property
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

    def pooled(self) -> Trace:
        return concatenate(self.traces)


def run_pilot(
    seed: Seed,
    settings: Settings,
    densities: Densities,
    size: int,
    num_warmup: int,
    num_draws: int,
    progress_bar: bool | None,
    one_mode: bool = False,
) -> Pilot:
    """Sample from dispersed starts, and try harder while the checks fail.

    Positions are padded to ``size``. With ``one_mode``, chains that settle in
    different modes are moved to the heaviest.
    """
    num_draws = max(num_draws, _MIN_DRAWS)

    def sample(attempt: int, chains: list[Chain], warmup: int, thinning: int) -> Pilot:
        def one(index: int) -> tuple[Chain, Trace]:
            rng = seed[attempt, index].generator()
            return (
                chains[index]
                .warm_up(rng, warmup)
                .run(rng, num_draws, thinning=thinning)
            )

        results = parallel_map(one, range(NUM_CHAINS), "NUTS chains", progress_bar)
        return Pilot(
            densities, [r[0] for r in results], [r[1] for r in results], thinning
        )

    chains = [
        _first_chain(seed["start", i], settings, densities, size)
        for i in range(NUM_CHAINS)
    ]
    chains = parallel_map(
        lambda i: chains[i].warm_up(seed["approach", i].generator(), num_warmup // 4),
        range(NUM_CHAINS),
    )
    densities = densities.centred_at(chains[0].position[: densities.probe.model.size])
    density = densities()
    pilot = sample(
        0, [replace(c, density=density) for c in chains], num_warmup * 3 // 4, 1
    )
    for attempt in (1, 2, 3):
        _check_scales(pilot)
        chains, thinning = pilot.chains, pilot.thinning
        if not pilot.converged:
            masses = pilot.log_masses
            gap = 0 if one_mode and attempt > 1 else _NEGLIGIBLE
            best = chains[masses.argmax()]
            chains = [
                best if m < masses.max() - gap else c
                for c, m in zip(chains, masses, strict=True)
            ]
            slowness = round(thinning * autocorrelation_time(pilot.features) / 4)
            thinning = int(np.clip(slowness, thinning, _MAX_THINNING))
        careless = settings.adapt_step_size and chains[0].target_accept_prob < CAREFUL
        if careless and pilot.divergences > 0:
            chains = [replace(chain, target_accept_prob=CAREFUL) for chain in chains]
        elif pilot.converged:
            break
        pilot = sample(attempt, chains, num_warmup, thinning)
    _check_scales(pilot)
    if not pilot.converged:
        worst = r_hat(pilot.features)
        warnings.warn(
            f"The chains on the full data disagree (R-hat {worst.max():.2f}), so the "
            "posterior has several modes or mixes badly. Order the components of a "
            "mixture, use a non-centred form, or raise `num_warmup`.",
            ReliabilityWarning,
            stacklevel=2,
        )
    return pilot


def _first_chain(
    seed: Seed, settings: Settings, densities: Densities, size: int
) -> Chain:
    model, rng = densities.probe.model, seed.generator()
    if settings.init_strategy is None:
        position = find_start(model, rng)
    else:
        position = model.initial_position(settings.init_strategy, as_key(key_data(rng)))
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
    check_precision(model, positions.mean(0), np.median(np.abs(gradients), axis=0))
