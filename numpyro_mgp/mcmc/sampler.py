"""The posterior of a model by NUTS, for the data as they are or for their bags."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from numpyro_mgp.bags import Bags
from numpyro_mgp.draws import Draws
from numpyro_mgp.errors import ReliabilityWarning, check_memory
from numpyro_mgp.mcmc.bagged import sample_bags
from numpyro_mgp.mcmc.kernel import Settings
from numpyro_mgp.mcmc.pilot import NUM_CHAINS, run_pilot
from numpyro_mgp.model.density import Densities
from numpyro_mgp.model.sampler import ModelSampler, Simulated
from numpyro_mgp.runtime import Seed, concatenate, parallel_map
from numpyro_mgp.urn import draw_rows

_PILOT_DRAWS = 250
_MAX_DIVERGENT = 0.02  # of transitions


@dataclass(frozen=True)
class NutsSampler(ModelSampler):
    settings: Settings
    num_warmup: int
    burn_in: int | None

    def sample(self, seed: Seed, bags: Bags | None, num_draws: int) -> Draws:
        self.check_size(num_draws * (bags.count if bags else 1))
        progress_bar = self.request.progress_bar
        densities = Densities.create(self.probe, self.structure if bags else None)
        pilot = run_pilot(
            seed["pilot"],
            self.settings,
            densities,
            _position_size(densities, bags),
            self.num_warmup,
            _PILOT_DRAWS if bags else -(-num_draws // NUM_CHAINS),
            progress_bar,
            one_mode=bags is not None,
        )
        attrs: dict[str, Any]
        if bags:
            positions, stats, attrs = sample_bags(
                seed, pilot, bags, num_draws, self.burn_in, progress_bar
            )
        else:
            shares = map(len, np.array_split(np.arange(num_draws), NUM_CHAINS))
            kept = [
                (
                    trace.positions[:share],
                    {k: x[:share] for k, x in trace.stats.items()},
                )
                for trace, share in zip(pilot.traces, shares, strict=True)
            ]
            (positions, stats), attrs = concatenate(kept), {"thinning": pilot.thinning}
        divergent = stats["diverging"].mean() / attrs["thinning"]
        if divergent > _MAX_DIVERGENT:
            warnings.warn(
                f"{divergent:.0%} of the transitions diverged, even with smaller steps, so "
                "the tails may be wrong. Use a non-centred form or tighter priors.",
                ReliabilityWarning,
                stacklevel=2,
            )
        stats |= {
            "diverging": stats["diverging"] > 0,
            "n_steps": stats["n_steps"].astype(int),
        }
        attrs["target_accept_prob"] = pilot.chains[0].target_accept_prob
        simulated = self._simulated(seed["rows"], bags, num_draws)
        return self.report(seed["report"], bags, positions, stats, attrs, simulated)

    def _simulated(
        self, seed: Seed, bags: Bags | None, num_draws: int
    ) -> Simulated | None:
        """The rows of a population that stops at the horizon."""
        horizon = self.request.horizon
        if self.request.tail or not self.request.functionals or horizon is None:
            return None
        every = bags or Bags(self.units, seed)
        check_memory(
            32 * every.count * num_draws * horizon, "The paths", "Shorten `horizon`."
        )

        def rows(bag: int) -> np.ndarray:
            weights = self.units.to_rows(every[bag])
            return draw_rows(seed[bag].generator(), weights, num_draws, horizon)

        return Simulated(concatenate(parallel_map(rows, range(every.count))))


def _position_size(densities: Densities, bags: Bags | None) -> int:
    """Room for the local latents of nearly any bag, so that one program serves all."""
    owners = densities.owners
    if bags is None or not densities.layered:
        return len(owners)
    sizes = np.bincount(owners[owners >= 0], minlength=bags.units.count)
    picks = bags.size or bags.units.count
    likely = picks * sizes.mean() + 5 * np.sqrt(picks) * sizes.std() + sizes.max()
    return int((owners < 0).sum() + max(sizes.sum(), min(likely, picks * sizes.max())))
