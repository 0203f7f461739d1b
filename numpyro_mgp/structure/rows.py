"""Which terms of the data sites make up each row."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from numpyro_mgp.compute.tracing.dependence import NOBODY, SEVERAL
from numpyro_mgp.data.call import as_arrays
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.structure.constants import columns, spaced
from numpyro_mgp.structure.data_sites import ObservedSites
from numpyro_mgp.structure.doubts import MIN_CLUSTERS, listed, quoted, readings
from numpyro_mgp.structure.effects import joined
from numpyro_mgp.structure.series import lags_along

Axes = tuple[int, ...]


class RowSite(NamedTuple):
    """Where the rows of a data site lie: along ``axes``, numbered from ``offset``."""

    axes: Axes  # none for a site that is a single row
    offset: int
    length: int


@dataclass(frozen=True)
class Rows:
    sites: Mapping[str, RowSite]
    samples: np.ndarray  # for each row, which of the separate samples it belongs to
    of_term: np.ndarray  # for each term of the density, its row or NOBODY

    @property
    def count(self) -> int:
        return len(self.samples)

    @property
    def present(self) -> np.ndarray:
        """Which rows have a term that no mask hides."""
        return np.bincount(self.of_term[self.of_term >= 0], minlength=self.count) > 0


@dataclass(frozen=True)
class RowFinder:
    """Where a model allows several readings, it takes one and adds the error to ``doubts``."""

    observed: ObservedSites
    clusters: Sequence[np.ndarray]  # labellings of the terms, each of which no row may split
    lengths: Sequence[int]  # of the user's labels
    doubts: list[ModelError]
    notes: list[str]

    def find(self) -> Rows:
        probe = self.observed.probe
        model, names = probe.model, self.observed.data_sites
        axes: dict[str, Axes] = {}
        for name in sorted(names, key=lambda name: len(model.sites[name].shape)):
            axes[name] = self._axes(name, axes)
        samples = self._samples({name: axes[name] for name in names})
        sites, of_term, offset = {}, np.full(len(probe.values), NOBODY), 0
        strata: list[np.ndarray] = [np.zeros(0, int)]
        for number, sample in enumerate(samples):
            for name in sample:
                sites[name] = RowSite(axes[name], offset, length := self._length(name, axes[name]))
                rows = np.where(model.mask(name), offset + self._index(name, axes[name]), NOBODY)
                of_term[probe.slices[name]] = rows.ravel()
            strata.append(np.full(length, number if length > 1 else NOBODY))
            offset += length
        # Factors beside an outcome are its censored rows. Which rows are censored is random,
        # so they are resampled with the rest and not as a separate sample.
        pooled = any(name not in model.outcomes for name in names)
        labels = pd.factorize(np.concatenate(strata) * (not pooled))[0]
        return Rows({name: sites[name] for name in names}, labels, of_term)

    def _length(self, name: str, axes: Axes) -> int:
        return int(np.prod([self.observed.probe.model.sites[name].shape[axis] for axis in axes]))

    def _index(self, name: str, axes: Axes) -> np.ndarray:
        """Each term's row within its site."""
        shape = self.observed.probe.model.sites[name].shape
        kept = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        return np.broadcast_to(np.arange(self._length(name, axes)).reshape(kept), shape)

    def _axes(self, name: str, others: Mapping[str, Axes]) -> Axes:
        site, given = self.observed.probe.model.sites[name], self.observed.given
        shape, axes = site.shape, [axis for axis, size in enumerate(site.shape) if size > 1]
        if isinstance(given, Mapping):
            chosen = np.atleast_1d(given[name]).tolist()
            if not all(-len(shape) <= axis < len(shape) for axis in chosen):
                raise ModelError(
                    f"Site '{name}' has shape {shape}, with no axis {given[name]}. "
                    "Give its row axis in `data_sites`."
                )
            return tuple(sorted({axis % len(shape) for axis in chosen}))
        if len(axes) < 2:
            return tuple(axes)
        if np.prod(shape) in self.lengths:
            return tuple(axes)
        labelled = [axis for axis in axes if shape[axis] in self.lengths]
        clustered = {axis for labels in self.clusters for axis in self._varying(name, labels)}
        if len(labelled) <= len(self.lengths) and (labelled or clustered):
            return tuple(sorted({*labelled, *clustered}))
        axes = labelled or axes
        known = {self._length(*other) for other in others.items()}
        own, plated = self._outcome_axes(name, axes), set(site.plates)
        # Each fact rules out the axes that fail it, unless all of them do.
        for keep in (
            lambda axis: axis < len(shape) - site.event_ndim,
            lambda axis: not (site.in_scan and axis == 0),
            lambda axis: not lags_along(self.observed, name, axis),
            lambda axis: shape[axis] >= MIN_CLUSTERS,
            lambda axis: axis not in own,
            lambda axis: axis in plated,
            lambda axis: shape[axis] in known,
        ):
            axes = list(filter(keep, axes)) or axes if len(axes) > 1 else axes
        if len(axes) > 1:
            self.doubts.append(self._axis_error(name, axes))
        axis = max(axes, key=shape.__getitem__)
        self.notes.append(f"The rows of site '{name}' lie along {self._called(name, axis)}.")
        return (axis,)

    def _varying(self, name: str, labels: np.ndarray) -> list[int]:
        """The axes along which clusters change. Those of single terms say nothing of rows."""
        probe = self.observed.probe
        own = labels[probe.slices[name]].reshape(probe.model.sites[name].shape)
        if np.bincount(own[own >= 0]).max(initial=0) < 2:
            return []
        lowest = np.where(own >= 0, own, own.max())
        return [axis for axis in range(own.ndim) if (own.max(axis) > lowest.min(axis)).any()]

    def _outcome_axes(self, name: str, axes: list[int]) -> list[int]:
        """Those whose entries have parameters of their own, with fixed priors.

        They are different outcomes, or fixed effects. But if the model declares every axis as a
        plate and has parameters that all terms share, the entries may as well be a sample.
        """
        probe = self.observed.probe
        terms, found = probe.model.dependence.take(probe.slices[name]), []
        declared = set(axes) <= set(probe.model.sites[name].plates)
        for axis in axes:
            owners = terms.input_owners(self._index(name, (axis,)).ravel())
            private = len(np.unique(owners[owners >= 0])) > probe.model.sites[name].shape[axis] / 2
            if private and not (declared and (owners == SEVERAL).any()):
                found.append(axis)
        return found

    def _called(self, name: str, axis: int) -> str:
        plate = self.observed.probe.model.sites[name].plates.get(axis)
        return f"plate '{plate}'" if plate else f"axis {axis}"

    def _axis_error(self, name: str, axes: list[int]) -> ModelError:
        sites, shape = self.observed.data_sites, self.observed.probe.model.sites[name].shape

        def option(chosen: int | Axes) -> str:
            def own(site: str) -> int | Axes:
                other = self.observed.probe.model.sites[site].shape
                return chosen if other == shape else (int(np.argmax(other)) if other else ())

            return "data_sites={" + ", ".join(f"{quoted(x)}: {own(x)}" for x in sites) + "}"

        choices = {
            option(axis): f"the {shape[axis]} entries of {self._called(name, axis)} are independent"
            for axis in axes
        }
        choices[option(tuple(axes))] = "every single value is independent"
        if len(axes) == 2:
            ways = ", ".join(f"range({shape[axis]})" for axis in axes)
            choices[f"groups=[{ways}]"] = "values are clustered along both axes"
        cause = (
            f"Site '{name}' has shape {shape}, and the model does not say which axis is a sample."
        )
        return readings(cause, choices)

    def _samples(self, axes: Mapping[str, Axes]) -> list[list[str]]:
        """The sites, in lists of those that share their rows."""
        lengths = {name: self._length(name, own) for name, own in axes.items()}
        if samples := self.observed.samples:
            if any(len({lengths[name] for name in sample}) != 1 for sample in samples):
                raise DataError(
                    f"`data_sites` lists sites of lengths {lengths} as sharing their rows. "
                    "Put sites of different lengths in different lists."
                )
            return samples
        if sum(lengths.values()) in self.lengths:
            return [[name] for name in axes]
        self._check_loop(lengths)
        alike = defaultdict(list)
        for name, length in lengths.items():
            alike[length, name if length == 1 else self._sole_clusters(name)].append(name)
        samples = []
        for (length, _), names in alike.items():
            is_known = len(names) == 1 or length in self.lengths
            samples += [names] if is_known else self._linked(names, axes, length)
        return sorted(samples, key=lambda sample: list(axes).index(sample[0]))

    def _sole_clusters(self, name: str) -> tuple[int, ...]:
        """Those that hold a whole site, which then shares no rows with a site in another."""
        at = self.observed.probe.slices[name]
        own = (labels[at][self.observed.is_data[at]] for labels in self.clusters)
        return tuple(x[0] if len(x) and not np.ptp(x) else NOBODY for x in own)

    def _check_loop(self, lengths: Mapping[str, int]) -> None:
        """Many sites with the same parameters are groups of some kind, and no effect says which."""
        probe, names = self.observed.probe, list(lengths)
        if self.clusters or self.lengths or sum(x > 1 for x in lengths.values()) < MIN_CLUSTERS:
            return
        if len({probe.model.dependence.moving(probe.slices[n]).tobytes() for n in names}) > 1:
            return
        sizes = list(lengths.values())
        choices = {
            f"groups=np.repeat(range({len(names)}), {sizes})": "each site is a cluster",
            f"groups=range({sum(lengths.values())})": "every single value is independent",
        }
        if len(set(lengths.values())) == 1:
            choices[f"groups=range({lengths[names[0]]})"] = "the sites measure the same rows"
        cause = f"Sites {listed(names)} are alike, and the model does not say what is independent."
        self.doubts.append(readings(cause, choices))

    def _linked(self, names: list[str], axes: Mapping[str, Axes], length: int) -> list[list[str]]:
        """Sites of one length share their rows if they share a plate, a column or a latent."""
        model, numbers = self.observed.probe.model, dict[Hashable, int]()
        plates = {n: tuple(model.sites[n].plates.get(axis) for axis in axes[n]) for n in names}
        pairs = [
            (index, numbers.setdefault(fact, len(numbers)))
            for index, name in enumerate(names)
            for fact in (
                name,
                *self._facts(name, axes[name], length),
                plates[name] if all(plates[name]) else name,
            )
        ]
        sites, facts = np.transpose(pairs)
        labels = joined(sites, facts)[np.unique(sites, return_index=True)[1]]
        samples = [[names[i] for i in np.flatnonzero(labels == k)] for k in range(labels.max() + 1)]
        if len(samples) == 1 or all(any(all(plates[n]) for n in sample) for sample in samples):
            return samples
        if any(model.sites[name].kind == "factor" for name in names):
            return [names]  # the censored part of the outcome's own rows
        ordered = [
            any(_is_ordered(columns([model.outcomes[n]], length)) for n in x) for x in samples
        ]
        if sum(ordered) < 2:
            self.notes.append(
                f"Sites {listed(names)} are resampled row by row. That is right too if they are "
                "separate samples, since their rows are in no order."
            )
            return [names]
        rest = [[name] for name in self.observed.data_sites if name not in names]
        cause = (
            f"Sites {listed(names)} each have {length} rows, in some order, and share no plate, "
            "covariate or latent that says whether those are the same rows."
        )
        choices = {
            f"data_sites={quoted([names, *rest])}": "they are paired, row by row",
            f"data_sites={quoted([*samples, *rest])}": "they are separate samples",
        }
        self.doubts.append(readings(cause, choices))
        return [names]

    def _facts(self, name: str, axes: Axes, length: int) -> list[Hashable]:
        """What the site's rows are tied to: columns of data, tables that hold them, and latents."""
        probe, rows = self.observed.probe, spaced(length)
        model = probe.model
        outcome = [model.outcomes[name]] if name in model.outcomes else []
        own = _keys(columns([*self.observed.arrays[name], *outcome], length, rows))
        facts: list[Hashable] = list(own)
        for argument, value in model.given.arguments.items():
            is_table = hasattr(value, "columns") or getattr(value, "ndim", 0) == 2
            if is_table and len(value) == length:
                parts = (
                    [as_arrays(value[c]) for c in value.columns]
                    if hasattr(value, "columns")
                    else [value]
                )
                numeric = [np.asarray(x) for x in parts if x.dtype.kind in "biuf"]
                facts += [("table", argument)] * bool(own & _keys(columns(numeric, length, rows)))
        owners = model.dependence.take(probe.slices[name]).input_owners(
            self._index(name, axes).ravel()
        )
        private = np.flatnonzero(owners >= 0)
        return facts + list(zip(private.tolist(), owners[private].tolist(), strict=True))


def _is_ordered(outcomes: np.ndarray) -> bool:
    """Whether some column is sorted, or has a rank autocorrelation above three standard errors.

    Pairing separate samples by position does harm only if their positions say something of both.
    """
    ranks = stats.rankdata(np.nan_to_num(outcomes[:, np.ptp(outcomes, 0) != 0]), axis=0)
    scores, steps = stats.zscore(ranks), np.diff(ranks, axis=0)
    is_sorted = (steps >= 0).all(0) | (steps <= 0).all(0)
    return bool(np.any(is_sorted | (np.sum(scores[1:] * scores[:-1], 0) > 3 * len(ranks) ** 0.5)))


def _keys(table: np.ndarray) -> set[bytes]:
    return {column.tobytes() for column in table.T if np.ptp(column) != 0}


def one_row_error(observed: ObservedSites) -> ValueError:
    model = observed.probe.model
    names = observed.data_sites or list(observed.constants)
    for name in names:
        site = model.sites[name]
        if name in model.outcomes and not site.shape and model.outcomes[name].size > 1:
            return ModelError(
                f"Site '{name}' is one joint observation, as in a Gaussian process or "
                "a state-space model, so it has no independent rows to resample. Write "
                "the likelihood with one term for each row or group, or use `Bayes`."
            )
    if not any(name in model.outcomes or model.sites[name].shape for name in names):
        return ModelError(
            f"Site {listed(names)} sums over rows, so there are none to resample. "
            "Pass `numpyro.factor` one term for each row, without the sum."
        )
    return DataError(
        f"Sites {names} hold fewer than two rows of data. Pass more rows, or name the "
        "sites that hold them in `data_sites`."
    )
