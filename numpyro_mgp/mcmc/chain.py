"""One Markov chain as a value, and its warm-up."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from numpyro_mgp.compute.batching import padded, stack
from numpyro_mgp.compute.runtime import call_compiled, float_dtype
from numpyro_mgp.compute.seeds import key_data
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.mcmc.kernel import (
    BUFFER,
    STATS,
    AnyDensity,
    Segment,
    Settings,
    batched_transitions,
    transitions,
)
from numpyro_mgp.mcmc.metric import Metric, estimate_metric
from numpyro_mgp.structure.density import offset

# Shares of the warm-up, each followed by a new metric. The rest tunes the step size.
_WINDOWS = (0.025, 0.025, 0.04, 0.06, 0.09, 0.15, 0.21, 0.3)
_EARLY_WINDOWS = 3
_MAX_EXTRA_WINDOWS = 20


class ChainDraws(NamedTuple):
    positions: np.ndarray
    gradients: np.ndarray
    stats: dict[str, np.ndarray]


@dataclass(frozen=True)
class Chain:
    settings: Settings
    density: AnyDensity
    metric: Metric
    position: np.ndarray
    step_size: float
    target_accept_prob: float

    def run(
        self, rng: np.random.Generator, num_draws: int, **options: Any
    ) -> tuple["Chain", ChainDraws]:
        return run_together([self], [rng], num_draws, **options)[0]

    def adapted_to(self, trace: ChainDraws) -> "Chain":
        if not self.settings.adapt_mass_matrix:
            return self
        return replace(self, metric=estimate_metric(trace.positions, trace.gradients, self.metric))

    def warm_up(self, rng: np.random.Generator, num_warmup: int) -> "Chain":
        """Adapt the metric and the step size, for longer if the chain is still climbing."""
        chain, extra = self, _MAX_EXTRA_WINDOWS
        for window, share in enumerate(_WINDOWS):
            length, early = max(round(share * num_warmup), 6), window < _EARLY_WINDOWS
            while True:
                chain, trace = chain.run(rng, length, burn_in=3, tune=True, early=early)
                chain = chain.adapted_to(trace)
                if window < _EARLY_WINDOWS or not extra or not _is_unsettled(trace):
                    break
                extra -= 1
        burn_in = max(round((1 - sum(_WINDOWS)) * num_warmup), 20)
        return chain.run(rng, 1, burn_in=burn_in)[0]


def run_together(
    chains: list[Chain],
    rngs: list[np.random.Generator],
    num_draws: int,
    *,
    burn_in: int = 0,
    thinning: int = 1,
    tune: bool = False,
    early: bool = False,
    width: int = 1,
) -> list[tuple[Chain, ChainDraws]]:
    """Draw after a burn-in that tunes the step size. ``tune`` goes on tuning it.

    Up to ``width`` chains, with positions of one size, advance in one compiled call.
    """
    dtype, size, settings = float_dtype(), len(chains[0].position), chains[0].settings
    metrics = [Metric(*(part.astype(dtype) for part in chain.metric)) for chain in chains]
    zs = [m.whiten(c.position).astype(dtype) for m, c in zip(metrics, chains, strict=True)]
    step_sizes, parts = [chain.step_size for chain in chains], []
    for done in range(0, num_draws, BUFFER):
        count, skip = min(BUFFER, num_draws - done), 0 if done else burn_in
        adapt = (skip + tune * count * thinning) * settings.adapt_step_size
        plans = [
            np.array(
                Segment(adapt, skip, count, thinning, early, c.target_accept_prob, step), dtype
            )
            for c, step in zip(chains, step_sizes, strict=True)
        ]
        inputs = list(zip(metrics, zs, map(key_data, rngs), plans, strict=True))
        rows, tuned = _advance(chains, inputs, width)
        parts.append(rows[:, :count])
        zs, step_sizes = list(rows[:, count - 1, :size]), tuned.tolist()
    return list(map(_finish, chains, metrics, np.concatenate(parts, 1, dtype=float), step_sizes))


def _advance(chains: list[Chain], inputs: list[Tree], width: int) -> list[np.ndarray]:
    settings, density = chains[0].settings, chains[0].density
    if width == 1:
        return [x[None] for x in call_compiled(transitions, settings, density, *inputs[0])]
    own: list[Tree] = [{name: getattr(c.density, name) for name in density.BY_BAG} for c in chains]
    batches = stack(padded(own, width)), *stack(padded(inputs, width))
    blank: Tree = dict.fromkeys(density.BY_BAG)
    shared = replace(density, **blank)
    results = call_compiled(batched_transitions, settings, shared, *batches)
    return [x[: len(chains)] for x in results]


def _finish(
    chain: Chain, metric: Metric, rows: np.ndarray, step: float
) -> tuple[Chain, ChainDraws]:
    size = len(chain.position)
    zs, gradients, stats = np.split(rows, [size, 2 * size], 1)
    named, shift = dict(zip(STATS, stats.T, strict=True)), offset(chain.density)
    named["lp"], named["energy"] = named["lp"] + shift, named["energy"] - shift
    named["step_size"] = np.full(len(rows), step)
    trace = ChainDraws(metric.position(zs), metric.gradient(gradients), named)
    return replace(chain, position=trace.positions[-1], step_size=step), trace


def _is_unsettled(trace: ChainDraws) -> bool:
    """Whether the log density rose by more than a stationary chain's would."""
    lp, size = trace.stats["lp"], trace.positions.shape[1]
    third = len(lp) // 3
    climbing = lp[-third:].mean() - lp[:third].mean() > 5 + 3 * np.sqrt(size)
    return bool(climbing or trace.stats["acceptance_rate"].mean() < 0.3)
