"""The units that a bootstrap resamples, and the terms and latents that each one owns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from numpyro_mgp.compute.tracing.dependence import NOBODY, SEVERAL, sole_owners
from numpyro_mgp.errors import ModelError
from numpyro_mgp.model.probe import Probe
from numpyro_mgp.resampling.design import Codes, Design
from numpyro_mgp.resampling.units import Units, make_units, spread, table_units
from numpyro_mgp.structure import clusters, counts
from numpyro_mgp.structure.data_sites import Observed
from numpyro_mgp.structure.doubts import MIN_CLUSTERS, listed, quoted
from numpyro_mgp.structure.effects import Effect, Reach
from numpyro_mgp.structure.local_sites import local_values, lone_cluster_error, with_priors
from numpyro_mgp.structure.rows import RowFinder, Rows, one_row_error
from numpyro_mgp.structure.scales import Prior, learnt_priors
from numpyro_mgp.structure.series import find_feedback, find_series


@dataclass(frozen=True)
class Structure:
    """All that resampling needs to know about a model and its data."""

    observed: Observed
    rows: Rows
    units: Units
    priors: Mapping[str, Prior]  # the learnt ones, of vectors and of effects in a loop
    random_effects: Sequence[str]  # the sites among those that serve clusters, resampled or not
    parameter_owners: np.ndarray  # for each parameter, its unit, or NOBODY if global
    term_owners: np.ndarray  # the same for each term of the density
    trial_sites: Sequence[str]  # whose terms a bag weights by class of outcome
    # Why the units are only one reading of the model. A fit that uses no units may go on.
    doubt: ModelError | None

    @property
    def probe(self) -> Probe:
        return self.observed.probe

    @property
    def hierarchical(self) -> list[str]:
        return list(self.priors)

    @cached_property
    def local_sites(self) -> list[str]:
        model, is_local = self.probe.model, self.parameter_owners >= 0
        return [name for name in model.names("latent") if is_local[model.latents[name].index].any()]

    @cached_property
    def series(self) -> str | None:
        """Why the rows depend on each other, if they do."""
        return find_series(self.observed, self.rows)

    @property
    def feedback(self) -> str | None:
        """Why a site's outcome cannot be drawn given its covariates, if it is one of them."""
        return self._feedback[0]

    @property
    def chained(self) -> str | None:
        """The same, if it is a covariate of another site."""
        return self._feedback[1]

    @cached_property
    def _feedback(self) -> tuple[str | None, str | None]:
        return find_feedback(self.observed, self.rows)


def find_structure(
    observed: Observed, design: Design | None, global_sites: Sequence[str]
) -> Structure:
    """``design`` is None if the data will not be resampled."""
    probe, model = observed.probe, observed.probe.model
    global_sites = [global_sites] if isinstance(global_sites, str) else global_sites
    if unknown := set(global_sites) - set(model.latents):
        raise ModelError(
            f"`global_sites` names {sorted(unknown)}, which are not latent sites. "
            f"Choose from {model.names('latent')}."
        )
    if not observed.is_data.any():
        raise one_row_error(observed)
    plates = [plate for site in model.sites.values() for plate in site.plates.values()]
    names = list(dict.fromkeys([*model.latents, *plates]))
    codes = (design or Design()).resolve(model.given.arguments, names)
    reach = Reach(probe, observed.is_data)
    priors = learnt_priors(model, observed.data_sites)
    priors = {name: prior for name, prior in priors.items() if name not in global_sites}
    effects = reach.effects(priors)
    random = [name for effect in effects for name in effect.sites]
    priors = {
        k: x
        for k, x in priors.items()
        if k in random or (not x.tentative and model.mask_of([k]).sum() > 1)
    }

    finder = _UnitFinder(observed, reach, effects, [*priors, *global_sites], [], [])
    rows, codes = finder.rows(codes, priors)
    units, trial_sites = finder.units(rows, codes, is_resampled=design is not None)
    local = local_values(reach, rows, units, priors, global_sites)
    owners = spread(units.of_row, rows.of_term, NOBODY)
    if (local >= 0).any():
        owners, local = with_priors(reach, owners, local, global_sites)
    doubts = [
        observed.doubt(),
        *finder.doubts,
        lone_cluster_error(reach, rows, units, finder.not_fixed),
    ]
    if (
        (local >= 0).any()
        and not (model.dependence.moving(observed.is_data) & (local < 0)).any()
        and not priors
    ):
        doubts.append(
            ModelError(
                f"The {units.kind} share no parameter, so resampling them would leave each "
                "posterior as it is. Use `Bayes`, or pass finer `groups`."
            )
        )
    doubt = next(filter(None, doubts), None)
    units = units.noted(*finder.notes)
    return Structure(observed, rows, units, priors, random, local, owners, trial_sites, doubt)


@dataclass(frozen=True)
class _UnitFinder:
    observed: Observed
    reach: Reach
    effects: Sequence[Effect]
    not_fixed: Sequence[str]  # the sites whose role is learnt, or that the user has settled
    doubts: list[ModelError]
    notes: list[str]

    def rows(self, codes: Codes, priors: Mapping[str, Prior]) -> tuple[Rows, Codes]:
        """The rows, and the user's labels as codes for each of them."""
        reach = self.reach
        named = {
            x: clusters.named_clusters(reach, self.effects, x)
            for x in codes.ways
            if isinstance(x, str)
        }
        hints = list(named.values())
        for effect in () if codes.ways else self.effects:
            # One that may be a fixed effect chooses the axis of the rows only if it is the longer.
            is_long = effect.levels**2 >= np.sum(effect.labels >= 0)
            hints += [effect.labels] * bool(is_long or not priors[effect.sites[0]].tentative)
        lengths = [len(x) for _, x in codes.arrays][: max(len(codes.ways), 1)]
        rows = RowFinder(self.observed, hints, lengths, self.doubts, self.notes).find()
        ways = [
            clusters.by_row(named[x], rows) + i * rows.count
            if isinstance(x, str)
            else clusters.spread_to_cells(x, i, reach, rows)
            for i, x in enumerate(codes.ways)
        ]
        return rows, replace(codes, ways=tuple(ways))

    def units(self, rows: Rows, codes: Codes, is_resampled: bool) -> tuple[Units, Sequence[str]]:
        """The units, and the sites whose trials they are."""
        codes.check(rows.present)
        fixed = {} if codes.ways else self._fixed_effects()
        effects = self.effects
        if isinstance(self.observed.given, Mapping):  # the user's rows overrule what crosses them
            effects = [e for e in effects if clusters.by_row(e.labels, rows).max() > 0]
        is_given = bool(codes.ways)
        if effects and not is_given:
            found = clusters.implied_clusters(self.reach, effects, rows, fixed)
            if isinstance(found, ModelError):
                self.doubts.append(found)
            else:
                codes = replace(codes, ways=found[:1])
                self.notes.extend(filter(None, found[1:]))
        if is_resampled and not codes.ways and (table := self._table(rows, codes)):
            strata = rows.samples if codes.strata is None else codes.strata
            return table_units(table.counts, strata), table.trial_sites
        if rows.present.sum() < 2:
            raise one_row_error(self.observed)
        units = make_units(codes, rows.present, rows.samples)
        if is_given:
            self._check_given(rows, units)
        elif not codes.ways:
            self._note_fixed(rows, fixed)
        return units, ()

    def _table(self, rows: Rows, codes: Codes) -> counts.Table | None:
        given = codes.frequencies
        if given is None and not codes.block_size:
            found = counts.count_doubt(self.observed, rows) or counts.too_few_rows(
                self.observed, rows
            )
            if isinstance(found, ModelError):
                self.doubts.append(found)
            elif given := found:
                self.notes.append(
                    "The parameters are as many as the rows, so the trials are resampled."
                )
        if given is None or given is False:
            return None
        return counts.find_table(self.observed, rows, None if given is True else given)

    def _fixed_effects(self) -> dict[str, np.ndarray]:
        """The clusters of the sites that have a fixed prior and enough levels to be a sample."""
        model, shared = self.reach.probe.model, self.reach.dependence
        everywhere = (
            np.bincount(shared.matrix.indices, minlength=model.size) >= shared.matrix.shape[0] - 1
        )
        found = {
            name: self.reach.clusters([name])
            for name, at in model.latents.items()
            if name not in self.not_fixed
            if np.prod(at.shape) >= MIN_CLUSTERS and not everywhere[at.index].any()
        }
        return {name: x for name, x in found.items() if x.max() + 1 >= MIN_CLUSTERS}

    def _note_fixed(self, rows: Rows, fixed: Mapping[str, np.ndarray]) -> None:
        for name, labels in fixed.items():
            if (
                len(np.unique(rows.of_term[labels >= 0])) > labels.max() + 1
                and clusters.by_row(labels, rows).max()
            ):
                self.notes.append(
                    f"Site '{name}' has a fixed prior, so its {labels.max() + 1} levels are fixed "
                    f"effects. If they are a sample, pass `groups={quoted(name)}`."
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
                self.notes.append(
                    f"Site {listed(effect.sites)} is not nested in them, so it is global."
                )
