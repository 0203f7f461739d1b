"""Try the model on calls that we make up, any of which it may reject."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from numpyro_mgp.compute.precision import PrecisionError
from numpyro_mgp.data.call import Call
from numpyro_mgp.data.columns import Columns, with_columns
from numpyro_mgp.errors import DataError
from numpyro_mgp.fitting.preprocessing.reading import Reading, filler
from numpyro_mgp.fitting.preprocessing.rerun import ModelTrace, Point, Rerun
from numpyro_mgp.model.conversion import first_form

Result = TypeVar("Result")


class Trial(NamedTuple):
    rerun: Rerun  # in the form of the arguments that the model accepts
    reading: Reading


@dataclass(frozen=True)
class Trials:
    rerun: Rerun  # with the new rows
    points: Sequence[Point]
    # Stands between each call and its reading, as a repair that is on trial does.
    wrap: Callable[[Rerun], Callable[..., ModelTrace]] = lambda rerun: rerun

    def run(
        self, columns: Callable[[], Columns] = dict, copied: Collection[int] = ()
    ) -> Trial | ValueError:
        """Read the new call with these columns."""

        def read(form: Call) -> Trial:
            rerun = replace(self.rerun, call=form, copied=copied)
            trace = partial(self.wrap(rerun), filler=filler())
            return Trial(rerun, Reading.of(trace, rerun, self.points))

        return attempt(self.rerun.call, columns, read)


def attempt(
    call: Call, columns: Callable[[], Columns], fn: Callable[[Call], Result]
) -> Result | ValueError:
    """An error, even in putting the columns together, only rules this call out."""
    try:
        with np.errstate(all="ignore"):
            return first_form(with_columns(call, columns()), fn)
    except PrecisionError:
        raise
    except Exception as error:
        return error if isinstance(error, ValueError) else DataError(str(error))
