"""One Markov chain as a value, and its warm-up."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from numpyro_mgp.mcmc.kernel import BUFFER, STATS, Plan, Settings, transitions
from numpyro_mgp.mcmc.metric import Metric, estimate_metric
from numpyro_mgp.model.density import offset
from numpyro_mgp.runtime import call_compiled, concatenate, float_dtype, key_data

# Shares of the warm-up, each followed by a new metric. The rest tunes the step size.
_WINDOWS = (0.025, 0.025, 0.04, 0.06, 0.09, 0.15, 0.21, 0.3)
_EARLY_WINDOWS = 3
_MAX_EXTRA_WINDOWS = 20


class Trace(NamedTuple):
    positions: np.ndarray
    gradients: np.ndarray
    stats: dict[str, np.ndarray]


@dataclass(frozen=True)
class Chain:
    settings: Settings
    density: Any
    metric: Metric
    position: np.ndarray
    step_size: float
    target_accept_prob: float

    def run(
        self,
        rng: np.random.Generator,
        num_draws: int,
        *,
        burn_in: int = 0,
        thinning: int = 1,
        tune: bool = False,
        early: bool = False,
    ) -> tuple["Chain", Trace]:
        """Draw after a burn-in that tunes the step size. ``tune`` goes on tuning it."""
        dtype, size = float_dtype(), len(self.position)
        metric = Metric(*(part.astype(dtype) for part in self.metric))
        z, step_size = metric.whiten(self.position).astype(dtype), self.step_size
        parts = []
        for done in range(0, num_draws, BUFFER):
            count, skip = min(BUFFER, num_draws - done), 0 if done else burn_in
            adapt = (skip + tune * count * thinning) * self.settings.adapt_step_size
            plan = Plan(adapt, skip, count, thinning, early, self.target_accept_prob, step_size)
            rows, tuned = call_compiled(
                transitions,
                self.settings,
                self.density,
                metric,
                z,
                key_data(rng),
                np.array(plan, dtype),
            )
            parts.append(rows[:count])
            z, step_size = parts[-1][-1, :size], float(tuned)
        zs, gradients, stats = np.split(concatenate(parts).astype(float), [size, 2 * size], 1)
        named = dict(zip(STATS, stats.T, strict=True))
        shift = offset(self.density)
        named["lp"], named["energy"] = named["lp"] + shift, named["energy"] - shift
        named["step_size"] = np.full(num_draws, step_size)
        trace = Trace(metric.position(zs), metric.gradient(gradients), named)
        return replace(self, position=trace.positions[-1], step_size=step_size), trace

    def adapted_to(self, trace: Trace) -> "Chain":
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


def _is_unsettled(trace: Trace) -> bool:
    """Whether the log density rose by more than a stationary chain's would."""
    lp, size = trace.stats["lp"], trace.positions.shape[1]
    third = len(lp) // 3
    climbing = lp[-third:].mean() - lp[:third].mean() > 5 + 3 * np.sqrt(size)
    return bool(climbing or trace.stats["acceptance_rate"].mean() < 0.3)
