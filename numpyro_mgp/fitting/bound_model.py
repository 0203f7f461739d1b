"""What all samplers of a NumPyro model share: its structure and its traced outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Self

import jax
import numpy as np

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import KEY, as_key
from numpyro_mgp.compute.sharing import shared
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.errors import ModelError, check_memory
from numpyro_mgp.fitting.model_population import ModelPopulation, check_population
from numpyro_mgp.fitting.row_shares import RowShares
from numpyro_mgp.functionals.features import Labelling, with_labels
from numpyro_mgp.functionals.population import apply_functionals
from numpyro_mgp.jobs import Job
from numpyro_mgp.jobs.draws import Attrs, Draws
from numpyro_mgp.jobs.identity import split_programs
from numpyro_mgp.jobs.sampler import Identity, Request
from numpyro_mgp.model.probe import Probe
from numpyro_mgp.model.traced import without_nan
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.starvation import is_crowded, starved_column
from numpyro_mgp.resampling.units import Units
from numpyro_mgp.structure.data_sites import ObservedSites
from numpyro_mgp.structure.integral import Integral
from numpyro_mgp.structure.marginal import UNITS, Marginal
from numpyro_mgp.structure.owners import Structure, find_structure


@dataclass(frozen=True)
class BoundModel:
    probe: Probe
    request: Request
    # If the probe is of a model whose local latents are integrated out, where it came from.
    marginal: Marginal | None = field(default=None, kw_only=True)

    @cached_property
    def observed(self) -> ObservedSites:
        sources = self.probe, self.request.data_sites
        return shared("observed", lambda: ObservedSites(*sources), *sources)

    @cached_property
    def structure(self) -> Structure:
        if self.marginal:
            return self.marginal.structure
        request = self.request
        sources = self.observed, request.design or request.reading, request.global_sites
        structure = shared("structure", lambda: find_structure(*sources), *sources)
        if structure.doubt and (request.design or request.functionals):
            raise structure.doubt
        units = structure.units
        if request.design and units.kind == "rows" and not units.block_size and structure.series:
            raise ModelError(
                f"{structure.series}, so the rows are a time series and cannot be "
                "resampled one by one. Pass `block_size=` for one series, or `groups=` "
                "for a panel. If the rows are independent, pass `block_size=1`."
            )
        if request.functionals:
            check_population(structure, finite=not request.tail)
        return structure

    @cached_property
    def integral(self) -> Integral | None:
        """Over the local latents, if there are any and the model allows one."""
        if not self.structure.local_sites:
            return None
        integral = shared("integral", partial(Integral, self.structure), self.structure)
        return None if integral.obstacle else integral

    def integrated(self, order: int) -> Self:
        """The same sampler of the global parameters alone, with one term for each unit."""
        if self.integral is None:
            return self
        marginal = shared(order, partial(Marginal, self.integral, order), self.integral)
        request = replace(self.request, functionals=(), log_likelihood=False, data_sites=[UNITS])
        return replace(self, probe=marginal.structure.probe, request=request, marginal=marginal)

    @property
    def units(self) -> Units:
        return self.structure.units

    @property
    def sizes(self) -> Attrs:
        return {
            **self.units.attrs,
            "num_outcomes": int(np.sum(self.structure.rows.of_term >= 0)),
            "num_parameters": int(np.sum(self.structure.parameter_owners < 0)),
        }

    def for_job(self, job: Job) -> Self:
        return self

    @property
    def outline(self) -> Draws:
        model, functional = self.probe.model, self.functional
        shapes = self.outputs.shapes[0] | (functional.shapes if functional else {})
        plates = {name: site.plates for name, site in model.sites.items()}
        terms = self.outputs.shapes[1]
        draws = Draws.outline(shapes, model.outcomes, plates, log_likelihood=terms)
        return with_labels(draws, self.labels)

    @property
    def identity(self) -> Identity:
        model, source = self.probe.model, self._functional_source
        functional = source and source.select(itemgetter(0))
        code, data = split_programs(model.source, *filter(None, [functional]))
        names = list(model.sites), functional and list(functional.shapes)
        owners = self.structure.parameter_owners, self.structure.term_owners < 0
        return Identity((code, names), data, owners)

    @property
    def copied_sites(self) -> list[str]:
        return [] if self.integral else self.structure.local_sites

    def starved(self, bags: Bags) -> str | None:
        return (site := self.starved_site(bags)) and f"site '{site}'"

    def starved_site(self, bags: Bags) -> str | None:
        """A global latent site that the data inform but some of these bags would not."""
        structure, probe, model = self.structure, self.probe, self.probe.model
        is_data = structure.rows.of_term >= 0
        informed = (structure.parameter_owners < 0) & model.dependence.moving(is_data)
        if structure.local_sites:  # whose prior's parameters read no data in the centred form
            priors = (x for name, x in structure.priors.items() if name in structure.local_sites)
            informed &= ~model.mask_of(name for prior in priors for name in prior.parents)
        if not len(parameters := np.flatnonzero(informed)):
            return None
        if is_crowded(len(parameters), int(is_data.sum()), bags):
            return max(
                {model.latent_at(j) for j in parameters.tolist()},
                key=lambda k: (model.mask_of([k]).sum(), k),
            )
        owners, rows = structure.term_owners[is_data], structure.rows.of_term[is_data]
        column = starved_column(probe.jacobian(parameters, is_data), owners, bags, rows)
        return None if column is None else model.latent_at(int(parameters[column]))

    @cached_property
    def outputs(self) -> Program:
        """Position -> the model's variables, and its log likelihood if that is wanted."""
        model, request = self.probe.model, self.request
        wanted = request.log_likelihood and request.design is None
        sites = self.observed.data_sites if wanted else ()
        return model.program.select(lambda t: (t["values"], {n: t["terms"][n] for n in sites}))

    @property
    def labels(self) -> Mapping[str, Labelling]:
        """Those of the functionals' values."""
        return self._functional_source.shapes[1].by_name if self._functional_source else {}

    @cached_property
    def row_shares(self) -> RowShares:
        return RowShares.of(self.structure, self.request)

    @cached_property
    def functional(self) -> Program | None:
        """Position, key, and row and sampling weights -> the functionals' values."""
        if (source := self._functional_source) is None:
            return None
        return shared("folded", lambda: without_nan(source.select(itemgetter(0)).fold()), source)

    @cached_property
    def _functional_source(self) -> Program | None:
        if not self.request.functionals:
            return None
        structure, model = self.structure, self.probe.model

        def apply(position: jax.Array, key: jax.Array, weights: Tree, finite: Tree) -> Tree:
            population = ModelPopulation(
                *(model.call, as_key(key), weights[0], finite, structure, position),
                _sampling_weights=weights[1],
                _given=model.given,
            )
            return apply_functionals(self.request.functionals, population, model.sites)

        weights = jax.ShapeDtypeStruct(self.row_shares.survey.shape, float_dtype())
        finite = None if self.request.tail else (weights, *self.simulated_shapes())
        trace = partial(Program.trace, apply, model.position_shape, KEY, (weights, weights), finite)
        name = "functional", str(finite)
        return shared(name, trace, structure, *self.request.functionals)

    def simulated_shapes(self) -> tuple[jax.ShapeDtypeStruct, Tree]:
        return jax.ShapeDtypeStruct((self.request.horizon,), np.int32), None

    def check_size(self, total: int) -> None:
        """Trace the report before any sampling, so that its errors come first."""
        programs = [self.outputs, *filter(None, [self.functional])]
        values = sum(aval.size for p in programs for aval in jax.tree.leaves(p.shapes))
        check_memory(
            8 * total * (values + 2 * self.probe.model.size + 8),
            f"{total:,} draws of {values:,} values",
            "Ask for fewer draws, or hide large deterministic sites with `handlers.block`.",
        )
        check_memory(
            8 * max(p.size for p in programs), "The population", "Use `expected` outcomes."
        )
