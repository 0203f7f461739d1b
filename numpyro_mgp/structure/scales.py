"""Find the latents whose prior is learnt, whether or not the model is written centred.

A centred site's prior reads another latent. A non-centred one has a fixed prior, and the
program then scales or shifts its values by fewer latents, which all of those values share.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from numpyro_mgp.compute.tracing.graph import Graph, Op
from numpyro_mgp.compute.tracing.movement import MOVES
from numpyro_mgp.errors import ModelError
from numpyro_mgp.model.traced import TracedModel
from numpyro_mgp.structure.constants import columns
from numpyro_mgp.structure.data_sites import ObservedSites
from numpyro_mgp.structure.doubts import MIN_CLUSTERS, quoted

_PICKS = {"gather", "dynamic_slice", "dynamic_update_slice", "scatter", "scatter-add", "select_n"}
_LINEAR = {*MOVES, *_PICKS, "convert_element_type", "neg", "reduce_sum", "cumsum"}
_SUMS, _PRODUCTS = {"add", "add_any", "sub"}, {"mul", "div", "dot_general"}
# Supports whose values can be alike. A simplex or ordered cutpoints are one parameter.
_ALIKE = {"real", "positive", "unit_interval", "circular", "greater_than", "less_than", "interval"}


class Prior(NamedTuple):
    """What a site's learnt prior rests on."""

    parents: frozenset[str]
    # Whether only a shift or a transformed scale shows it, as one might for a few fixed effects.
    tentative: bool = False


class _Flow(NamedTuple):
    """How an array of the program derives from the latent sites."""

    sites: frozenset[str]
    size: int  # the latent values that it is made from, or its own size if that is less
    linear: bool = True  # in the position, with no constant added
    weighted: bool = False  # times an array of data
    mixed: bool = False  # with such data in any other way


class _Meeting(NamedTuple):
    op: Op
    values: _Flow
    shared: _Flow


def learnt_priors(model: TracedModel, data_sites: Collection[str]) -> dict[str, Prior]:
    """By site. A scalar is listed too, as it may be one of many effects written in a loop."""
    graph = model.terms.graph
    flows = _flows(graph, site_variables(model))
    outputs = dict(zip(model.terms.shapes, graph.outputs, strict=True))
    sizes = {name: at.index.stop - at.index.start for name, at in model.latents.items()}
    to_data = [outputs[name] for name in data_sites]
    found = dict(_non_centred(model, graph, flows, to_data, sizes))
    for name, variable in outputs.items():
        if name in data_sites or variable not in flows:
            continue
        read = flows[variable].sites
        # A prior may be stated by a `factor`, or by `obs=`. Its subject is the largest site.
        own = name if name in sizes else max(sorted(read), key=sizes.__getitem__)
        if read - {own} or (model.sites[own].in_scan and sizes[own] > 1):
            found[own] = Prior(read - {own})
    scaled = [
        x.op
        for x in _meetings(graph.ops, flows)
        if x.values.sites & found.keys() and x.op.primitive.name not in _SUMS
    ]
    direct = _sites_without(scaled, graph.ops, flows, to_data)
    # A prior in units of the noise, as a conjugate one is, learns nothing from the values.
    noise = [{k} for k in direct if sizes[k] == 1 and model.sites[k].support == "positive"]
    return {
        k: found[k] for k in model.names("latent") if k in found and found[k].parents not in noise
    }


def packed_error(model: TracedModel, skipped: Collection[str]) -> ModelError | None:
    """The error for one vector that holds both some effects and the scale that multiplies them."""
    graph = model.terms.graph
    sites = {v: name for v, name in site_variables(model).items() if name not in skipped}
    parts = {
        op.outputs[0]: op
        for op in graph.ops
        if op.primitive.name == "slice" and op.inputs[0] in sites
    }
    flows = _flows(graph, {v: str(op.inputs) + str(op.params) for v, op in parts.items()})
    owners = {k: sites[op.inputs[0]] for v, op in parts.items() for k in flows[v].sites}
    for op, values, shared in _meetings(graph.ops, flows):
        is_scale = (
            op.primitive.name in _PRODUCTS and values.linear and not (values.mixed or shared.mixed)
        )
        names = {owners[part] for part in values.sites | shared.sites}
        if is_scale and len(names) == 1 and values.size >= MIN_CLUSTERS * shared.size:
            return ModelError(
                f"Site '{min(names)}' holds both some values and their scale, so those cannot be "
                "told apart as local and global. Give each a site of its own. If the values are "
                f"coefficients, and not random effects, pass `global_sites={quoted(list(names))}`."
            )
    return None


def priors_in_disguise(
    observed: ObservedSites, fixed: Mapping[str, np.ndarray]
) -> dict[str, Prior]:
    """The sites with fixed priors that have a covariate which is constant within their levels.

    Only that prior identifies the covariate's coefficient, which is the mean of a random effect
    with a known scale. ``fixed`` has each site's clusters of terms.
    """
    probe, found = observed.probe, {}
    for site in observed.data_sites if fixed else ():
        shape, at = probe.model.sites[site].shape, probe.slices[site]
        arrays = [x for x in observed.covariates(site) if x.dtype.kind == "f" and len(shape) == 1]
        table = columns(arrays, shape[0]) if arrays else np.zeros((at.stop - at.start, 0))
        for name, labels in fixed.items():
            own, values = labels[at][labels[at] >= 0], table[labels[at] >= 0]
            _, first, level = np.unique(own, return_index=True, return_inverse=True)
            by_level = values[first][:, (values == values[first][level]).all(0)]
            # A column that marks one level is that level's own dummy.
            if (
                len(first) < len(own)
                and ((by_level != 0).sum(0) > 1)[np.ptp(by_level, 0) > 0].any()
            ):
                found[name] = Prior(frozenset(), tentative=True)
    return found


def site_variables(model: TracedModel) -> dict[int, str]:
    """The variables of the density's program that are each one site's part of the position."""
    graph = model.terms.graph
    cuts = (op for op in graph.ops if op.primitive.name == "slice" and op.inputs == graph.inputs)
    return {op.outputs[0]: model.latent_at(op.params["start_indices"][0]) for op in cuts}


def _non_centred(
    model: TracedModel,
    graph: Graph,
    flows: Mapping[int, _Flow],
    outputs: list[int],
    sizes: Mapping[str, int],
) -> Iterator[tuple[str, Prior]]:
    """Tentative findings come first, so that certain ones replace them."""
    used = graph.ancestors(outputs)
    ops = [op for op in graph.ops if used.intersection(op.outputs)]
    meetings: dict[tuple[bool, bool, frozenset[str]], list[_Meeting]] = defaultdict(list)
    for meeting in _meetings(ops, flows):
        op, values, shared = meeting
        name, is_plain = op.primitive.name, values.linear and not values.mixed
        is_shift, is_scale = name in _SUMS, is_plain and name in _PRODUCTS
        # Before the values are handed out to the rows. After that, a shift is an intercept.
        is_early = graph.avals[op.outputs[0]].size <= values.size
        if is_shift and not (is_plain and is_early and not shared.mixed):
            continue
        if shared.mixed and not (is_scale and is_early):
            # A curve in the rows' covariates scales deviations from zero, but multiplies a height.
            if not is_scale or model.prior_mean[model.mask_of(values.sites)].any():
                continue
            is_scale = False
        meetings[is_scale, is_shift, shared.sites].append(meeting)
    for is_scale, is_shift, parents in sorted(meetings, key=lambda key: key[0]):
        own = meetings[is_scale, is_shift, parents]
        first: dict[str, Op] = {}
        for op, values, shared in own:
            larger = [name for name in values.sites if sizes[name] > shared.size]
            if values.size > shared.size or len(values.sites) == 1:
                for name in larger or values.sites:
                    first.setdefault(name, op)
        names = [n for n in first if model.sites[n].support in _ALIKE and not model.sites[n].flat]
        count = sum(sizes[name] for name in names)
        if count <= own[0].shared.size or (not is_scale and count < MIN_CLUSTERS):
            continue
        # A dispersion meets the effects too, but also reaches the data by a way of its own.
        if (
            is_scale
            or is_shift
            or parents - _sites_without(list(first.values()), ops, flows, outputs)
        ):
            yield from ((name, Prior(parents, not is_scale)) for name in names)


def _meetings(ops: Sequence[Op], flows: Mapping[int, _Flow]) -> Iterator[_Meeting]:
    """Where values made from some latents are combined with values made from others."""
    for op in ops:
        operands = [flows[v] for v in op.inputs if v in flows]
        if op.primitive.name in _LINEAR:
            continue
        for values in operands:
            for shared in operands:
                if not values.sites & shared.sites and (values.linear or not values.mixed):
                    yield _Meeting(op, values, shared)


def _sites_without(
    cuts: list[Op], ops: Sequence[Op], flows: Mapping[int, _Flow], outputs: list[int]
) -> set[str]:
    """The sites that still reach the outputs when some operations are taken out."""
    cut, used = {v for op in cuts for v in op.outputs}, set(outputs)
    sites: set[str] = set()
    for op in reversed(ops):
        if used.intersection(op.outputs) and not cut.intersection(op.outputs):
            used.update(op.inputs)
            if op.outputs[0] in flows and not any(v in flows for v in op.inputs):
                sites |= flows[op.outputs[0]].sites
    return sites


def _flows(graph: Graph, sources: Mapping[int, str]) -> dict[int, _Flow]:
    flows = {v: _Flow(frozenset([k]), graph.avals[v].size) for v, k in sources.items()}
    scalars = {v for v in (*graph.literals, *graph.data) if graph.avals[v].size == 1}
    for op in graph.ops:
        size = graph.avals[op.outputs[0]].size
        operands = [flows[v] for v in op.inputs if v in flows]
        if operands:
            constants = [v for v in op.inputs if v not in flows]
            flow = _combined(op, operands, size, not scalars.issuperset(constants), flows)
            flows.update(dict.fromkeys(op.outputs, flow))
        elif op.inputs and scalars.issuperset(op.inputs):
            scalars.update(op.outputs)
    return flows


def _combined(
    op: Op, operands: list[_Flow], size: int, reads_data: bool, flows: Mapping[int, _Flow]
) -> _Flow:
    name, sites = op.primitive.name, frozenset().union(*(x.sites for x in operands))
    size = min(size, sum({x.sites: x.size for x in operands}.values()))
    if name in ("concatenate", "stack"):
        size = sum(x.size for x in operands)
    linear = all(x.linear for x in operands)
    weighted, mixed = any(x.weighted for x in operands), any(x.mixed for x in operands)
    if name in _LINEAR:
        return _Flow(
            sites,
            size,
            linear and not (name == "select_n" and op.inputs[0] in flows),
            weighted,
            mixed,
        )
    if name in _PRODUCTS:
        linear &= len(operands) == 1 and not (name == "div" and op.inputs[1] in flows)
        return _Flow(sites, size, linear, weighted or reads_data, mixed)
    linear &= name in _SUMS and len(operands) == 2
    return _Flow(sites, size, linear, weighted, mixed or weighted or reads_data)
