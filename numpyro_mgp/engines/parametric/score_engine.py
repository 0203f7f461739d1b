"""The engine that a model's own likelihood defines, with no MCMC."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from numpyro_mgp.compute.sharing import shared
from numpyro_mgp.compute.tracing import map_in_batches
from numpyro_mgp.compute.tracing.derivatives import has_forward_mode, has_reverse_mode
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Args, Call, Kwargs
from numpyro_mgp.engines.parametric.likelihood import SiteLikelihood, read_outcomes
from numpyro_mgp.engines.parametric.mode_finder import ModeFinder
from numpyro_mgp.engines.parametric.starts import REMEDY, Centre, Starts
from numpyro_mgp.engines.parametric.unit_walk import UnitWalk
from numpyro_mgp.engines.parametric.walk import Walk
from numpyro_mgp.engines.paths import PathInputs
from numpyro_mgp.engines.runner import Footprint, Starter, run_paths
from numpyro_mgp.engines.schedule import Schedule
from numpyro_mgp.errors import ModelError, check_memory
from numpyro_mgp.fitting.bound_model import BoundModel
from numpyro_mgp.fitting.expansion import FullData
from numpyro_mgp.fitting.integration import integrated
from numpyro_mgp.fitting.report import report
from numpyro_mgp.jobs import Job
from numpyro_mgp.jobs.draws import Attrs, Draws
from numpyro_mgp.jobs.sampler import Request
from numpyro_mgp.model.families import CENSORED
from numpyro_mgp.model.kernels import ModelOrKernel, model_of
from numpyro_mgp.model.start import read_model
from numpyro_mgp.structure.density import Densities
from numpyro_mgp.structure.owners import Structure

_HORIZON = 100


class Ends(NamedTuple):
    """Where the paths ended, on the unconstrained scale, and what was kept of them."""

    positions: np.ndarray
    attrs: Attrs
    stats: dict[str, np.ndarray]
    simulated: Tree
    paths: dict[str, np.ndarray] | None
    full_data: FullData | None


@dataclass(frozen=True)
class Parametric:
    """Predictive resampling by score steps, derived from a NumPyro model.

    A path starts at the posterior mode on the unconstrained scale, with precision
    P = expected Fisher information + prior curvature. Each step draws a row and an
    outcome from the model, moves along that outcome's score and adds the row's
    information to P. The tail is Gaussian. ``run`` takes the model's arguments, and the
    posterior's variables are its sites.

    A model with random effects or discrete latents has them integrated out. Each step is then
    a new unit, with its marginal score, and the latents are drawn given each path's end. There,
    and for censored or weighted outcomes, P starts as the observed information.

    This is right where the posterior is near Gaussian, which every run checks. Rare events,
    a value near a boundary, a barely identified parameter, a learnt prior or too few rows
    for each parameter raise `ModelError`; `PosteriorPredictive` fits those models.

    Args:
        model: a NumPyro model, or a NUTS or HMC kernel that holds one.
        strict: False turns those refusals into warnings, to study the paths themselves.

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
    strict: bool = True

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
        """The sites that a path simulates row by row, which is none if units have latents."""
        structure, model = self._whole, self._whole.probe.model
        if shared_effects := [
            k for k in structure.random_effects if k not in structure.local_sites
        ]:
            raise ModelError(
                f"Sites {shared_effects} are random effects that the units share, and a new level "
                f"would need values of its own, which score steps cannot give. {REMEDY}"
            )
        if not (has_forward_mode(model.terms) and has_reverse_mode(model.terms)):
            raise ModelError(
                "Score steps need both forward and reverse derivatives, and a `custom_vjp` "
                f"function, an ODE solver or a `while_loop` has only one. {REMEDY}"
            )
        has_latents = bool(structure.local_sites or model.names("label"))
        read = partial(read_outcomes, structure, REMEDY)
        outcomes = {} if has_latents else shared("outcomes", read, structure)
        idle = ~model.dependence.moving(structure.term_owners >= 0)
        for name in model.names("latent"):
            own, at = model.mask_of([name]), structure.probe.slices[name]
            if idle[own].all() and model.dependence.moved_by(~own)[at].any():
                raise ModelError(
                    f"Site '{name}' is a prediction, not a parameter of the data, and would "
                    f"distort the mode. Remove it, or mask missing outcomes. {REMEDY}"
                )
        if not (outcomes or has_latents):
            raise ModelError("No data site depends on a latent site. Check the likelihood.")
        if not self.request.tail and any(model.sites[k].scaled for k in structure.rows.sites):
            raise ModelError(
                "A future row has no weight, so a finite horizon has no meaning. Use `tail=True`."
            )
        return outcomes

    @property
    def _whole(self) -> Structure:
        return self.marginal.integral.structure if self.marginal else self.structure

    def _check_mode_is_typical(self) -> None:
        """A joint mode shrinks every scale that many parameters share."""
        structure, size = self.structure, self.probe.model.size
        sites, terms = self.probe.model.sites, (self._whole.rows.of_term >= 0).sum()
        known_scale = self.outcomes and all(
            sites[name].family is dist.Normal and site.free == ("loc",)
            for name, site in self.outcomes.items()
        )
        if structure.hierarchical:
            cause = f"Sites {structure.hierarchical} have a learnt prior"
        elif size >= max(terms / 4, 10) and not known_scale:
            cause = f"The model has {size} parameters for {terms} outcomes"
        else:
            return
        self.starts.refuse(
            f"{cause}, so the joint mode is atypical, or there is no finite mode, and intervals "
            f"would be too narrow. {REMEDY}"
        )

    def simulated_shapes(self) -> tuple[Tree, Tree]:
        def outcomes(site: SiteLikelihood) -> jax.ShapeDtypeStruct:
            cells, one = site.table.shapes[1].shape[1], site.draw.shapes
            return jax.ShapeDtypeStruct((self.schedule.horizon, cells, *one.shape), one.dtype)

        rows = jax.ShapeDtypeStruct((self.schedule.horizon,), np.int32)
        return rows, {name: outcomes(site) for name, site in self.outcomes.items()}

    def sample(self, job: Job) -> Draws:
        if self.structure.local_sites:
            self.check_size(job.total)
            found = integrated(self, job, ParametricSampler._paths, REMEDY)
        else:
            found = self._paths(job)
        positions, attrs, stats, simulated, paths, full_data = found
        draws = report(self, job, positions, stats, attrs, simulated, full_data)
        return draws if paths is None else replace(draws, paths=paths, coords=self.schedule.coords)

    def _paths(self, job: Job) -> Ends:
        centre = cache(partial(self._centre, job))
        results, starts = run_paths(self, job, centre)
        if job.bags:
            self.starts.check_bags(job.by_bag(results["estimate"]), starts)
        stats = {"mode_gap": np.repeat(np.sqrt(starts["decrement"]), job.num_draws)}
        paths = None if results["paths"] is None else self._values_along(results["paths"])
        attrs = {"horizon": self.schedule.horizon}
        # Only the limit of the paths has the covariance that their start states.
        limit = FullData(centre()["position"].astype(float), root=centre()["root"])
        full_data = limit if self.request.tail else None
        return Ends(results["estimate"], attrs, stats, results["simulated"], paths, full_data)

    @cached_property
    def walk(self) -> Walk | UnitWalk:
        if not self.outcomes:
            return UnitWalk.create(self._whole, self.marginal, self.schedule, REMEDY)
        size, num_rows = self.probe.model.size, self.structure.rows.count
        return Walk.create(self.outcomes, size, num_rows, self.schedule)

    @property
    def footprint(self) -> Footprint:
        size, outcomes = self.probe.model.size, self.outcomes
        check_memory(64 * size**2, "The precision", REMEDY)
        for site in outcomes.values():
            check_memory(16 * site.block_values * size, "The Fisher information", REMEDY)
        return Footprint(self.walk.width, size, max_bags=self.starts.finder.batch_size)

    def _centre(self, job: Job) -> Centre:
        self.check_size(job.total * (1 + len(self.schedule.coords.get("step", ()))))
        self._check_mode_is_typical()
        seed = job.data_seed["information"]
        find = partial(self.starts.centre, seed)
        name = "centre", seed, self.strict
        return job.tasks.once("centre", lambda: shared(name, find, self.structure))

    def starter(self, job: Job, centre: Centre) -> Starter:
        start = self.starts.starter(job, centre)

        def with_weights(counts: Mapping[int, np.ndarray]) -> tuple[list[Tree], Tree]:
            states, by_bag = start(counts)
            return list(zip(states, map(self.units.to_rows, counts.values()), strict=True)), by_bag

        return start if self.outcomes else with_weights

    def advance(self, states: Tree, inputs: PathInputs, room: int) -> dict[str, Tree]:
        return self.walk.advance(states, inputs, room)

    def not_finite(self, estimate: np.ndarray) -> str:
        name = self.probe.model.latent_at(int(np.isfinite(estimate).all(0).argmin()))
        return f"The data say too little about site '{name}'. Give it a tighter prior. {REMEDY}"

    def _values_along(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        flat = positions.reshape(-1, positions.shape[-1])
        program = self.outputs.select(lambda outputs: outputs[0])
        values = map_in_batches(program, len(flat), lambda i: (flat[i],))
        return {name: x.reshape(positions.shape[:2] + x.shape[1:]) for name, x in values.items()}

    @cached_property
    def starts(self) -> Starts:
        model, data = self.probe.model, self.structure.rows.sites
        prior = model.terms.select(lambda terms: {k: terms[k] for k in terms if k not in data})
        densities = Densities.create(self.probe, self.structure)
        # The information of a censored or weighted row is not that of its outcome.
        is_plain = not any(
            x.scaled or x.family in CENSORED for x in map(model.sites.__getitem__, data)
        )
        expected = self.outcomes if is_plain else {}
        finder = ModeFinder(densities, self.units, prior, expected, np.zeros(model.size))
        return Starts(model, finder, self.strict)
