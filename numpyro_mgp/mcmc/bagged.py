"""BayesBag: short chains that borrow the pilot's tuning, checked and redone as needed."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from numpyro_mgp.bags import Bags
from numpyro_mgp.errors import ModelError, warn
from numpyro_mgp.mcmc.chain import Chain, Trace
from numpyro_mgp.mcmc.diagnostics import autocorrelation_time, drift, features, r_hat
from numpyro_mgp.mcmc.metric import Metric
from numpyro_mgp.mcmc.pilot import Pilot
from numpyro_mgp.runtime import Seed, concatenate, parallel_map

_MIN_BURN_IN, _MAX_BURN_IN = 15, 400
_MIN_ACCEPTANCE = 0.5
_STEP_RATIO = 3.0  # a bag whose step size is further from the pilot's is unlike it
_OWN_WARMUP = 150
_AUDIT_DRAWS = 150
_AUDIT_R_HAT = 1.2  # two short chains that agree reach 1.1 by chance
_MAX_DRIFT = 4.0
_MAX_THINNING = 10
_NUM_ROUNDS = 3


class Schedule(NamedTuple):
    burn_in: int
    thinning: int
    shared: bool = True  # whether bags may keep the pilot's metric


class Fit(NamedTuple):
    """One bag's draws, with a spare one at the end for the drift test."""

    step_size: float
    position: np.ndarray  # where its chain stopped
    metric: Metric | None  # its own, if the pilot's would not do
    features: np.ndarray  # of its first and its spare draw
    positions: np.ndarray
    stats: dict[str, np.ndarray]


@dataclass(frozen=True)
class _Sampler:
    pilot: Pilot
    bags: Bags
    template: Chain
    starts: np.ndarray
    conditional_scale: np.ndarray
    num_draws: int

    def chain(self, rng: np.random.Generator, index: int, spread: float = 1) -> Chain:
        """A chain on one bag, started at a pilot draw moved ``spread`` times as far out."""
        counts, densities = self.bags[index], self.pilot.densities
        origin = np.repeat(np.arange(len(densities.owners)), densities.copies(counts))
        size = max(len(self.template.position), len(origin))
        metric = self.template.metric.take(origin, size)
        position = metric.centre.copy()
        position[: len(origin)] += spread * (
            rng.choice(self.starts)[origin] - position[: len(origin)]
        )
        return replace(self.template, density=densities(counts), metric=metric, position=position)

    def watched(self, index: int) -> np.ndarray:
        """Where the global parameters lie in a bag's position."""
        densities = self.pilot.densities
        copies = densities.copies(self.bags[index] if densities.layered else None)
        return (np.cumsum(copies) - copies)[self.pilot.watched]

    def fit(self, seed: Seed, schedule: Schedule, index: int) -> Fit:
        rng = seed[index].generator()
        chain = self.chain(rng, index)
        draw: dict[str, Any] = {"num_draws": self.num_draws + 1, "thinning": schedule.thinning}
        readapt = not schedule.shared
        if schedule.shared:
            chain, trace = chain.run(rng, burn_in=schedule.burn_in, **draw)
            readapt = self._failed(chain, trace)
            if trace.stats["diverging"].any():
                chain = replace(chain, target_accept_prob=(3 + chain.target_accept_prob) / 4)
        if readapt:
            chain = chain.warm_up(rng, max(_OWN_WARMUP, 2 * schedule.burn_in))
            chain, trace = chain.run(rng, **draw)
        ends = features(trace, self.watched(index))[[0, -1]]
        stats = {name: values[:-1] for name, values in trace.stats.items()}
        stats["readapted"] = np.full(self.num_draws, readapt)
        positions = self._on_model_scale(rng, index, trace.positions[:-1], schedule)
        metric = chain.metric if readapt else None
        return Fit(chain.step_size, chain.position, metric, ends, positions, stats)

    def _failed(self, chain: Chain, trace: Trace) -> bool:
        ratio, stats = chain.step_size / self.template.step_size, trace.stats
        return bool(
            not 1 / _STEP_RATIO < ratio < _STEP_RATIO
            or not stats["acceptance_rate"].mean() > _MIN_ACCEPTANCE
            or stats["diverging"].any()
        )

    def _on_model_scale(
        self, rng: np.random.Generator, index: int, positions: np.ndarray, schedule: Schedule
    ) -> np.ndarray:
        """One value for each parameter, where a bag has none or several of a local one.

        A unit that was drawn reports its first copy. One that was not gets a draw
        from the same law: given its own data and this draw of the global parameters.
        """
        densities = self.pilot.densities
        size = len(densities.owners)
        if not densities.layered:
            return positions
        copies = densities.copies(self.bags[index])
        absent = copies == 0
        values = positions[:, np.minimum(np.cumsum(copies) - copies, positions.shape[1] - 1)]
        padding = (0, len(self.template.position) - size)
        scale = np.pad(absent * self.conditional_scale, padding)
        chain = replace(self.template, step_size=0.5)
        current, burn_in = rng.choice(self.starts)[:size], schedule.burn_in
        for row in values if absent.any() else ():
            centre = np.pad(np.where(absent, current, row), padding)
            chain = replace(chain, metric=Metric.diagonal(centre, scale), position=centre)
            chain, _ = chain.run(rng, 1, burn_in=burn_in)
            current, burn_in = chain.position[:size], _MIN_BURN_IN // 2
            row[absent] = current[absent]
        return values

    def audit(
        self, seed: Seed, schedule: Schedule, fits: list[Fit], index: int
    ) -> tuple[float, float]:
        """Continue a bag's chain, beside one tuned afresh from a distant start."""
        rng, fit = seed[index].generator(), fits[index]
        chain = self.chain(rng, index)
        chain = replace(chain, position=fit.position, step_size=fit.step_size)
        chain = replace(chain, metric=fit.metric or chain.metric)
        fresh = self.chain(rng, index, spread=2).warm_up(rng, _OWN_WARMUP)
        length, watched = max(_AUDIT_DRAWS, 5 * schedule.burn_in), self.watched(index)
        draws = np.stack([features(c.run(rng, length)[1], watched) for c in (chain, fresh)])
        return autocorrelation_time(draws), float(r_hat(draws).max())


def sample_bags(
    seed: Seed,
    pilot: Pilot,
    bags: Bags,
    num_draws: int,
    burn_in: int | None,
    progress_bar: bool | None,
) -> tuple[np.ndarray, dict[str, np.ndarray], dict[str, Any]]:
    """Positions and statistics for every bag's draws in turn, and the audit's findings."""
    sampler = _from_pilot(seed["tune"], pilot, bags, num_draws)
    schedule = safe = _schedule(pilot, pilot.autocorrelation_time)
    if burn_in is not None:
        schedule = safe._replace(burn_in=burn_in)
    for attempt in range(_NUM_ROUNDS):
        fit = partial(sampler.fit, seed["bags", attempt], schedule)
        fits = parallel_map(fit, range(bags.count), "Bags", progress_bar)
        first, last = np.stack([fit.features for fit in fits], axis=1)
        audited = _extremes(fits, last, pilot)
        audit = partial(sampler.audit, seed["audit", attempt], schedule, fits)
        time, disagreement = np.max(parallel_map(audit, audited), axis=0)
        drifting = drift(*map(partial(_with_distance, pilot), (first, last)))
        # Two autocorrelation times leave about 2% of the start's pull.
        too_short = schedule.shared and schedule.burn_in < 2 * time
        passed = not too_short and drifting < _MAX_DRIFT and disagreement < _AUDIT_R_HAT
        if passed or not schedule.shared or attempt == _NUM_ROUNDS - 1:
            break
        longer = _schedule(pilot, max(time, safe.burn_in / 5, 2 * schedule.burn_in / 5))
        schedule = longer._replace(shared=attempt < _NUM_ROUNDS - 2)

    positions = concatenate([fit.positions for fit in fits])
    stats = concatenate([fit.stats for fit in fits])
    stats["audited"] = np.repeat(np.isin(np.arange(bags.count), audited), num_draws)
    _check_moved(stats, num_draws)
    if not passed:
        warn(
            "Long chains on the most extreme bags disagree with the short ones, even with "
            f"each bag tuned on its own (R-hat {disagreement:.2f}, drift {drifting:.1f}). "
            "Those posteriors have several modes or mix badly: reparameterise the model."
        )
    attrs = {
        "burn_in": schedule.burn_in,
        "thinning": schedule.thinning,
        "audit_rounds": attempt + 1,
        "audit_passed": int(passed),
        "audit_r_hat": disagreement,
        "audit_autocorrelation_time": time,
        "audit_drift": drifting,
    }
    return positions, stats, attrs


def _schedule(pilot: Pilot, time: float) -> Schedule:
    """``time`` is an autocorrelation time. The log density's is often the longest."""
    burn_in = np.clip(round(5 * time), _MIN_BURN_IN, _MAX_BURN_IN)
    # A bag's few draws show its variance only if its parameters barely remember the last.
    thinning = max(
        time // 2, round(pilot.thinning * autocorrelation_time(pilot.features[..., :-1]))
    )
    return Schedule(int(burn_in), int(np.clip(thinning, 1, _MAX_THINNING)))


def _from_pilot(seed: Seed, pilot: Pilot, bags: Bags, num_draws: int) -> _Sampler:
    # Chains that disagree may have switched labels, so bags then start from one.
    best = pilot.heaviest
    trace = pilot.pooled() if pilot.converged else pilot.traces[best]
    template = pilot.chains[best].adapted_to(trace)
    template = template.run(seed.generator(), 1, burn_in=60)[0]
    # The gradient's variance is the curvature with all other coordinates fixed.
    curvature = trace.gradients[:, : len(pilot.densities.owners)].var(0)
    scale = np.where(curvature > 0, curvature, 1) ** -0.5
    return _Sampler(pilot, bags, template, trace.positions, scale, num_draws)


def _with_distance(pilot: Pilot, draws: np.ndarray) -> np.ndarray:
    """Features, and their distance from the pilot, which grows while a chain leaves it."""
    reference = np.concatenate(pilot.features)[:, :-1]
    scaled = (draws[:, :-1] - reference.mean(0)) / reference.std(0)
    return np.column_stack([draws, np.sum(scaled**2, axis=1)])


def _extremes(fits: list[Fit], last: np.ndarray, pilot: Pilot) -> list[int]:
    """The bags least like the pilot, of those that kept its metric if any did."""
    shared = np.array([fit.metric is None for fit in fits])
    candidates = np.flatnonzero(shared if shared.any() else ~shared)
    steps = np.array([fit.step_size for fit in fits])
    effort = np.array([fit.stats["n_steps"].mean() for fit in fits])
    scores = _with_distance(pilot, last)[:, -1], steps, -steps, effort
    return sorted({int(candidates[score[candidates].argmax()]) for score in scores})


def _check_moved(stats: dict[str, np.ndarray], num_draws: int) -> None:
    lp, acceptance = (stats[k].reshape(-1, num_draws).mean(1) for k in ("lp", "acceptance_rate"))
    stuck = np.flatnonzero(~np.isfinite(lp) | ~(acceptance > 0.01))
    if not np.isfinite(lp).all() or len(stuck) > 0.05 * len(lp):
        raise ModelError(
            f"The sampler is stuck in bags {stuck[:5].tolist()}, even "
            "after tuning for each. Their posteriors may be improper: use proper priors, "
            'or `weights="dirichlet"`, which keeps every row in every bag.'
        )
