"""Try the model on calls that we make up, any of which it may reject."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from numpyro_mgp.compute.precision import PrecisionError
from numpyro_mgp.data.call import Call
from numpyro_mgp.fitting.preprocessing.reading import Reading, filler
from numpyro_mgp.fitting.preprocessing.rerun import Point, Rerun
from numpyro_mgp.model.conversion import first_form

Result = TypeVar("Result")


class Trial(NamedTuple):
    rerun: Rerun  # in the form of the arguments that the model accepts
    reading: Reading


@dataclass(frozen=True)
class Trials:
    rerun: Rerun  # with the new rows
    points: Sequence[Point]

    def run(self, call: Call, copied: Collection[int] = ()) -> Trial | ValueError:
        def read(form: Call) -> Trial:
            rerun = replace(self.rerun, call=form, copied=copied)
            return Trial(rerun, Reading.of(partial(rerun, filler=filler()), rerun, self.points))

        return attempt(call, read)


def attempt(call: Call, fn: Callable[[Call], Result]) -> Result | ValueError:
    """An error only rules this call out."""
    try:
        with np.errstate(all="ignore"):
            return first_form(call, fn)
    except PrecisionError:
        raise
    except ValueError as error:
        return error
