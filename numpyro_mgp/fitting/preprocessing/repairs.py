"""The ways to hold a model's statistics in a joined call, each certified before it is used."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import jax.numpy as jnp

from numpyro_mgp.data.call import Call
from numpyro_mgp.data.columns import Column, Columns, Path, columns_of, with_columns
from numpyro_mgp.fitting.preprocessing.fitted_views import with_fitted_statistics
from numpyro_mgp.fitting.preprocessing.joining import Join
from numpyro_mgp.fitting.preprocessing.reading import Reading, filler
from numpyro_mgp.fitting.preprocessing.rerun import Shape
from numpyro_mgp.fitting.preprocessing.row_wise import linked_sites
from numpyro_mgp.fitting.preprocessing.splice import Splice
from numpyro_mgp.fitting.preprocessing.trials import Trial, Trials, attempt


@dataclass(frozen=True)
class Repair:
    join: Join
    splice: Splice
    has_views: bool

    def with_traced(self, call: Call, traced: Columns) -> Splice:
        """For the call whose traced columns the stand-ins were tried for."""
        new = dict(self.join.new)
        for path, (values, holder) in traced.items():
            new[path] = Column(jnp.broadcast_to(values, new[path].values.shape), holder)
        join = replace(self.join, call=call, new=new)
        columns = {at: new[at] for at in join.axes} if self.splice.rows else join.columns(1)
        both = with_columns(call, columns)
        fitted = replace(self.splice.fitted, call=with_columns(call, join.columns(0)))
        joined = replace(fitted, call=_viewed(join, both, 1) if self.has_views else both)
        return replace(self.splice, fitted=fitted, joined=joined)


@dataclass(frozen=True)
class Repairs:
    trials: Trials
    before: Trial  # of the fitted rows
    new_groups: bool

    def of(self, join: Join) -> Iterator[Repair | set[str]]:
        """Each way that the model runs under, or the sites at which that way is wrong.

        The fitted rows must come out as they were. The new rows must come out the same from a
        second call that has them twice: so they depend neither on their place nor on each other,
        and a drift of another size was undone alike. An unseen label must make no difference.
        """
        old = self.before.reading
        for mends, views in product((True, False), repeat=2):
            if not (first := self._read(join, 1, mends, views)):
                continue
            splice, whole = first
            failed = whole.unlike_start(old)
            if not whole.essential(failed):
                blocks = self._new_latents(whole)
                if blocks is None:
                    continue
                if not (second := self._read(join.with_seen_labels(), 2, mends, views, blocks)):
                    continue
                failed |= whole.unlike_end(old, second[1])
                failed |= set() if whole.essential(failed) else self.slips(join, mends, views)
            splice = replace(splice, blocks=1, dropped=failed | whole.summaries(old))
            yield whole.essential(failed) or Repair(join, splice, views)

    def slips(self, join: Join, mends: bool = False, views: bool = False) -> set[str]:
        """The sites that change for fitted rows, beside as many again that lie at one end.

        A few new rows may move a cut point past themselves, and past no fitted row.
        """
        if not (pulled := join.pulled_up()):
            return set()
        copies = max((-(-old // new) for old, new in join.sizes.items() if new), default=1)
        found = self._read(pulled, copies, mends, views, whole=True)
        if not found or found[1].undefined - self.before.reading.undefined:
            return set()  # the values are beyond what the model takes
        return found[1].essential(found[1].unlike_start(self.before.reading))

    def of_series(self, join: Join) -> Repair | None:
        """New rows that go on from the fitted ones are their own joined call."""
        old = self.before.reading
        for views in (True, False):
            if found := self._read(join, 0, True, views):
                splice, whole = found
                if not whole.essential(failed := whole.unlike_start(old)):
                    dropped = failed | whole.summaries(old)
                    return Repair(join, replace(splice, dropped=dropped), views)
        return None

    def in_place(self, join: Join) -> Repair | None:
        """For a model that takes only as many rows as it had, whose statistics JAX computes.

        What has no axis of rows is the fitted call's. If the model is then row-wise in the
        changed columns, each row has what it would have had among the fitted ones.
        """

        def on_device(columns: Columns) -> dict[Path, Column]:
            changed = {at: columns[at] for at in join.changed if columns[at].holder != "number"}
            return {**columns, **{at: Column(x.values, "jax") for at, x in changed.items()}}

        join = replace(join, fitted=on_device(join.fitted), new=on_device(join.new))
        if not isinstance(before := self.trials.run(partial(join.columns, 0)), Trial):
            return None
        call = with_columns(join.call, {at: join.new[at] for at in join.axes})
        splice = Splice(before.rerun, before.rerun, (), True, 0, rows=join.copied)
        held = Trials(
            replace(before.rerun, call=call),
            self.trials.points,
            lambda x: replace(splice, joined=x),
        )
        if not isinstance(found := held.run(), Trial) or any(
            linked_sites(held, found.reading, join.changed)
        ):
            return None
        sums = [
            k
            for k, x in found.reading.sites.items()
            if x.kind == "deterministic" and not join.copied & {*x.shape}
        ]
        return Repair(join, replace(splice, joined=found.rerun, dropped=sums), False)

    def _new_latents(self, whole: Reading) -> dict[str, Shape] | None:
        """The shapes of new groups' latents. None if they are not apart from the fitted groups'."""
        shapes = {}
        for name, site in self.before.reading.sites.items() if self.new_groups else ():
            sizes = list(zip(site.shape, whole.sites[name].shape, strict=True))
            if site.kind in ("fresh", "factor") and all(a == b for a, b in sizes):
                return None
            if site.kind == "fresh":
                shapes[name] = tuple(b - a or b for a, b in sizes)
        return shapes

    def _read(
        self,
        join: Join,
        copies: int,
        mends: bool,
        views: bool,
        blocks: Mapping[str, Shape] | None = None,
        whole: bool = False,
    ) -> tuple[Splice, Reading] | None:
        """The last of several copies of the new rows, unless ``whole``; or else all the rows."""
        fitted = replace(self.before.rerun, copied=join.copied)

        def read(form: Call) -> tuple[Splice, Reading]:
            raw = [x for x in columns_of(form).values() if x.values.ndim]
            rerun = replace(fitted, call=_viewed(join, form, copies) if views else form)
            splice = Splice(fitted, rerun, raw, mends, copies * (copies > 1 and not whole))
            trace = partial(splice, filler=filler(blocks))
            return splice, Reading.of(trace, rerun, self.trials.points)

        found = attempt(join.call, partial(join.columns, copies) if copies else dict, read)
        return None if isinstance(found, ValueError) else found


def _viewed(join: Join, call: Call, copies: int) -> Call:
    """With no copies, the call is the new one, which continues the fitted rows."""
    lengths = {old + copies * new if copies else new: old for old, new in join.sizes.items()}
    return with_fitted_statistics(call, lengths)
