"""From positions to the draws of a model's variables and functionals."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from numpyro_mgp.compute.batching import stack
from numpyro_mgp.compute.precision import precision_attrs
from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import key_data
from numpyro_mgp.compute.tracing import batch_size, map_in_batches
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data import fingerprint
from numpyro_mgp.data.record import record
from numpyro_mgp.fitting.bound_model import BoundModel
from numpyro_mgp.fitting.expansion import FullData
from numpyro_mgp.fitting.integration import with_unit_likelihood
from numpyro_mgp.fitting.jackknife_table import jackknife_table
from numpyro_mgp.fitting.unit_scores import score_units, why_no_score
from numpyro_mgp.functionals.features import with_labels
from numpyro_mgp.functionals.population import check_functionals
from numpyro_mgp.jobs import Job, by_draw
from numpyro_mgp.jobs.draws import Attrs, Draws
from numpyro_mgp.jobs.tasks import Batch
from numpyro_mgp.model import supports


def report(
    sampler: BoundModel,
    job: Job,
    positions: np.ndarray,
    stats: Mapping[str, np.ndarray],
    attrs: Attrs,
    simulated: Mapping[str, Tree] | None = None,
    full_data: FullData | None = None,
) -> Draws:
    """``simulated`` has the "rows" that each path added and, if it has them, their "outcomes"."""
    model, positions = sampler.probe.model, positions.astype(float_dtype())
    values, terms = map_in_batches(sampler.outputs, len(positions), lambda i: (positions[i],))
    posterior = {name: values[name] for name in model.sites if name in values}
    if sampler.functional is not None:
        context = {"positions": positions, "simulated": simulated, "first": job.indices.start}
        size = max(batch_size(sampler.functional) // job.num_draws, 1)
        functionals = jax.tree.map(
            by_draw, job.map("Functionals", _functionals, sampler, context, size)
        )
        check_functionals(functionals, sampler.labels)
        posterior |= functionals
    # An event counts if any of its terms does.
    unmasked = {k: _by_event(model.mask(k)[None], model.sites[k].event_ndim)[0] > 0 for k in terms}
    draws = Draws(
        posterior,
        stats,
        {k: _by_event(x, model.sites[k].event_ndim) for k, x in terms.items() if unmasked[k].any()},
        dict(model.outcomes),
        {name: site.plates for name, site in model.sites.items()},
        {**attrs, **precision_attrs(), "inputs": fingerprint.to_attr(model.given)},
        variable_attrs=_variable_attrs(sampler, positions, values),
        constant_data=record(model.given, model.params),
        unmasked={name: kept for name, kept in unmasked.items() if not kept.all()},
    )
    draws = with_labels(draws, sampler.labels)
    if terms:
        draws = with_unit_likelihood(sampler, positions, draws)
    return _with_bag_reports(sampler, job, positions, full_data, draws) if job.bags else draws


def _variable_attrs(sampler: BoundModel, positions: np.ndarray, values: Tree) -> dict[str, Attrs]:
    """Each site's role and, if it is latent, its support."""
    model, local = sampler.probe.model, []
    has_units = sampler.request.design or sampler.request.integrated
    if has_units and (local := list(sampler.structure.local_sites)):
        # A deterministic site is local if other draws' local latents change it.
        owned, own = sampler.structure.parameter_owners >= 0, positions[:100]
        mixed = np.where(owned, np.roll(own, 1, 0), own)
        moved, _ = map_in_batches(sampler.outputs, len(own), lambda i: (mixed[i],))
        same = partial(np.array_equal, equal_nan=True)
        local += [name for name, x in moved.items() if not same(x, values[name][: len(own)])]
    attrs: dict[str, Attrs] = {}
    for name, draws in values.items():
        site = model.sites[name]
        attrs[name] = {"role": (role := "local" if name in local else site.kind)}
        if role == "latent":
            support = supports.to_attrs(site.support, model.known["bounds"][name], draws.shape[1:])
            attrs[name] = {"role": role, **support}
    return attrs


def _with_bag_reports(
    sampler: BoundModel, job: Job, positions: np.ndarray, full_data: FullData | None, draws: Draws
) -> Draws:
    """Add what `tighten`, `calibration` and `oob_score` need to know of the model."""
    structure, bags, request = sampler.structure, job.bags_of(sampler.units), sampler.request
    if full_data is not None:
        fitted, own = structure, positions
        if (order := draws.attrs.get("quadrature_order")) and sampler.integral:
            fitted = sampler.integrated(order).structure
            own = positions[:, sampler.integral.is_global]
        known = fitted, full_data, request.learning_rate, sampler.starved
        if jackknife := jackknife_table(*known, bags, own):
            draws = replace(draws, tables={"jackknife": jackknife})
    if not sampler.request.log_likelihood:
        return draws
    if reason := why_no_score(structure, bags):
        return draws.with_attrs(out_of_bag_reason=reason)
    table = score_units(job.seed["report", "out of bag"], structure, bags, positions)
    return replace(draws, tables={**draws.tables, "out_of_bag": table})


def _functionals(sampler: BoundModel, job: Job, context: Tree) -> Batch:
    assert sampler.functional is not None
    bags, dtype = job.bags_of(sampler.units), float_dtype()
    program, shares, simulated = sampler.functional, sampler.row_shares, context["simulated"]
    has_design = sampler.request.design is not None

    def resample(bag: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rng = job.seed["report", "masked", bag].generator() if job.bags else None
        mass = shares.to_rows(counts := shares.with_masked(bags[bag], rng))
        return counts, mass, shares.normalised(mass)

    def inputs(draw: int, counts: np.ndarray, mass: np.ndarray, of_bag: np.ndarray) -> Tree:
        rng = job.seed["report", draw].generator()
        place, finite = draw - context["first"] * job.num_draws, None
        own = jax.tree.map(lambda x: x[place], simulated)
        rows = own["rows"] if own else np.zeros(0, int)
        if own and not sampler.request.tail:
            observed, mass = shares.stopped(mass, rows)
            finite = observed.astype(dtype), rows, own.get("outcomes")
        else:
            mass = shares.draw(rng, counts, mass, rows)
        weights = shares.normalised(mass)
        if job.bags is None:  # a design without bags, as that of `Sandwich`, still has its units
            of_bag = shares.resampled(job.seed["report", "units", draw]) if has_design else weights
        both = weights, of_bag
        return context["positions"][place], key_data(rng), both, finite

    def run(members: list[int]) -> Tree:
        counts = {bag: resample(bag) for bag in members}
        draws = np.add.outer(np.multiply(members, job.num_draws), range(job.num_draws)).ravel()

        def batch(places: np.ndarray) -> Tree:
            return stack([inputs(draw, *counts[draw // job.num_draws]) for draw in draws[places]])

        show = job.bags is None and job.tasks.progress_bar
        values = map_in_batches(program, len(draws), batch, "Functionals", show)
        return jax.tree.map(job.by_bag, values)

    return run


def _by_event(terms: np.ndarray, event_ndim: int) -> np.ndarray:
    """Sum what ``to_event`` joined, as ArviZ does, but never the rows themselves."""
    return terms.sum(tuple(range(max(terms.ndim - event_ndim, 2), terms.ndim)))
