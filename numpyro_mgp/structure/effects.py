"""The clusters of terms that share the values of a latent site."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.tracing.dependence import NOBODY, Dependence, sole_owners
from numpyro_mgp.model.probe import Probe
from numpyro_mgp.structure.doubts import MIN_CLUSTERS
from numpyro_mgp.structure.scales import Prior, site_variables


class Effect(NamedTuple):
    """A latent site, or the sites of a loop, with values that serve only some of the data."""

    sites: list[str]
    labels: np.ndarray  # each term's cluster, or NOBODY
    # What keeps the clusters from being independent: "linked" values, "pairs" of them in a
    # term, or an "opaque" operation.
    obstacle: str = ""

    @property
    def levels(self) -> int:
        return int(self.labels.max()) + 1


@dataclass(frozen=True)
class Reach:
    """Which of the data's terms each latent value serves."""

    probe: Probe
    is_data: np.ndarray

    @cached_property
    def dependence(self) -> Dependence:
        """A site that no datum reads serves those that the sites in whose priors it stands do."""
        model, whole = self.probe.model, self.probe.model.dependence
        data = whole.take(self.is_data)
        matrix = data.matrix
        direct = np.bincount(matrix.indices, minlength=model.size) > 0
        hidden = model.mask_of(k for k, at in model.latents.items() if not direct[at.index].any())
        for name in reversed(model.names("latent")) if hidden.any() else ():
            prior, own = whole.take(self.probe.slices[name]).matrix, model.mask_of([name])
            if (parents := _only(prior, hidden & ~own)).nnz:
                matrix = matrix + matrix @ _only(prior, own).T @ parents
        pattern = np.full(len(self.is_data), matrix.shape[0])
        pattern[self.is_data] = data.pattern
        nothing = sparse.csr_array((1, model.size), dtype=bool)
        return Dependence(pattern, sparse.vstack([matrix, nothing], format="csr"))

    def clusters(self, names: Iterable[str]) -> np.ndarray:
        """For each term, the set of terms that the values of these sites join it to."""
        return components(self._served(names))[self.dependence.pattern]

    def effects(self, priors: Mapping[str, Prior]) -> list[Effect]:
        """The random effects among the sites with learnt priors. The rest are coefficients."""
        found, loops = [], defaultdict(list)
        for name, prior in priors.items():
            if effect := self._effect([name]):
                is_few = effect.levels < MIN_CLUSTERS and effect.obstacle != "opaque"
                found += [] if is_few and prior.tentative else [effect]
            else:
                loops[prior.parents - set(priors)].append(name)
        for names in loops.values():
            effect = self._effect(names) if len(names) >= MIN_CLUSTERS else None
            found += [effect] if effect and effect.levels >= MIN_CLUSTERS else []
        alike = defaultdict(list)
        for effect in found:
            site = self.probe.model.sites[effect.sites[0]]
            is_plain = len(effect.sites) == 1 and not effect.obstacle
            alike[(site.shape, *site.plates.values()) if is_plain else effect.sites[0]].append(
                effect
            )
        return [effect for effects in alike.values() for effect in self._paired(effects)]

    def _paired(self, effects: list[Effect]) -> list[Effect]:
        """Join like sites that serve different outcomes, level by level, as the same subjects'.

        That is right too if they are different subjects. Many such sites are a loop's.
        """
        touched = np.array([effect.labels >= 0 for effect in effects])
        if not 1 < len(effects) < MIN_CLUSTERS or touched.sum(0).max() > 1:
            return effects
        latents = self.probe.model.latents
        own = [self.dependence.input_owners(x.labels)[latents[x.sites[0]].index] for x in effects]
        if len({len(x) for x in own}) > 1:
            return effects
        common, labels = joined(*(x.clip(NOBODY) for x in own)), np.full(touched.shape[1], NOBODY)
        for effect, levels, terms in zip(effects, own, touched, strict=True):
            renamed = sole_owners(levels[levels >= 0], common[levels >= 0], effect.levels)
            if renamed.min() < 0:
                return effects
            labels[terms] = renamed[effect.labels[terms]]
        return [Effect([effect.sites[0] for effect in effects], labels)]

    def fixed_effects(self, others: Collection[str]) -> dict[str, np.ndarray]:
        """The clusters of the sites, ``others`` aside, that have enough levels to be a sample."""
        model, matrix = self.probe.model, self.dependence.matrix
        is_dense = np.bincount(matrix.indices, minlength=model.size) >= matrix.shape[0] - 1
        found = {
            name: self.clusters([name])
            for name, at in model.latents.items()
            if name not in others
            and len(own := is_dense[at.index]) >= MIN_CLUSTERS
            and not own.any()
        }
        return {name: labels for name, labels in found.items() if labels.max() + 1 >= MIN_CLUSTERS}

    def _served(self, names: Iterable[str]) -> sparse.csr_array:
        return self.dependence.matrix[:, np.flatnonzero(self.probe.model.mask_of(names))]

    def _effect(self, names: list[str]) -> Effect | None:
        model, pattern, served = self.probe.model, self.dependence.pattern, self._served(names)
        labels = components(served)
        if _are_clusters(served, labels):
            # Values that share a term of their prior, as an intercept and a slope may, are one.
            own = np.flatnonzero(model.mask_of(names))
            priors = model.dependence.take(~self.is_data).matrix[:, own]
            whole = components(sparse.vstack([served, priors], format="csr"))[: len(labels)]
            if (whole := _renumbered(np.where(labels < 0, NOBODY, whole))).max():
                return Effect(
                    names, self._with_parents(names, self._with_idle(names, whole[pattern]))
                )
            return Effect(names, labels[pattern], "linked")
        if _is_paired(served):
            labels[labels >= 0] = served.indices[served.indptr[:-1][labels >= 0]]
            return Effect(names, _renumbered(labels)[pattern], "pairs")
        if len(names) == 1 and served.shape[1] > 1 and served.nnz:
            mixed = self._mixed_levels(names[0], labels[pattern] >= 0)
            if mixed is not None:
                return Effect(names, mixed, "linked")
            if moved := self._unseen_levels(names[0]):
                return Effect(names, np.select(moved, [0, 1], NOBODY), "opaque")
        return None

    def _with_idle(self, names: list[str], labels: np.ndarray) -> np.ndarray:
        """Add the terms that pick a level and then multiply it by zero, as a slope's baseline does.

        If they all pick one level, that is only a placeholder, as for an unclustered control arm.
        """
        if not (idle := self.is_data & (labels < 0)).any():
            return labels
        picked = self._picked.take(self.is_data)
        served = picked.matrix[:, np.flatnonzero(self.probe.model.mask_of(names))]
        levels = _placed(components(served)[picked.pattern], self.is_data)
        return joined(labels, levels) if len(set(levels[idle]) - {NOBODY}) > 1 else labels

    @cached_property
    def _picked(self) -> Dependence:
        return Dependence.of(self.probe.model.terms, sees_zeros=False)

    def _with_parents(self, names: list[str], labels: np.ndarray) -> np.ndarray:
        """Add the data on what one cluster's prior alone reads, such as its true covariate."""
        if (labels[self.is_data] >= 0).all():
            return labels
        whole, own = self.probe.model.dependence, self.probe.model.mask_of(names)
        priors = whole.output_owners(np.where(own, self.dependence.input_owners(labels), NOBODY))
        parents = whole.input_owners(np.where(self.is_data, NOBODY, priors))
        found = self.dependence.output_owners(np.maximum(parents, NOBODY))
        return np.where(labels >= 0, labels, np.maximum(found, NOBODY))

    def _unseen_levels(self, name: str) -> list[np.ndarray]:
        """The terms that a site's first and last values move, if the analysis wrongly joins them.

        That happens behind an operation for which it has no rule, such as a sparse product.
        """
        probe, index = self.probe, self.probe.model.latents[name].index
        ends = [np.arange(probe.model.size) == j for j in (index.start, index.stop - 1)]
        first, last = map(self.dependence.moved_by, ends)
        if not np.array_equal(first, last):
            return []
        moved = [self.is_data & (probe.at(probe.position + x).values != probe.values) for x in ends]
        is_apart = all(map(np.any, moved)) and not np.any(moved[0] & moved[1])
        return moved if is_apart and np.any(first & ~moved[0] & ~moved[1]) else []

    def _mixed_levels(self, name: str, touched: np.ndarray) -> np.ndarray | None:
        """The clusters of a site whose values a sum or a Cholesky factor mixes, if it has any.

        The mixed values are an array of the site's length, or of one more if they sum to zero,
        that the program then hands out to the terms. Or there is one for each row.
        """
        model, probe = self.probe.model, self.probe
        at, graph = model.latents[name], model.terms.graph
        lengths = {size + extra for size in at.shape if size > 1 for extra in (0, 1)}
        own = graph.descendants(v for v, site in site_variables(model).items() if site == name)
        for index, op in enumerate(graph.ops):
            for variable in own.intersection(op.inputs):
                array = graph.avals[variable]
                # A larger one holds covariances, or a row of coefficients for each term.
                is_small = array.size <= np.prod(np.add(at.shape, 1))
                is_spread = array.size < graph.avals[op.outputs[0]].size
                if is_small and is_spread and lengths.intersection(array.shape):
                    terms = _through(model.terms, index, variable).take(touched)
                    if (
                        _are_clusters(terms.matrix, found := components(terms.matrix))
                        and found.max() + 1 >= MIN_CLUSTERS
                    ):
                        return _placed(found[terms.pattern], touched)
        for site, at_site in probe.slices.items():
            shape = model.sites[site].shape
            if touched[at_site].any() and max(shape, default=0) in lengths - set(
                range(MIN_CLUSTERS)
            ):
                labels = np.full(len(touched), NOBODY)
                labels[at_site] = np.indices(shape)[np.argmax(shape)].ravel()
                return np.where(touched, labels, NOBODY)
        return None


def _through(program: Program, index: int, variable: int) -> Dependence:
    """The dependence on what one operation reads of a variable, as if that were a new input."""
    graph = program.graph
    new, op = max(graph.avals) + 1, graph.ops[index]
    changed = op._replace(inputs=tuple(new if v == variable else v for v in op.inputs))
    ops, avals = (
        (*graph.ops[:index], changed, *graph.ops[index + 1 :]),
        {new: graph.avals[variable]},
    )
    graph = replace(graph, ops=ops, inputs=(*graph.inputs, new), avals={**graph.avals, **avals})
    return Dependence.of(replace(program, graph=graph), [new])


def _placed(labels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    result = np.full(len(mask), NOBODY)
    result[mask] = labels
    return result


def joined(*labellings: np.ndarray) -> np.ndarray:
    """The finest clusters that hold those of every labelling. NOBODY joins nothing."""
    starts = np.cumsum([0, *(x.max() + 1 for x in labellings)])
    nodes = np.stack(
        [np.where(x < 0, NOBODY, x + k) for x, k in zip(labellings, starts, strict=False)]
    )
    anchors, known = np.broadcast_to(nodes.max(0), nodes.shape), nodes >= 0
    edges = np.ones(known.sum(), bool), (nodes[known], anchors[known])
    labels = connected_components(sparse.coo_array(edges, (starts[-1],) * 2), directed=False)[1]
    return _renumbered(np.append(labels.astype(int), NOBODY)[anchors[0]])


def components(matrix: sparse.csr_array) -> np.ndarray:
    """For each row, the set of rows that shared columns join it to; NOBODY if it is empty."""
    lengths = np.diff(matrix.indptr)
    firsts = np.pad(matrix.indices, (0, 1))[matrix.indptr[:-1]]
    edges = np.ones(matrix.nnz, bool), (np.repeat(firsts, lengths), matrix.indices)
    size = max(matrix.shape[1], 1)
    labels = connected_components(sparse.coo_array(edges, (size, size)), directed=False)[1]
    return _renumbered(np.where(lengths > 0, labels[firsts], NOBODY))


def _are_clusters(served: sparse.csr_array, labels: np.ndarray) -> bool:
    """Whether these components are levels, and not the pieces of a spline or a sparse design.

    Each then has a value that all its terms read. Or they are many, and none is most of the data.
    """
    sizes = np.bincount(labels[labels >= 0])
    if len(sizes) < 2:
        return False
    widest, owners = np.zeros(len(sizes), int), np.repeat(labels, np.diff(served.indptr))
    np.maximum.at(widest, owners, np.bincount(served.indices)[served.indices])
    is_even = len(sizes) >= MIN_CLUSTERS and 2 * sizes.max() <= sizes.sum()
    return bool(is_even or np.array_equal(widest, sizes))


def _is_paired(served: sparse.csr_array) -> bool:
    """Whether each term reads a few members of a list, as a match or a dyad does.

    A spline's terms read neighbours in the list, and a regression's read as many values as
    they have nonzero covariates, usually with one that all of them read.
    """
    served = served[np.diff(served.indptr) > 0]
    served.sort_indices()
    lengths, count = np.diff(served.indptr), served.shape[1]
    if count < MIN_CLUSTERS or not served.nnz or np.bincount(served.indices).max() == len(lengths):
        return False
    following = np.roll(served.indices, -1)
    following[served.indptr[1:] - 1] = served.indices[served.indptr[:-1]]
    gaps = np.add.reduceat((following - served.indices) % count != 1, served.indptr[:-1])
    return bool(gaps.max() > 1 and (lengths.max() == 2 or lengths.min() == lengths.max()))


def _only(matrix: sparse.csr_array, columns: np.ndarray) -> sparse.csr_array:
    return matrix @ sparse.diags_array(columns, dtype=bool, format="csr")


def _renumbered(labels: np.ndarray) -> np.ndarray:
    return _placed(pd.factorize(labels[labels >= 0])[0], labels >= 0)
