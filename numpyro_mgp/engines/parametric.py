"""The engine that a model's own likelihood defines, with no MCMC."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from numpyro_mgp.bags import Bags
from numpyro_mgp.draws import Draws, Request
from numpyro_mgp.engines.mode import Mode, improve
from numpyro_mgp.engines.paths import check_paths, path, run_paths
from numpyro_mgp.engines.score_steps import ScoreSteps, State
from numpyro_mgp.errors import ModelError, check_memory
from numpyro_mgp.model.density import Densities
from numpyro_mgp.model.inputs import Call
from numpyro_mgp.model.likelihood import BATCH, Outcome, read_outcomes
from numpyro_mgp.model.sampler import ModelSampler, Simulated
from numpyro_mgp.model.start import check_precision, find_start, read_model
from numpyro_mgp.runtime import Seed, float_dtype, key_data, parallel_map

_REMEDY = "Use `PosteriorPredictive(model)` as the engine, or `bag(NUTS(model))`."
_HORIZON = 100
_NUM_STARTS = 4
_MAX_ROUNDS = 30
_TOLERANCE = 0.002  # a squared distance from the mode, in posterior SDs
# Outcomes simulated for an information that has no quadrature. The errors of
# separate bags average out, so each needs fewer.
_SIMULATIONS, _SIMULATIONS_PER_BAG = 2**19, 2**13


@dataclass(frozen=True)
class Parametric:
    """Predictive resampling by score steps, derived from a NumPyro model.

    A path starts at the posterior mode on the unconstrained scale, with precision
    P = expected Fisher information + prior curvature. Each step draws a row and an
    outcome from the model, moves along that outcome's score and adds the row's
    information to P. The tail is Gaussian.
    """

    model: Callable[..., Any]

    def bind(self, request: Request, args: Any, kwargs: Any) -> "ParametricSampler":
        return ParametricSampler(read_model(Call(self.model, args, kwargs)), request)


@partial(jax.jit, static_argnames="tail")
def _paths(
    steps: ScoreSteps, index: Any, states: State, keys: Any, rows: Any, tail: bool
) -> Any:
    return jax.vmap(partial(path, steps, index, tail=tail))(states, keys, rows)


@dataclass(frozen=True)
class ParametricSampler(ModelSampler):
    @property
    def horizon(self) -> int:
        return _HORIZON if self.request.horizon is None else self.request.horizon

    @cached_property
    def outcomes(self) -> dict[str, Outcome]:
        structure, model = self.structure, self.probe.model
        if latent := structure.local_sites or structure.random_effects:
            raise ModelError(
                f"Sites {latent} have values for each row or group, and a new one would "
                f"need values of its own, which score steps cannot give. {_REMEDY}"
            )
        outcomes = read_outcomes(structure, _REMEDY)
        idle = ~self.probe.moving(structure.rows.of_term >= 0)
        for name in model.names("latent"):
            own = model.mask_of([name])
            if (
                idle[own].all()
                and self.probe.moved_by(~own)[self.probe.slices[name]].any()
            ):
                raise ModelError(
                    f"Site '{name}' is a prediction, not a parameter of the data, and would "
                    f"distort the mode. Remove it, or mask missing outcomes. {_REMEDY}"
                )
        if not outcomes:
            raise ModelError(
                "No data site depends on a latent site. Check the likelihood."
            )
        return outcomes

    def simulated_shapes(self) -> tuple[Any, Any]:
        def outcomes(site: Outcome) -> jax.ShapeDtypeStruct:
            cells, one = site.table.shapes[1].shape[1], site.draw.shapes
            return jax.ShapeDtypeStruct((self.horizon, cells, *one.shape), one.dtype)

        rows = jax.ShapeDtypeStruct((self.horizon,), np.int32)
        return rows, {name: outcomes(site) for name, site in self.outcomes.items()}

    def sample(self, seed: Seed, bags: Bags | None, num_draws: int) -> Draws:
        request, model, outcomes = self.request, self.probe.model, self.outcomes
        every, kept = bags or Bags(self.units, seed), bool(request.functionals)
        check_paths(
            every, num_draws, self.horizon, model.size**2, kept or not request.tail
        )
        free = sum(
            s.table.shapes[1].size * s.score.shapes.size for s in outcomes.values()
        )
        check_memory(16 * free * model.size, "The Fisher information", _REMEDY)
        self.check_size(every.count * num_draws)

        densities, centre = self._full_mode(seed["mode"])

        def bag_mode(bag: int) -> Mode:
            rng = seed["modes", bag].generator()
            mode, found = self._find(
                rng, densities, every[bag], centre.state, _SIMULATIONS_PER_BAG
            )
            if not found:
                raise self._no_mode(
                    mode, f" in bag {bag}", ' Or try `weights="dirichlet"`.'
                )
            return mode

        modes = [centre]
        if bags:
            modes = parallel_map(
                bag_mode, range(bags.count), "Bags", request.progress_bar
            )

        index = jax.device_put(np.arange(self.structure.rows.count, dtype=np.int32))

        def paths(states: State, keys: np.ndarray, rows: np.ndarray) -> Any:
            steps = ScoreSteps(outcomes)
            positions, drawn = _paths(steps, index, states, keys, rows, request.tail)
            return positions, Simulated(rows, drawn and drawn[0]) if kept else None

        states = [mode.state for mode in modes]
        positions, simulated = run_paths(
            seed["paths"],
            paths,
            states,
            every,
            num_draws,
            self.horizon,
            request.progress_bar,
        )
        if not np.isfinite(positions).all():
            name = model.latent_at(int(np.isfinite(positions).all(0).argmin()))
            raise ModelError(
                f"Some paths took site '{name}' to infinity, as the data say too little "
                f"about it. Give it a tighter prior. {_REMEDY}"
            )
        gaps = np.repeat([np.sqrt(mode.decrement) for mode in modes], num_draws)
        attrs = {"horizon": self.horizon}
        return self.report(
            seed["report"], bags, positions, {"mode_gap": gaps}, attrs, simulated
        )

    def _full_mode(self, seed: Seed) -> tuple[Densities, Mode]:
        """The best mode from several starts, and densities that are precise near it."""
        model, ones = self.probe.model, np.ones(self.units.count)
        densities = Densities.create(self.probe, self.structure)

        def search(start: int) -> tuple[Mode, bool]:
            rng = seed[start].generator()
            position = find_start(model, rng, slack=3)
            state = State(
                position, np.eye(model.size) / np.sqrt(self.structure.rows.count)
            )
            return self._find(rng, densities, ones, state, _SIMULATIONS_PER_BAG)

        results = parallel_map(search, range(_NUM_STARTS))
        best, _ = max(
            results, key=lambda r: (r[1], np.nan_to_num(r[0].log_density, nan=-np.inf))
        )
        densities = densities.centred_at(best.state.position)
        mode, found = self._find(
            seed.generator(), densities, ones, best.state, _SIMULATIONS
        )
        if not found:
            raise self._no_mode(mode, "", "")
        precision = np.linalg.inv(mode.state.root.astype(float))
        check_precision(model, mode.state.position, np.linalg.norm(precision, axis=0))
        return densities, mode

    def _find(
        self,
        rng: np.random.Generator,
        densities: Densities,
        counts: np.ndarray,
        state: State,
        simulations: int,
    ) -> tuple[Mode, bool]:
        """Optimise and whiten in turn, and say whether that reached a regular mode."""
        dtype, model = float_dtype(), self.probe.model
        weights = self.units.to_rows(counts).astype(dtype)
        rounds = np.int32(-(-simulations // (BATCH * len(weights))))
        fixed = densities(counts), self._prior, self.outcomes, weights
        state, key = State(*(x.astype(dtype) for x in state)), key_data(rng)
        for attempt in range(_MAX_ROUNDS):
            mode = jax.device_get(improve(*fixed, state, key, rounds))
            if not all(np.isfinite(x).all() for x in jax.tree.leaves(mode)):
                return mode._replace(state=state), False
            # At a kink, as in a Laplace likelihood, the gradient never vanishes.
            stalled = (
                attempt > 0 and mode.gain < _TOLERANCE and mode.decrement < model.size
            )
            if mode.eigenvalues[0] > 0.01 and (mode.decrement < _TOLERANCE or stalled):
                return mode, bool(mode.is_peak)
            state = mode.state
        return mode, False

    @cached_property
    def _prior(self) -> Any:
        data = self.structure.rows.sites
        terms = self.probe.model.terms
        return terms.select(
            lambda terms: {k: x for k, x in terms.items() if k not in data}
        )

    def _no_mode(self, mode: Mode, where: str, remedy: str) -> ModelError:
        with np.errstate(all="ignore"):
            size = np.abs(mode.state.position) + np.linalg.norm(mode.state.root, axis=1)
        name = self.probe.model.latent_at(int(np.nan_to_num(size, nan=np.inf).argmax()))
        return ModelError(
            f"The posterior has no finite mode with a positive definite precision{where}; "
            f"site '{name}' is the least settled. It may be unidentified, separate the "
            f"data or be a scale that collapses. Give it a tighter prior. {_REMEDY}{remedy}"
        )
