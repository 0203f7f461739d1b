"""Where the paths of the data and of each bag start, and whether those starts can be trusted."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from numpyro_mgp.compute.batching import stack
from numpyro_mgp.compute.runtime import parallel_map
from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.engines.parametric.mode_finder import Mode, ModeFinder
from numpyro_mgp.engines.parametric.profiles import (
    TOLERANCE,
    Profiles,
    errors,
    pooled_errors,
    standard_deviations,
)
from numpyro_mgp.engines.parametric.score_steps import ScoreState
from numpyro_mgp.engines.runner import Starter
from numpyro_mgp.errors import ModelError, warn
from numpyro_mgp.fitting.modes import NEGLIGIBLE, heaviest_mode, warn_of_modes
from numpyro_mgp.jobs import Job
from numpyro_mgp.model.rounding import check_precision
from numpyro_mgp.model.start import find_start
from numpyro_mgp.model.traced import TracedModel
from numpyro_mgp.resampling.weights import Padded

REMEDY = "Use `PosteriorPredictive(model)` as the engine, or `bag(NUTS(model))`."
_NUM_STARTS = 6
# Outcomes simulated for an information that has no quadrature. The errors of
# separate bags average out, so each needs fewer.
_SIMULATIONS, _SIMULATIONS_PER_BAG = 2**19, 2**13
# A bag is taken to have the data's own shape, unless a parameter's SD has grown this much:
# it has then lost over half of its events, or come that much nearer to a boundary.
_GROWTH = 1.5
# A padded bag that holds none of a parameter's clusters has only to be wide, whatever its shape.
_PADDED_GROWTH = 4

# The full data's start, as plain values that can be sent and saved.
Centre: TypeAlias = Mapping[str, Tree]


@dataclass(frozen=True)
class Starts:
    model: TracedModel
    finder: ModeFinder
    strict: bool

    def centre(self, seed: Seed) -> Centre:
        ones = np.ones(self.finder.units.count)
        finder, mode = self._best_mode(seed, ones)
        profiles = self._profiles(finder, ones, mode.state)
        quantiles = profiles.quantiles(np.arange(self.model.size))
        self._check_shape(errors(quantiles), "", "")
        is_regular = errors(quantiles).max() <= TOLERANCE
        if (tilt := profiles.tilt() if is_regular else finder.tilt).any():
            mode = self._refined(finder.centred_at(mode.state.position, tilt), seed, ones, mode)
        position, root = mode.state
        found = {"position": position, "root": root, "decrement": float(mode.decrement)}
        return found | {"tilt": tilt, "quantiles": quantiles}

    def _best_mode(self, seed: Seed, ones: np.ndarray) -> tuple[ModeFinder, Mode]:
        model = self.model
        root = np.eye(model.size) / np.sqrt(len(ones))

        def search(index: int) -> tuple[Mode, bool]:
            # The starts do not depend on the key, so neither does the mode that is chosen.
            start = ScoreState(find_start(model, np.random.default_rng(index), slack=3), root)
            return self.finder.find([seed], [ones], [start], _SIMULATIONS_PER_BAG)[0]

        results = parallel_map(search, range(_NUM_STARTS))
        modes = [mode for mode, found in results if found] or [results[0][0]]
        heights = np.nan_to_num([mode.log_density for mode in modes])
        centres = np.nan_to_num([mode.state.position for mode in modes])
        best = modes[heaviest_mode(heights, centres)]
        finder = self.finder.centred_at(best.state.position)
        mode = self._refined(finder, seed, ones, best)
        precision = np.linalg.inv(mode.state.root.astype(float))
        distances = np.linalg.norm((centres - mode.state.position) @ precision.T, axis=1)
        if np.any((distances > 3) & (heights > heights.max() - NEGLIGIBLE / 2)):
            warn_of_modes()
        return finder, mode

    def _refined(self, finder: ModeFinder, seed: Seed, ones: np.ndarray, near: Mode) -> Mode:
        ((mode, found),) = finder.find([seed], [ones], [near.state], _SIMULATIONS)
        # Rounding can hide a mode, and then calls for float64 and not for a refusal.
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            slopes = np.linalg.norm(np.linalg.inv(mode.state.root.astype(float)), axis=0)
            check_precision(self.model, mode.state.position, slopes)
        if not found:
            raise self._no_mode(mode, "", "")
        # The Cholesky factor, so that draws do not depend on which start got here.
        upper = np.linalg.qr(mode.state.root.astype(float).T).R
        root = (upper.T * np.sign(np.diag(upper))).astype(mode.state.root.dtype)
        return mode._replace(state=mode.state._replace(root=root))

    def starter(self, job: Job, centre: Centre) -> Starter:
        first = ScoreState(centre["position"], centre["root"])
        if job.bags is None:
            return lambda _: ([first], {"decrement": np.array([centre["decrement"]])})
        finder = self.finder.centred_at(first.position, centre["tilt"])
        usual = standard_deviations(first)
        most = _PADDED_GROWTH if isinstance(job.bags.weighting, Padded) else np.inf

        def finish(mode: Mode, counts: np.ndarray, seed: Seed) -> tuple[ScoreState, Tree]:
            state, quantiles = mode.state, centre["quantiles"].copy()
            sds = standard_deviations(state)
            if len(grown := np.flatnonzero((sds > _GROWTH * usual) & (sds < most * usual))):
                quantiles[grown] = self._profiles(finder, counts, state).quantiles(grown)
            if finder.tilt.any():
                mean = self._profiles(finder, counts, state).mean(seed["mean"].generator())
                state = state._replace(position=mean)
            shape = {"modes": state.position, "sds": sds, "quantiles": quantiles}
            return state, {"decrement": mode.decrement, "shape": shape}

        def start(counts: Mapping[int, np.ndarray]) -> tuple[list[ScoreState], Tree]:
            seeds, tables = [job.seed["modes", bag] for bag in counts], list(counts.values())
            results = finder.find(seeds, tables, [first] * len(counts), _SIMULATIONS_PER_BAG)
            for bag, (mode, found) in zip(counts, results, strict=True):
                if not found:
                    raise self._no_mode(mode, f" in bag {bag}", ' Or try `weights="dirichlet"`.')
            finished = list(map(finish, (mode for mode, _ in results), tables, seeds))
            return [state for state, _ in finished], stack([report for _, report in finished])

        return start

    def check_bags(self, draws: np.ndarray, by_bag: Mapping[str, Tree]) -> None:
        """Given every bag's draws, and what the starter reported of it."""
        remedy = ' If resamples lose the events, try `weights="dirichlet"` or `strata=`.'
        self._check_shape(pooled_errors(draws, **by_bag["shape"]), " in some bags", remedy)

    def refuse(self, message: str) -> None:
        """For a start that exists, but would give a wrong interval."""
        if self.strict:
            raise ModelError(message)
        warn(message)

    def _profiles(self, finder: ModeFinder, counts: np.ndarray, state: ScoreState) -> Profiles:
        return Profiles(finder.log_posterior(counts), state, len(finder.units.of_row))

    def _check_shape(self, errors: np.ndarray, where: str, remedy: str) -> None:
        if errors.max() > TOLERANCE:
            self.refuse(
                f"The posterior of site '{self.model.latent_at(int(errors.argmax()))}' is too far "
                f"from Gaussian{where} for score steps, which would misplace its interval. Rare "
                "events, a value near a boundary or a parameter that the data barely identify "
                f"can cause this. {REMEDY}{remedy}"
            )

    def _no_mode(self, mode: Mode, where: str, remedy: str) -> ModelError:
        with np.errstate(all="ignore"):
            size = np.abs(mode.state.position) + standard_deviations(mode.state)
        name = self.model.latent_at(int(np.nan_to_num(size, nan=np.inf).argmax()))
        return ModelError(
            f"The posterior has no finite mode with a positive definite precision{where}; "
            f"site '{name}' is the least settled. It may be unidentified, separate the "
            f"data or be a scale that collapses. Give it a tighter prior. {REMEDY}{remedy}"
        )
