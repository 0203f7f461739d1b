"""Which data sites share their rows, and which are separate samples."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import stats

from numpyro_mgp.compute.tracing.dependence import NOBODY, sole_owners
from numpyro_mgp.data.call import as_arrays
from numpyro_mgp.errors import DataError
from numpyro_mgp.structure.constants import columns, spaced
from numpyro_mgp.structure.doubts import MIN_CLUSTERS, listed, quoted, readings
from numpyro_mgp.structure.effects import joined
from numpyro_mgp.structure.hints import Axes, Hints


@dataclass(frozen=True)
class SampleFinder:
    hints: Hints

    def find(self, axes: Mapping[str, Axes]) -> list[list[str]]:
        """The sites, in lists of those that share their rows."""
        lengths = {name: self.hints.length(name, own) for name, own in axes.items()}
        if samples := self.hints.observed.samples:
            if any(len({lengths[name] for name in sample}) != 1 for sample in samples):
                raise DataError(
                    f"`data_sites` lists sites of lengths {lengths} as sharing their rows. "
                    "Put sites of different lengths in different lists."
                )
            return samples
        if sum(lengths.values()) in self.hints.lengths:
            return [[name] for name in axes]
        self._check_loop(lengths)
        alike = defaultdict(list)
        for name, length in lengths.items():
            alike[length, name if length == 1 else self._sole_clusters(name)].append(name)
        samples = []
        for (length, _), names in alike.items():
            is_known = len(names) == 1 or length in self.hints.lengths
            samples += [names] if is_known else self._linked(names, axes, length)
        return sorted(samples, key=lambda sample: list(axes).index(sample[0]))

    def _sole_clusters(self, name: str) -> tuple[int, ...]:
        """Those that hold a whole site, which then shares no rows with a site in another."""
        at = self.hints.observed.probe.slices[name]
        own = (labels[at][self.hints.observed.is_data[at]] for labels in self.hints.clusters)
        return tuple(x[0] if len(x) and not np.ptp(x) else NOBODY for x in own)

    def _check_loop(self, lengths: Mapping[str, int]) -> None:
        """Many sites with the same parameters are groups of some kind, and no effect says which."""
        probe, names = self.hints.observed.probe, list(lengths)
        if (
            self.hints.clusters
            or self.hints.lengths
            or sum(x > 1 for x in lengths.values()) < MIN_CLUSTERS
        ):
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
        self.hints.doubts.append(readings(cause, choices))

    def _linked(self, names: list[str], axes: Mapping[str, Axes], length: int) -> list[list[str]]:
        """Sites of one length share their rows if they share a plate, a column or a latent."""
        model, numbers = self.hints.model, dict[Hashable, int]()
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
            self.hints.notes.append(
                f"Sites {listed(names)} are resampled row by row. That is right too if they are "
                "separate samples, since their rows are in no order."
            )
            return [names]
        rest = [[name] for name in self.hints.observed.data_sites if name not in names]
        cause = (
            f"Sites {listed(names)} each have {length} rows, in some order, and share no plate, "
            "covariate or latent that says whether those are the same rows."
        )
        choices = {
            f"data_sites={quoted([names, *rest])}": "they are paired, row by row",
            f"data_sites={quoted([*samples, *rest])}": "they are separate samples",
        }
        self.hints.doubts.append(readings(cause, choices))
        return [names]

    def _facts(self, name: str, axes: Axes, length: int) -> list[Hashable]:
        """What the site's rows are tied to: columns of data, tables that hold them, and latents."""
        probe, rows = self.hints.observed.probe, spaced(length)
        model = probe.model
        outcome = [model.outcomes[name]] if name in model.outcomes else []
        own = _keys(columns([*self.hints.observed.arrays[name], *outcome], length, rows))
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
        index, at = self.hints.index(name, axes).ravel(), probe.slices[name]
        owners = model.dependence.take(at).input_owners(index)
        private = np.flatnonzero(owners >= 0)
        clustered = (x[at] for x in self.hints.clusters if x[at].min() >= 0 and np.ptp(x[at]))
        facts += [sole_owners(index, labels, length).tobytes() for labels in clustered]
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
