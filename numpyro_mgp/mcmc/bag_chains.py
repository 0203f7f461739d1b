"""One bag's chain: it borrows the pilot's tuning, and warms up afresh if that will not do."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.jobs import Job
from numpyro_mgp.mcmc.chain import Chain, ChainDraws, run_together
from numpyro_mgp.mcmc.convergence import autocorrelation_time, features, r_hat
from numpyro_mgp.mcmc.kernel import Settings
from numpyro_mgp.mcmc.metric import Metric
from numpyro_mgp.mcmc.pilot import Pilot
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.structure.counted import within_weights
from numpyro_mgp.structure.density import Densities

MIN_BURN_IN = 15
_MIN_ACCEPTANCE = 0.5
_STEP_RATIO = 3.0  # a bag whose step size is further from the pilot's is unlike it
_OWN_WARMUP = 150
_AUDIT_DRAWS = 150

# What `tuning_from` gives, in the plain form that workers and checkpoints take.
Tuning: TypeAlias = dict[str, Tree]


class DensitySource(Protocol):
    """What the chains need of the sampler that runs them."""

    @property
    def settings(self) -> Settings: ...

    def densities(self, decentred: bool, bagged: bool) -> Densities: ...


class BagSchedule(NamedTuple):
    burn_in: int
    thinning: int
    shared: bool = True  # whether bags may keep the pilot's metric
    attempt: int = 0


def tuning_from(seed: Seed, pilot: Pilot) -> Tuning:
    """All that the bags and their audit need of the pilot, as values to send and save."""
    # Chains that disagree may have switched labels, so bags then start from one.
    best = pilot.heaviest
    trace = pilot.pooled() if pilot.converged else pilot.traces[best]
    template = pilot.chains[best].adapted_to(trace)
    template = template.run(seed.generator(), 1, burn_in=60)[0]
    # The gradient's variance is the curvature with all other coordinates fixed.
    curvature = trace.gradients[:, : len(pilot.densities.owners)].var(0)
    parameters = pilot.features[..., :-1]
    return {
        "metric": template.metric._asdict(),
        "step_size": template.step_size,
        "target_accept_prob": template.target_accept_prob,
        "starts": trace.positions,
        "conditional_scale": np.where(curvature > 0, curvature, 1) ** -0.5,
        "reference": pilot.densities.reference,
        "converged": pilot.converged,
        "time": pilot.autocorrelation_time,
        "parameter_time": pilot.thinning * autocorrelation_time(parameters),
        "mean": parameters.mean((0, 1)),
        "sd": parameters.std((0, 1)),
    }


@dataclass(frozen=True)
class BagChains:
    densities: Densities
    bags: Bags
    template: Chain
    starts: np.ndarray
    conditional_scale: np.ndarray
    num_draws: int
    schedule: BagSchedule
    seed: Seed
    width: int  # the bags that advance in one compiled call

    @classmethod
    def create(cls, sampler: DensitySource, job: Job, context: Tree) -> "BagChains":
        assert job.bags is not None
        tuning, schedule = context["tuning"], BagSchedule(**context["schedule"])
        metric = Metric(**tuning["metric"])
        densities = sampler.densities(tuning["decentred"], True).centred_at(tuning["reference"])
        step = tuning["step_size"], tuning["target_accept_prob"]
        template = Chain(sampler.settings, densities(), metric, metric.centre, *step)
        borrowed = template, tuning["starts"], tuning["conditional_scale"]
        seed = job.seed["bags", schedule.attempt]
        return cls(densities, job.bags, *borrowed, job.num_draws, schedule, seed, context["width"])

    def fit(self, members: list[int]) -> list[dict[str, Tree]]:
        """Each bag's draws, and the features of its first draw and of a spare last one."""
        counts = [self.bags[bag] for bag in members]
        rngs = [self.seed[bag].generator() for bag in members]
        fits = []
        for rng, own, (chain, trace, readapted) in zip(
            rngs, counts, self._run(rngs, counts), strict=True
        ):
            stats = {name: values[:-1] for name, values in trace.stats.items()}
            fits.append(
                {
                    "positions": self._on_model_scale(rng, own, trace.positions[:-1]),
                    "stats": stats | {"readapted": np.full(self.num_draws, readapted)},
                    "features": features(trace, self._watched(own))[[0, -1]],
                    "step_size": chain.step_size,
                }
            )
        return fits

    def audit(self, bag: int) -> dict[str, float]:
        """Run a bag's chain again and continue it, beside one tuned from a distant start."""
        rng, counts = self.seed[bag].generator(), self.bags[bag]
        ((chain, _, _),) = self._run([rng], [counts])
        fresh = self._chain(rng, counts, spread=2).warm_up(rng, _OWN_WARMUP)
        length, watched = max(_AUDIT_DRAWS, 5 * self.schedule.burn_in), self._watched(counts)
        draws = np.stack([features(c.run(rng, length)[1], watched) for c in (chain, fresh)])
        return {"time": autocorrelation_time(draws), "r_hat": float(r_hat(draws).max())}

    def _run(
        self, rngs: list[np.random.Generator], counts: list[np.ndarray]
    ) -> list[tuple[Chain, ChainDraws, bool]]:
        schedule, chains = self.schedule, list(map(self._chain, rngs, counts))
        draw: dict[str, Any] = {"num_draws": self.num_draws + 1, "thinning": schedule.thinning}
        sizes = np.array([len(chain.position) for chain in chains])
        tried: dict[int, tuple[Chain, ChainDraws]] = {}
        for size in np.unique(sizes) if schedule.shared else ():
            alike = np.flatnonzero(sizes == size).tolist()
            own: Any = ([x[i] for i in alike] for x in (chains, rngs))
            runs = run_together(*own, burn_in=schedule.burn_in, width=self.width, **draw)
            tried.update(zip(alike, runs, strict=True))
        results = []
        for i, (chain, rng) in enumerate(zip(chains, rngs, strict=True)):
            if i in tried:
                chain, trace = tried[i]
                if not self._failed(chain, trace):
                    results.append((chain, trace, False))
                    continue
                if trace.stats["diverging"].any():
                    chain = replace(chain, target_accept_prob=(3 + chain.target_accept_prob) / 4)
            chain = chain.warm_up(rng, max(_OWN_WARMUP, 2 * schedule.burn_in))
            results.append((*chain.run(rng, **draw), True))
        return results

    def _chain(self, rng: np.random.Generator, counts: np.ndarray, spread: float = 1) -> Chain:
        """A chain on one bag, started at a pilot draw moved ``spread`` times as far out."""
        densities = self.densities
        origin = np.repeat(np.arange(len(densities.owners)), densities.copies(counts))
        size = max(len(self.template.position), len(origin))
        metric = self.template.metric.take(origin, size)
        position = metric.centre.copy()
        position[: len(origin)] += spread * (
            rng.choice(self.starts)[origin] - position[: len(origin)]
        )
        return replace(self.template, density=densities(counts), metric=metric, position=position)

    def _watched(self, counts: np.ndarray) -> np.ndarray:
        """Where the global parameters lie in a bag's position."""
        copies = self.densities.copies(counts)
        return (np.cumsum(copies) - copies)[self.densities.owners < 0]

    def _failed(self, chain: Chain, trace: ChainDraws) -> bool:
        ratio, stats = chain.step_size / self.template.step_size, trace.stats
        return bool(
            not 1 / _STEP_RATIO < ratio < _STEP_RATIO
            or not stats["acceptance_rate"].mean() > _MIN_ACCEPTANCE
            or stats["diverging"].any()
        )

    def _on_model_scale(
        self, rng: np.random.Generator, counts: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        """One value for each parameter, where a bag has none or several of a local one.

        Given each draw of the global parameters, a local latent is drawn from its posterior
        under a bootstrap of its own unit's data, so that its interval is bagged too.
        """
        densities = self.densities
        size, is_local = len(densities.owners), densities.owners >= 0
        if not densities.layered or densities.structure is None:
            return positions
        copies = densities.copies(counts)
        values = positions[:, np.minimum(np.cumsum(copies) - copies, positions.shape[1] - 1)]
        padding = (0, len(self.template.position) - size)
        scale = np.pad(is_local * self.conditional_scale, padding)
        density = densities(within=within_weights(densities.structure, rng))
        chain = replace(self.template, density=density, step_size=0.5)
        current = np.where(copies > 0, values[0], rng.choice(self.starts)[:size])
        burn_in = self.schedule.burn_in
        for row in values:
            centre = np.pad(np.where(is_local, current, row), padding)
            chain = replace(chain, metric=Metric.diagonal(centre, scale), position=centre)
            chain, _ = chain.run(rng, 1, burn_in=burn_in)
            current, burn_in = chain.position[:size], MIN_BURN_IN // 2
            row[is_local] = current[is_local]
        return values
