"""What all samplers of a NumPyro model share: its structure, and the report of draws."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_mgp import supports
from numpyro_mgp.bags import Bags
from numpyro_mgp.draws import Draws, Request
from numpyro_mgp.errors import ModelError, check_memory, warn
from numpyro_mgp.large_sample import too_small
from numpyro_mgp.model import fingerprint
from numpyro_mgp.model.influence import prior_pull
from numpyro_mgp.model.out_of_bag import score_units, why_no_score
from numpyro_mgp.model.population import ModelPopulation, check_population
from numpyro_mgp.model.probe import Probe
from numpyro_mgp.model.rows import find_rows
from numpyro_mgp.model.structure import Structure, find_structure
from numpyro_mgp.population import apply_functionals, check_functionals
from numpyro_mgp.runtime import KEY, Seed, as_key, float_dtype, key_data, stack
from numpyro_mgp.starvation import is_crowded, starved_column
from numpyro_mgp.tracing import Program, map_in_batches
from numpyro_mgp.units import Design, Units
from numpyro_mgp.urn import draw_shares


class Simulated(NamedTuple):
    """The rows that each draw's path added and, if it stopped early, their outcomes."""

    rows: np.ndarray
    outcomes: Mapping[str, np.ndarray] | None = None


@dataclass(frozen=True)
class ModelSampler:
    probe: Probe
    request: Request

    @cached_property
    def structure(self) -> Structure:
        request = self.request
        design = request.design or Design()
        structure = find_structure(self.probe, design, request.data_sites, request.global_sites)
        units = structure.units
        if request.design and structure.series and units.kind == "rows" and not units.block_size:
            raise ModelError(
                f"{structure.series}, so the rows are a time series and cannot be "
                "resampled one by one. Pass `block_size=` for one series, or `groups=` "
                "for a panel. If the rows are independent, pass `block_size=1`."
            )
        if request.functionals:
            check_population(structure, finite=not request.tail)
        return structure

    @property
    def units(self) -> Units:
        return self.structure.units

    @property
    def sizes(self) -> dict[str, Any]:
        return {
            **self.units.attrs,
            "num_parameters": int(np.sum(self.structure.parameter_owners < 0)),
        }

    def choose_weights(self, weights: str, trial: Bags) -> tuple[str, str]:
        local = self.structure.local_sites
        if weights == "dirichlet" and local:
            raise ModelError(
                f"Sites {local} have values for each of the {self.units.kind}, and a "
                'fractional weight cannot copy them. Use `weights="multinomial"`.'
            )
        if weights != "auto":
            return weights, "chosen by the user"
        site = self.starved_site(trial)
        if site is None:
            return "multinomial", "every resample informs every parameter"
        if not local:
            return "dirichlet", f"resamples would leave site '{site}' short of data"
        warn(
            f"Site '{site}' rests on so few {self.units.kind} that some bags have none of "
            "them, and draw it from its prior. Pass `strata=` to keep some in every bag."
        )
        return "multinomial", f"sites {local} need whole copies"

    def starved_site(self, bags: Bags) -> str | None:
        """A global latent site that the data inform but some of these bags would not."""
        structure, probe, model = self.structure, self.probe, self.probe.model
        is_data = structure.rows.of_term >= 0
        parameters = np.flatnonzero((structure.parameter_owners < 0) & probe.moving(is_data))
        if not len(parameters):
            return None
        if is_crowded(len(parameters), int(is_data.sum()), bags):
            return max(model.latents, key=lambda name: np.prod(model.latents[name].shape))
        jacobian = probe.jacobian(parameters, is_data)
        column = starved_column(jacobian, structure.term_owners[is_data], bags)
        return None if column is None else model.latent_at(int(parameters[column]))

    @cached_property
    def outputs(self) -> Program:
        """Position -> the model's variables, and its log likelihood if that is wanted."""
        model, request = self.probe.model, self.request
        wanted = request.log_likelihood and request.design is None
        sites = find_rows(self.probe, request.data_sites).sites if wanted else ()
        return model.program.select(lambda t: (t["values"], {n: t["terms"][n] for n in sites}))

    @cached_property
    def functional(self) -> Program | None:
        """Position, key and row weights -> the functionals' values."""
        if not self.request.functionals:
            return None
        structure, model = self.structure, self.probe.model

        def apply(position: Any, key: Any, weights: Any, finite: Any) -> dict[str, Any]:
            population = ModelPopulation(
                model.call, as_key(key), weights, finite, structure, position
            )
            return apply_functionals(self.request.functionals, population, model.sites)

        weights = jax.ShapeDtypeStruct((structure.rows.count,), float_dtype())
        finite = None if self.request.tail else (weights, *self.simulated_shapes())
        return model.trace(apply, KEY, weights, finite)

    def simulated_shapes(self) -> tuple[Any, Any]:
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

    def report(
        self,
        seed: Seed,
        bags: Bags | None,
        positions: np.ndarray,
        stats: Mapping[str, np.ndarray],
        attrs: Mapping[str, Any],
        simulated: Simulated | None = None,
    ) -> Draws:
        model = self.probe.model
        positions = positions.astype(float_dtype())
        values, terms = map_in_batches(self.outputs, len(positions), lambda i: (positions[i],))
        posterior = {name: values[name] for name in model.sites if name in values}
        if self.functional is not None:
            posterior |= self._functionals(self.functional, seed, bags, positions, simulated)
        draws = Draws(
            posterior,
            stats,
            {name: _by_event(x, model.sites[name].event_ndim) for name, x in terms.items()},
            {name: model.outcomes[name] for name in model.outcomes},
            {name: site.plates for name, site in model.sites.items()},
            {**attrs, "inputs": fingerprint.to_attr(model.given)},
            variable_attrs=self._variable_attrs(positions, values),
        )
        return self._with_bag_reports(seed, bags, positions, draws) if bags else draws

    def _variable_attrs(self, positions: np.ndarray, values: Mapping[str, Any]) -> dict[str, Any]:
        """Each site's role and, if it is latent, its support."""
        model, local = self.probe.model, []
        if self.request.design and (local := list(self.structure.local_sites)):
            # A deterministic site is local if other draws' local latents change it.
            owned, own = self.structure.parameter_owners >= 0, positions[:100]
            mixed = np.where(owned, np.roll(own, 1, 0), own)
            moved, _ = map_in_batches(self.outputs, len(own), lambda i: (mixed[i],))
            same = partial(np.array_equal, equal_nan=True)
            local += [name for name, x in moved.items() if not same(x, values[name][: len(own)])]
        attrs = {}
        for name, draws in values.items():
            site = model.sites[name]
            attrs[name] = {"role": "local" if name in local else site.kind}
            if attrs[name]["role"] == "latent":
                attrs[name] |= supports.to_attrs(
                    site.support, model.known["bounds"][name], draws.shape[1:]
                )
        return attrs

    def _with_bag_reports(
        self, seed: Seed, bags: Bags, positions: np.ndarray, draws: Draws
    ) -> Draws:
        """Add what `tighten` and `oob_score` need to know of the model."""
        structure, size = self.structure, self.sizes["num_parameters"]
        by_bag = positions[:, structure.parameter_owners < 0].reshape(
            bags.count, len(positions) // bags.count, size
        )
        freedom = len(positions) - bags.count
        if 0 < size < freedom and not too_small(self.sizes):
            within = (by_bag - by_bag.mean(1, keepdims=True)).reshape(-1, size)
            root = np.linalg.qr(within.astype(float) / np.sqrt(freedom), mode="r").T
            draws = draws.with_attrs(**prior_pull(structure, positions.mean(0, float), root).attrs)
        if not self.request.log_likelihood:
            return draws
        if reason := why_no_score(structure, bags):
            return draws.with_attrs(out_of_bag_reason=reason)
        scores = score_units(seed["out of bag"], structure, bags, positions)
        table = {k: ("row" if k == "unit_of_row" else "unit", x) for k, x in scores.items()}
        return replace(draws, tables={"out_of_bag": table})

    def _functionals(
        self,
        program: Program,
        seed: Seed,
        bags: Bags | None,
        positions: np.ndarray,
        simulated: Simulated | None,
    ) -> dict[str, np.ndarray]:
        units, dtype = self.units, float_dtype()
        bags = bags or Bags(units, seed)
        per_bag = len(positions) // bags.count

        def inputs(draw: int, counts: np.ndarray) -> Any:
            rng, observed = seed[draw].generator(), units.to_rows(counts)
            rows = np.zeros(0, int) if simulated is None else simulated.rows[draw]
            finite = None
            if simulated is not None and not self.request.tail:
                finite = (observed.astype(dtype), *jax.tree.map(lambda x: x[draw], simulated))
                mass = observed + np.bincount(rows, minlength=len(observed))
            elif self.structure.local_sites:  # the urn then holds whole groups
                mass = units.to_rows(rng.standard_gamma(counts))
            else:
                mass = draw_shares(rng, observed, rows[None])[0]
            return (positions[draw], key_data(rng), (mass / mass.sum()).astype(dtype), finite)

        def batch(draws: np.ndarray) -> Any:
            counts = {bag: bags[bag] for bag in set(draws // per_bag)}
            return stack([inputs(draw, counts[draw // per_bag]) for draw in draws])

        values = map_in_batches(
            program, len(positions), batch, "Functionals", self.request.progress_bar
        )
        check_functionals(values)
        return values


def _by_event(terms: np.ndarray, event_ndim: int) -> np.ndarray:
    """Sum what ``to_event`` joined, as ArviZ does, but never the rows themselves."""
    return terms.sum(tuple(range(max(terms.ndim - event_ndim, 2), terms.ndim)))
