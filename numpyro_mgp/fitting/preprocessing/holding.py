"""Choose how to run a model on new rows: alone if that is right, else beside the fitted ones."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import numpy as np

from numpyro_mgp.data.columns import (
    Column,
    Columns,
    Path,
    columns_of,
    is_traced,
    shaped_like,
    with_columns,
)
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.fitting.preprocessing.halves import check_halves, has_other_sequences
from numpyro_mgp.fitting.preprocessing.joining import Join, as_matrix
from numpyro_mgp.fitting.preprocessing.repairs import Repair, Repairs
from numpyro_mgp.fitting.preprocessing.rerun import LatentShapeError, Point, Rerun, TraceFn
from numpyro_mgp.fitting.preprocessing.row_wise import linked_sites, shifted
from numpyro_mgp.fitting.preprocessing.trials import Trial, Trials


def hold_preprocessing(
    rerun: Rerun, fitted: Columns | None, points: Sequence[Point], new_groups: bool = False
) -> TraceFn:
    """The model's trace for the rows of ``rerun``, preprocessed as the fitted rows were.

    Args:
        fitted: the columns that the model was fitted to, if they are known.
        points: concrete draws to check at, whose keys are key data.
        new_groups: whether the fresh sites belong to other groups than the fit's.
    """
    rerun = replace(rerun, call=shaped_like(rerun.call, fitted or {}))
    traced = {path: x for path, x in columns_of(rerun.call).items() if is_traced(x)}
    known = dict(fitted or {})
    for path in traced.keys() & known.keys():  # so that both calls do the same operations
        known[path] = Column(known[path].values.astype(traced[path].values.dtype), "jax")
    stand_ins = {path: _stand_in(x, known.get(path)) for path, x in traced.items()}
    with jax.core.eval_context():  # a functional calls this while it is being traced
        trials = Trials(replace(rerun, call=with_columns(rerun.call, stand_ins)), points)
        choice = _Choice(trials, new_groups)
        found = choice.without_record() if fitted is None else choice.beside(known)
        check_halves(trials, known)
    if isinstance(found, Rerun):
        return rerun if traced else found
    return found.with_traced(rerun.call, traced) if traced else found.splice


def _stand_in(traced: Column, fitted: Column | None) -> Column:
    """Values that move every statistic, for an argument that is known only draw by draw."""
    shape, dtype = traced.values.shape, traced.values.dtype
    if fitted is None or fitted.values.shape != shape or not shape:
        return Column(np.full(shape, 7, dtype), "jax")
    return Column(shifted(shifted(fitted, 0, True), 0, False).values.astype(dtype), "jax")


@dataclass(frozen=True)
class _Choice:
    trials: Trials
    new_groups: bool

    @cached_property
    def _alone(self) -> Trial | ValueError:
        def floats() -> dict[Path, np.ndarray]:
            columns = columns_of(self.trials.rerun.call).items()
            return {at: x.values.copy() for at, x in columns if x.values.dtype.kind == "f"}

        before, found = floats(), self.trials.run()
        for path, values in floats().items():
            old = before.get(path, values)
            if old.shape != values.shape or (np.abs(values - old) > 1e-6 * np.abs(old)).any():
                raise ModelError(
                    f"The model overwrites `{'.'.join(path)}`, so the values that it was fitted "
                    "to are lost. Give the result a name of its own, and fit again."
                )
        return found

    def alone(self) -> Trial:
        if isinstance(self._alone, ValueError):
            raise self._alone
        return self._alone

    def linked_site(self, changed: Collection[Path] | None = None) -> str | None:
        return next(linked_sites(self.trials, self.alone().reading, changed), None)

    def without_record(self) -> Rerun:
        if site := self.linked_site():
            raise ModelError(
                f"At site '{site}', one row's distribution depends on the other rows, as it does "
                "if the model centres or codes its arguments, and this fit has no record of the "
                "rows that it was fitted to. Pass `mgp.record_arguments(fit, model, *fitted_args)` "
                "in its place, or preprocess outside the model."
            )
        return self.alone().rerun

    def without_join(
        self, join: Join | None = None, repairs: Repairs | None = None
    ) -> Rerun | Repair:
        """Of the fitted rows with some columns changed, only those columns need be row-wise."""
        same = join if join and join.has_same_rows and not self.new_groups else None
        if not (site := self.linked_site(same.changed if same else None)):
            return self.alone().rerun
        if same and repairs and (repair := repairs.in_place(same)):
            return repair
        raise _refusal(join, {site})

    def beside(self, fitted: Columns) -> Rerun | Repair:
        new = columns_of(call := self.trials.rerun.call)
        full = self.trials.run(partial(as_matrix, fitted, new))
        if not isinstance(full, Trial) or has_other_sequences(call, fitted):
            return self.without_join()
        lengths, groups = full.reading.lengths, full.reading.groups if self.new_groups else set()
        join = Join.of(call, fitted, new, lengths, groups)
        if not join.is_whole:
            return self.without_join()
        if spread := join.with_settings_by_row(max(lengths, default=1)):
            # A number that is added to a column before it is centred is a change to the rows.
            join = spread if self._keeps_law(full, self._before(spread)) else join
        before = full if join.has_fitted_settings else self._before(join)
        needs_outcomes = False
        if join.missing and not self._keeps_law(full, before):
            # The outcomes' own mean or scale may be among the statistics.
            outcomes = [at for at in join.missing if self._is_outcome(at, full, fitted)]
            found = self._before(filled := join.with_missing(outcomes))
            if isinstance(found, Trial) and not self._keeps_law(found, before):
                join, before, needs_outcomes = filled, found, True
        if not isinstance(before, Trial):
            return self.without_join(join)
        if not join.changed:
            return before.rerun if needs_outcomes else self.alone().rerun
        codings = join.codings(groups or join.copied - lengths, lengths)
        return self._joined(join, codings, before, needs_outcomes)

    def _before(self, join: Join) -> Trial | ValueError:
        return self.trials.run(partial(join.columns, 0))

    def _is_outcome(self, path: Path, full: Trial, fitted: Columns) -> bool:
        """Or else it is optional, as an offset may be, and was left out on purpose."""
        found = self.trials.run(lambda: {at: x for at, x in fitted.items() if at != path})
        return not isinstance(found, Trial) or found.reading.drawn != full.reading.drawn

    @staticmethod
    def _keeps_law(full: Trial, other: Trial | ValueError) -> bool:
        return isinstance(other, Trial) and full.reading.has_law_of(other.reading)

    def _joined(
        self, join: Join, codings: Iterable[Join], before: Trial, needs_outcomes: bool
    ) -> Rerun | Repair:
        repairs, errors, failed = Repairs(self.trials, before, self.new_groups), [], set[str]()
        alone = self._alone if isinstance(self._alone, Trial) and not needs_outcomes else None
        for coded in codings:
            both = self.trials.run(partial(coded.columns, 1), join.copied)
            errors.append(None if isinstance(both, Trial) else both)
            if isinstance(both, Trial):
                if alone and both.reading.is_union_of(before.reading, alone.reading):
                    reordered = both.reading.unlike_start(before.reading)
                    if before.reading.essential(reordered) or not repairs.slips(coded):
                        return alone.rerun
            elif not needs_outcomes:  # whose NaN the model may reject until it is repaired
                continue
            for result in repairs.of(coded):
                if isinstance(result, Repair):
                    return result
                failed |= result
        if alone and join.shares_start:
            if before.reading.shares_start_with(alone.reading):
                return alone.rerun
            if repair := repairs.of_series(join):
                return repair
        if all(errors) and not join.unseen:
            self.alone()  # whose error speaks of shapes that the user knows
        if all(errors) and isinstance(errors[0], LatentShapeError):  # the rows bring a new level
            raise _refusal(join, failed) if join.unseen else errors[0]
        if alone and (all(errors) or join.has_same_rows):
            return self.without_join(join, repairs)
        raise _refusal(join, failed)


def _refusal(join: Join | None, sites: Collection[str]) -> ValueError:
    for path, labels in join.unseen.items() if join else ():
        return DataError(
            f"`{'.'.join(path)}` has the labels {labels[:5]}, which no fitted row has. Use the "
            "fit's levels, or `NewGroups` for groups that it has not seen."
        )
    where = f"At site '{min(sites)}', a" if sites else "A"
    return ModelError(
        f"{where} row's distribution depends on the other rows or on its place among them, as "
        "under ranks or lags, in a way that cannot be held at what the fit had. Compute that "
        "feature outside the model, and pass it as an argument. To continue a series, pass the "
        "fitted rows followed by the new ones."
    )
