"""Choose how to run a model on new rows: alone if that is right, else beside the fitted ones."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_mgp.data.columns import Column, Columns, Path, columns_of, is_traced, with_columns
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.fitting.preprocessing.joining import Join
from numpyro_mgp.fitting.preprocessing.repairs import Repair, Repairs, viewed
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
    traced = {path: x for path, x in columns_of(rerun.call).items() if is_traced(x)}
    known = dict(fitted or {})
    for path in traced.keys() & known.keys():  # so that both calls do the same operations
        known[path] = Column(known[path].values.astype(traced[path].values.dtype), "jax")
    stand_ins = {path: _stand_in(x, known.get(path)) for path, x in traced.items()}
    with jax.core.eval_context():  # a functional calls this while it is being traced
        trials = Trials(replace(rerun, call=with_columns(rerun.call, stand_ins)), points)
        choice = _Choice(trials, new_groups)
        found = choice.without_record() if fitted is None else choice.beside(known)
    if isinstance(found, Rerun):
        return rerun if traced else found
    return _with_traced(found, rerun, traced) if traced else found.splice


def _stand_in(traced: Column, fitted: Column | None) -> Column:
    """Values that move every statistic, for an argument that is known only draw by draw."""
    shape, dtype = traced.values.shape, traced.values.dtype
    if fitted is None or fitted.values.shape != shape or not shape:
        return Column(np.full(shape, 7, dtype), "jax")
    return Column(shifted(shifted(fitted, 0, True), 0, False).values.astype(dtype), "jax")


def _with_traced(repair: Repair, rerun: Rerun, traced: Columns) -> TraceFn:
    join, splice = repair.join, repair.splice
    new = dict(join.new)
    for path, (values, holder) in traced.items():
        new[path] = Column(jnp.broadcast_to(values, new[path].values.shape), holder)
    join = replace(join, call=rerun.call, new=new)
    both = viewed(join, join.with_copies(1), 1) if repair.has_views else join.with_copies(1)
    fitted = replace(splice.fitted, call=join.with_copies(0))
    return replace(splice, fitted=fitted, joined=replace(fitted, call=both))


@dataclass(frozen=True)
class _Choice:
    trials: Trials
    new_groups: bool

    @cached_property
    def _alone(self) -> Trial | ValueError:
        return self.trials.run(self.trials.rerun.call)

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

    def without_join(self, join: Join | None = None) -> Rerun:
        """Of the fitted rows with some columns changed, only those columns need be row-wise."""
        if site := self.linked_site(join.changed if join and join.has_same_rows else None):
            raise _refusal(join, {site})
        return self.alone().rerun

    def beside(self, fitted: Columns) -> Rerun | Repair:
        run, call = self.trials.run, self.trials.rerun.call
        new, full = columns_of(call), run(with_columns(call, fitted))
        if not isinstance(full, Trial):
            return self.without_join()
        lengths, groups = full.reading.lengths, full.reading.groups if self.new_groups else set()
        join = Join.of(call, fitted, new, lengths, groups)
        if spread := join.with_settings_by_row(max(lengths, default=1)):
            # A number that is added to a column before it is centred is a change to the rows.
            found = run(spread.with_copies(0))
            join = (
                spread
                if isinstance(found, Trial) and full.reading.has_law_of(found.reading)
                else join
            )
        before = full if join.has_fitted_settings else run(join.with_copies(0))
        needs_outcomes = bool(join.missing) and not (
            isinstance(before, Trial) and full.reading.has_law_of(before.reading)
        )
        if needs_outcomes:
            join = join.with_missing()
            before = run(join.with_copies(0))
        if not isinstance(before, Trial):
            return self.without_join(join)
        if not join.changed:
            return before.rerun if needs_outcomes else self.alone().rerun

        repairs, outcomes, failed = Repairs(self.trials, before, self.new_groups), [], set[str]()
        alone = self._alone if isinstance(self._alone, Trial) and not needs_outcomes else None
        for coded in join.codings(groups or join.copied - lengths, lengths):
            outcomes.append(both := run(coded.with_copies(1), join.copied))
            if isinstance(both, Trial):
                if alone and both.reading.is_union_of(before.reading, alone.reading):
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
        has_run = any(isinstance(x, Trial) for x in outcomes)
        if not has_run and isinstance(outcomes[0], LatentShapeError):
            raise _refusal(join, set()) if join.unseen else self._shape_error(outcomes[0])
        if not needs_outcomes and (not has_run or (alone and join.has_same_rows)):
            return self.without_join(join)
        raise (
            _refusal(join, failed)
            if has_run or alone
            else self._shape_error(_refusal(join, failed))
        )

    def _shape_error(self, otherwise: ValueError) -> ValueError:
        """The error for the new rows alone speaks of shapes that the user knows."""
        return self._alone if isinstance(self._alone, ValueError) else otherwise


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
