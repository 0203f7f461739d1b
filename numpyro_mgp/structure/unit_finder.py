"""From a model's effects and the user's design to the rows, and from the rows to the units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from numpyro_mgp.compute.tracing.dependence import SEVERAL, sole_owners
from numpyro_mgp.errors import ModelError
from numpyro_mgp.resampling.design import Codes
from numpyro_mgp.resampling.units import Units, make_units, table_units
from numpyro_mgp.structure import clusters, counts
from numpyro_mgp.structure.data_sites import ObservedSites
from numpyro_mgp.structure.doubts import listed, quoted
from numpyro_mgp.structure.effects import Effect, Reach
from numpyro_mgp.structure.hints import Hints
from numpyro_mgp.structure.rows import Rows, find_rows, one_row_error
from numpyro_mgp.structure.scales import Prior


@dataclass(frozen=True)
class UnitFinder:
    """Where a model allows several readings, it takes one and adds the error to ``doubts``."""

    observed: ObservedSites
    reach: Reach
    effects: Sequence[Effect]
    fixed: Mapping[str, np.ndarray]  # the clusters of terms that fixed effects serve
    doubts: list[ModelError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def rows(self, codes: Codes, priors: Mapping[str, Prior]) -> tuple[Rows, Codes]:
        """The rows, and the user's labels as codes for each of them."""
        names = [x for x in codes.ways if isinstance(x, str)]
        named = {name: clusters.named_clusters(self.reach, self.effects, name) for name in names}
        hints = list(named.values())
        for effect in () if codes.ways else self.effects:
            # One that may be a fixed effect chooses the axis of the rows only if it is the longer.
            is_long = effect.levels**2 >= np.sum(effect.labels >= 0)
            if is_long or not priors[effect.sites[0]].tentative:
                hints.append(effect.labels)
        lengths = [len(x) for _, x in codes.arrays][: max(len(codes.ways), 1)]
        rows = find_rows(Hints(self.observed, hints, lengths, self.doubts, self.notes))

        def by_row(way: int, labels: np.ndarray | str) -> np.ndarray:
            if isinstance(labels, str):  # the levels of two sites are never the same people
                return clusters.by_row(named[labels], rows) + way * rows.count
            return clusters.spread_to_cells(labels, way, self.reach, rows)

        return rows, replace(codes, ways=tuple(by_row(*way) for way in enumerate(codes.ways)))

    def units(self, rows: Rows, codes: Codes, is_resampled: bool) -> tuple[Units, Sequence[str]]:
        """The units, and the sites whose trials they are."""
        codes.check(rows.present)
        ways = codes.ways or self._implied(rows)
        if not ways and (table := self._table(rows, codes, is_resampled)):
            strata = rows.samples if codes.strata is None else codes.strata
            return table_units(table.counts, strata), table.trial_sites
        if rows.present.sum() < 2:
            raise one_row_error(self.observed)
        units = make_units(replace(codes, ways=ways), rows.present, rows.samples)
        if codes.ways:
            self._check_given(rows, units)
        elif not ways:
            self._note_finer_or_coarser(rows)
        return units, ()

    def _implied(self, rows: Rows) -> tuple[np.ndarray, ...]:
        """The clusters of the random effects, if there are any."""
        effects = self.effects
        if isinstance(self.observed.given, Mapping):  # the user's rows overrule what crosses them
            effects = [x for x in effects if clusters.by_row(x.labels, rows).max() > 0]
        if not effects:
            return ()
        found = clusters.implied_clusters(effects, rows, self.fixed)
        if isinstance(found, ModelError):
            self.doubts.append(found)
            return ()
        self.notes.extend(filter(None, found[1:]))
        return found[:1]

    def _table(self, rows: Rows, codes: Codes, is_resampled: bool) -> counts.Table | None:
        given, observed = codes.frequencies, self.observed
        if given is None and not codes.block_size:
            found = counts.count_doubt(observed, rows) or counts.too_few_rows(observed, rows)
            if isinstance(found, ModelError):
                self.doubts.extend([found] * is_resampled)
            elif given := found:
                self.notes.append("The model has a parameter for each row, so only trials vary.")
        if given is None or given is False:
            return None
        return counts.find_table(observed, rows, None if given is True else given)

    def _note_finer_or_coarser(self, rows: Rows) -> None:
        """Say what else a user may mean, where the rows are resampled."""
        if any(counts.trial_counts(self.observed, name) is not None for name in rows.sites):
            self.notes.append(
                "Each row holds several trials, which need not be independent. If they are, "
                "`frequencies=True` resamples them."
            )
        for name, labels in {x.tobytes(): (k, x) for k, x in self.fixed.items()}.values():
            levels, served = labels.max() + 1, len(np.unique(rows.of_term[labels >= 0]))
            if served > levels and clusters.by_row(labels, rows).max():
                self.notes.append(
                    f"Site '{name}' has a fixed prior, so its {levels} levels are fixed effects. "
                    f"If they are a sample, pass `groups={quoted(name)}`."
                )

    def _check_given(self, rows: Rows, units: Units) -> None:
        """A random effect that the user's groups do not hold is global, if it cuts across them."""
        ways = [x for x in (units.of_row, units.second) if x is not None]
        for effect in self.effects:
            touched = effect.labels >= 0
            levels, row = effect.labels[touched], rows.of_term[touched]
            nested = any(sole_owners(levels, x[row], effect.levels).min() > SEVERAL for x in ways)
            if effect.obstacle == "opaque" or (effect.obstacle and nested):
                self.doubts.append(clusters.obstacle_error(effect))
            elif units.kind == "members of pairs":
                self.doubts.append(clusters.obstacle_error(effect._replace(obstacle="pairs")))
            elif not nested:
                sites = listed(effect.sites)
                self.notes.append(f"Site {sites} is not nested in the groups, so it is global.")
