"""The ways to hold a model's statistics in a joined call, each certified before it is used."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from numpyro_mgp.data.call import Call
from numpyro_mgp.data.columns import with_columns
from numpyro_mgp.fitting.preprocessing.fitted_views import with_fitted_statistics
from numpyro_mgp.fitting.preprocessing.joining import Join
from numpyro_mgp.fitting.preprocessing.reading import Reading, filler
from numpyro_mgp.fitting.preprocessing.rerun import Shape
from numpyro_mgp.fitting.preprocessing.splice import Splice
from numpyro_mgp.fitting.preprocessing.trials import Trial, Trials, attempt


@dataclass(frozen=True)
class Repair:
    join: Join
    splice: Splice
    has_views: bool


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
            splice = replace(splice, blocks=1, dropped=failed | whole.summaries(old))
            yield whole.essential(failed) or Repair(join, splice, views)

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
    ) -> tuple[Splice, Reading] | None:
        """All the rows or, with two copies of the new ones, the last."""
        columns = join.columns(copies) if copies else join.new
        raw = [x for x in columns.values() if x.values.ndim]
        fitted = replace(self.before.rerun, copied=join.copied)

        def read(form: Call) -> tuple[Splice, Reading]:
            rerun = replace(fitted, call=viewed(join, form, copies) if views else form)
            splice = Splice(fitted, rerun, raw, mends, copies * (copies > 1))
            trace = partial(splice, filler=filler(blocks))
            return splice, Reading.of(trace, rerun, self.trials.points)

        found = attempt(with_columns(join.call, columns) if copies else join.call, read)
        return None if isinstance(found, ValueError) else found


def viewed(join: Join, call: Call, copies: int) -> Call:
    """With no copies, the call is the new one, which continues the fitted rows."""
    lengths = {old + copies * new if copies else new: old for old, new in join.sizes.items()}
    return with_fitted_statistics(call, lengths)
