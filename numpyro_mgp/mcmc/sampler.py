"""The posterior of a model by NUTS, for the data as they are or for their bags."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numpyro_mgp.bags import Bags
from numpyro_mgp.draws import Draws
from numpyro_mgp.errors import DataError, ModelError, check_memory, warn
from numpyro_mgp.mcmc.bagged import sample_bags
from numpyro_mgp.mcmc.kernel import Settings
from numpyro_mgp.mcmc.pilot import NUM_CHAINS, Pilot, PilotRun
from numpyro_mgp.model.centring import Decentred, decentre
from numpyro_mgp.model.density import Densities
from numpyro_mgp.model.rows import find_rows
from numpyro_mgp.model.sampler import ModelSampler, Simulated
from numpyro_mgp.runtime import Seed, concatenate, parallel_map
from numpyro_mgp.urn import draw_rows

_PILOT_DRAWS = 250
_DIFFICULT = 6.0  # an easy posterior has an autocorrelation time near 3
_MAX_DIVERGENT = 0.01  # of transitions


@dataclass(frozen=True)
class NutsSampler(ModelSampler):
    settings: Settings
    num_warmup: int
    burn_in: int | None

    def sample(self, seed: Seed, bags: Bags | None, num_draws: int) -> Draws:
        positions, stats, attrs = self.positions(seed, bags, num_draws)
        simulated = self._simulated(seed["rows"], bags, num_draws)
        return self.report(seed["report"], bags, positions, stats, attrs, simulated)

    def positions(self, seed: Seed, bags: Bags | None, num_draws: int) -> tuple[Any, Any, Any]:
        """The draws on the unconstrained scale, their statistics and the run's attributes."""
        self.check_size(num_draws * (bags.count if bags else 1))
        progress_bar = self.request.progress_bar
        pilot, decentred = self._pilot(seed["pilot"], bags, num_draws)
        attrs: dict[str, Any]
        if bags:
            positions, stats, attrs = sample_bags(
                seed, pilot, bags, num_draws, self.burn_in, progress_bar
            )
        else:
            shares = map(len, np.array_split(np.arange(num_draws), NUM_CHAINS))
            kept = [
                (trace.positions[:share], {k: x[:share] for k, x in trace.stats.items()})
                for trace, share in zip(pilot.traces, shares, strict=True)
            ]
            (positions, stats), attrs = concatenate(kept), {"thinning": pilot.thinning}
        if decentred:
            positions = decentred.recentre(positions)
            attrs["decentred"] = ", ".join(decentred.sites)
        divergent = stats["diverging"].mean() / attrs["thinning"]
        if divergent > _MAX_DIVERGENT:
            warn(
                f"{divergent:.0%} of the transitions diverged, even with smaller steps, so "
                "the tails may be wrong. Use a non-centred form or tighter priors."
            )
        stats |= {"diverging": stats["diverging"] > 0, "n_steps": stats["n_steps"].astype(int)}
        attrs["target_accept_prob"] = pilot.chains[0].target_accept_prob
        return positions, stats, attrs

    def _rates(self, bagged: bool) -> np.ndarray | float:
        """The learning rate of each term: the data's, or 1 for a prior."""
        request = self.request
        if request.learning_rate == 1:
            return 1.0
        if bagged and (local := self.structure.local_sites):
            raise ModelError(
                f"Sites {local} have values for each unit, so a learning rate cannot be bagged "
                "with them. Use `Bayes`."
            )
        if request.log_likelihood and not bagged:
            raise DataError("LOO needs an ordinary posterior, so leave out `log_likelihood`.")
        is_data = find_rows(self.probe, request.data_sites).of_term >= 0
        return np.where(is_data, request.learning_rate, 1)

    def _pilot(
        self, seed: Seed, bags: Bags | None, num_draws: int
    ) -> tuple[Pilot, Decentred | None]:
        """The full-data fit, in the model's non-centred form if that samples better."""
        settings, structure = self.settings, self.structure if bags else None
        draws = _PILOT_DRAWS if bags else -(-num_draws // NUM_CHAINS)
        run = PilotRun(seed, settings, self.num_warmup, draws, self.request.progress_bar)
        rates = self._rates(bags is not None)
        densities = Densities.create(self.probe, structure, rates)
        size = _position_size(densities, bags)
        pilot, chosen = run.start(densities, size), None
        # A start or a metric that the user gave belongs to the form that they wrote.
        free = settings.init_strategy is None and settings.adapt_mass_matrix
        if free and pilot.difficulty > _DIFFICULT and (decentred := decentre(self.probe)):
            other = run.start(Densities.create(decentred.probe, structure, rates), size)
            if other.difficulty < pilot.difficulty:
                pilot, chosen = other, decentred
        return run.refine(pilot, one_mode=bags is not None), chosen

    def _simulated(self, seed: Seed, bags: Bags | None, num_draws: int) -> Simulated | None:
        """The rows of a population that stops at the horizon."""
        horizon = self.request.horizon
        if self.request.tail or not self.request.functionals or horizon is None:
            return None
        every = bags or Bags(self.units, seed)
        check_memory(32 * every.count * num_draws * horizon, "The paths", "Shorten `horizon`.")

        def rows(bag: int) -> np.ndarray:
            return draw_rows(seed[bag].generator(), every.rows(bag), num_draws, horizon)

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
