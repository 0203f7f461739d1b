"""The engine that a model's own likelihood defines, with no MCMC."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from numpyro_mgp.compute.runtime import parallel_map
from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.compute.tracing import map_in_batches
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Args, Call, Kwargs
from numpyro_mgp.engines.parametric.likelihood import SiteLikelihood, read_outcomes
from numpyro_mgp.engines.parametric.mode_finder import Mode, ModeFinder
from numpyro_mgp.engines.parametric.score_steps import ScoreState
from numpyro_mgp.engines.parametric.walk import Walk
from numpyro_mgp.engines.paths import PathInputs
from numpyro_mgp.engines.runner import Footprint, Starter, run_paths
from numpyro_mgp.engines.schedule import Schedule
from numpyro_mgp.errors import ModelError, check_memory, warn
from numpyro_mgp.fitting.bound_model import BoundModel
from numpyro_mgp.fitting.modes import NEGLIGIBLE, heaviest_mode, warn_of_modes
from numpyro_mgp.fitting.report import report
from numpyro_mgp.jobs import Job
from numpyro_mgp.jobs.draws import Draws
from numpyro_mgp.jobs.sampler import Request
from numpyro_mgp.model.kernels import ModelOrKernel, model_of
from numpyro_mgp.model.start import check_precision, find_start, read_model
from numpyro_mgp.structure.density import Densities

_REMEDY = "Use `PosteriorPredictive(model)` as the engine, or `bag(NUTS(model))`."
_HORIZON = 100
_NUM_STARTS = 6
# Outcomes simulated for an information that has no quadrature. The errors of
# separate bags average out, so each needs fewer.
_SIMULATIONS, _SIMULATIONS_PER_BAG = 2**19, 2**13


@dataclass(frozen=True)
class Parametric:
    """Predictive resampling by score steps, derived from a NumPyro model.

    A path starts at the posterior mode on the unconstrained scale, with precision
    P = expected Fisher information + prior curvature. Each step draws a row and an
    outcome from the model, moves along that outcome's score and adds the row's
    information to P. The tail is Gaussian. ``run`` takes the model's arguments, and the
    posterior's variables are its sites.

    Args:
        model: a NumPyro model, or a NUTS or HMC kernel that holds one.
        strict: refuse, and not only warn, where a joint mode is a poor start.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(y):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 100))
        ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
        >>> fit = mgp.MGP(Parametric(model)).run(jax.random.key(0), np.arange(9.0))
        >>> round(float(fit.posterior["mu"].mean()))
        4
    """

    model: ModelOrKernel
    strict: bool = False

    def __post_init__(self) -> None:
        model_of(self.model)

    def bind(self, request: Request, args: Args, kwargs: Kwargs) -> "ParametricSampler":
        keeps_rows = bool(request.functionals)
        schedule = Schedule.settle(request, "Parametric", _HORIZON, keeps_rows=keeps_rows)
        probe = read_model(Call(model_of(self.model), args, kwargs))
        return ParametricSampler(probe, request, schedule, self.strict)


@dataclass(frozen=True)
class ParametricSampler(BoundModel):
    schedule: Schedule
    strict: bool

    float64 = False

    @cached_property
    def outcomes(self) -> dict[str, SiteLikelihood]:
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
            if idle[own].all() and self.probe.moved_by(~own)[self.probe.slices[name]].any():
                raise ModelError(
                    f"Site '{name}' is a prediction, not a parameter of the data, and would "
                    f"distort the mode. Remove it, or mask missing outcomes. {_REMEDY}"
                )
        if not outcomes:
            raise ModelError("No data site depends on a latent site. Check the likelihood.")
        return outcomes

    def _check_mode_is_typical(self) -> None:
        """A joint mode shrinks every scale that many parameters share."""
        structure, size = self.structure, self.probe.model.size
        sites, terms = self.probe.model.sites, (structure.rows.of_term >= 0).sum()
        known_scale = all(
            sites[name].family is dist.Normal and site.free == ("loc",)
            for name, site in self.outcomes.items()
        )
        if structure.hierarchical:
            cause = f"Sites {structure.hierarchical} have a learnt prior"
        elif size >= max(terms / 4, 10) and not known_scale:
            cause = f"The model has {size} parameters for {terms} outcomes"
        else:
            return
        message = (
            f"{cause}, so the joint mode is atypical and intervals may be too narrow. {_REMEDY}"
        )
        if self.strict:
            raise ModelError(message)
        warn(message)

    def simulated_shapes(self) -> tuple[Any, Any]:
        def outcomes(site: SiteLikelihood) -> jax.ShapeDtypeStruct:
            cells, one = site.table.shapes[1].shape[1], site.draw.shapes
            return jax.ShapeDtypeStruct((self.schedule.horizon, cells, *one.shape), one.dtype)

        rows = jax.ShapeDtypeStruct((self.schedule.horizon,), np.int32)
        return rows, {name: outcomes(site) for name, site in self.outcomes.items()}

    def sample(self, job: Job) -> Draws:
        results, starts = run_paths(self, job, lambda: self._centre(job))
        stats = {"mode_gap": np.repeat(np.sqrt(starts["decrement"]), job.num_draws)}
        attrs = {"horizon": self.schedule.horizon}
        draws = report(self, job, results["estimate"], stats, attrs, results["simulated"])
        if results["paths"] is None:
            return draws
        paths = self._values_along(results["paths"])
        return replace(draws, paths=paths, coords=self.schedule.coords)

    @cached_property
    def walk(self) -> Walk:
        size, num_rows = self.probe.model.size, self.structure.rows.count
        return Walk.create(self.outcomes, size, num_rows, self.schedule)

    @property
    def footprint(self) -> Footprint:
        size, outcomes = self.probe.model.size, self.outcomes
        check_memory(64 * size**2, "The precision", _REMEDY)
        for site in outcomes.values():
            check_memory(16 * site.block_values * size, "The Fisher information", _REMEDY)
        return Footprint(self.walk.width, size, max_bags=self.finder.batch_size)

    def _centre(self, job: Job) -> dict[str, Tree]:
        self.check_size(job.total * (1 + len(self.schedule.coords.get("step", ()))))
        self._check_mode_is_typical()
        return job.tasks.once("mode", lambda: self._full_mode(job.seed["information"]))

    def starter(self, job: Job, centre: Mapping[str, Tree]) -> Starter:
        first = ScoreState(centre["position"], centre["root"])
        if job.bags is None:
            return lambda _: ([first], {"decrement": np.array([centre["decrement"]])})
        finder = self.finder.centred_at(first.position)

        def start(counts: Mapping[int, np.ndarray]) -> tuple[list[ScoreState], Tree]:
            seeds, firsts = [job.seed["modes", bag] for bag in counts], [first] * len(counts)
            modes = finder.find(seeds, list(counts.values()), firsts, _SIMULATIONS_PER_BAG)
            for bag, (mode, found) in zip(counts, modes, strict=True):
                if not found:
                    raise self.no_mode(mode, f" in bag {bag}", ' Or try `weights="dirichlet"`.')
            decrements = np.array([mode.decrement for mode, _ in modes])
            return [mode.state for mode, _ in modes], {"decrement": decrements}

        return start

    def advance(self, states: ScoreState, inputs: PathInputs, room: int) -> dict[str, Tree]:
        return self.walk.advance(states, inputs, room)

    def not_finite(self, estimate: np.ndarray) -> str:
        name = self.probe.model.latent_at(int(np.isfinite(estimate).all(0).argmin()))
        return f"The data say too little about site '{name}'. Give it a tighter prior. {_REMEDY}"

    def _values_along(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        flat = positions.reshape(-1, positions.shape[-1])
        program = self.outputs.select(lambda outputs: outputs[0])
        values = map_in_batches(program, len(flat), lambda i: (flat[i],))
        return {name: x.reshape(positions.shape[:2] + x.shape[1:]) for name, x in values.items()}

    @cached_property
    def finder(self) -> ModeFinder:
        model, data = self.probe.model, self.structure.rows.sites
        prior = model.terms.select(lambda terms: {k: terms[k] for k in terms if k not in data})
        densities = Densities.create(self.probe, self.structure)
        return ModeFinder(densities, self.units, prior, self.outcomes)

    def _full_mode(self, seed: Seed) -> dict[str, Any]:
        """The best mode from several starts, as plain values that can be sent and saved."""
        model, finder = self.probe.model, self.finder
        ones, root = ([np.ones(self.units.count)], np.eye(model.size) / np.sqrt(self.units.count))

        def search(index: int) -> tuple[Mode, bool]:
            # The starts do not depend on the key, so neither does the mode that is chosen.
            start = ScoreState(find_start(model, np.random.default_rng(index), slack=3), root)
            return finder.find([seed], ones, [start], _SIMULATIONS_PER_BAG)[0]

        results = parallel_map(search, range(_NUM_STARTS))
        modes = [mode for mode, found in results if found] or [results[0][0]]
        heights = np.nan_to_num([mode.log_density for mode in modes])
        centres = np.nan_to_num([mode.state.position for mode in modes])
        best = modes[heaviest_mode(heights, centres)]
        finder = finder.centred_at(best.state.position)
        ((mode, found),) = finder.find([seed], ones, [best.state], _SIMULATIONS)
        if not found:
            raise self.no_mode(mode, "", "")
        precision = np.linalg.inv(mode.state.root.astype(float))
        check_precision(model, mode.state.position, np.linalg.norm(precision, axis=0))
        distances = np.linalg.norm((centres - mode.state.position) @ precision.T, axis=1)
        if np.any((distances > 3) & (heights > heights.max() - NEGLIGIBLE / 2)):
            warn_of_modes()
        # The Cholesky factor, so that draws do not depend on which start got here.
        upper = np.linalg.qr(mode.state.root.astype(float).T, mode="r")
        root = (upper.T * np.sign(np.diag(upper))).astype(mode.state.root.dtype)
        return {"position": mode.state.position, "root": root, "decrement": float(mode.decrement)}

    def no_mode(self, mode: Mode, where: str, remedy: str) -> ModelError:
        with np.errstate(all="ignore"):
            size = np.abs(mode.state.position) + np.linalg.norm(mode.state.root, axis=1)
        name = self.probe.model.latent_at(int(np.nan_to_num(size, nan=np.inf).argmax()))
        return ModelError(
            f"The posterior has no finite mode with a positive definite precision{where}; "
            f"site '{name}' is the least settled. It may be unidentified, separate the "
            f"data or be a scale that collapses. Give it a tighter prior. {_REMEDY}{remedy}"
        )
