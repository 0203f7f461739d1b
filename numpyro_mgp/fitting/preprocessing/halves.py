"""Rows that have no columns to join: lists of records or of groups, sparse matrices and the like.

They can be predicted only if no row affects another, which each half of them shows.
"""

from dataclasses import replace
from math import prod

from numpyro_mgp.data.call import Call
from numpyro_mgp.data.columns import Columns, Path, are_equal, columns_of
from numpyro_mgp.data.sequences import sequences_of, with_rows
from numpyro_mgp.errors import ModelError
from numpyro_mgp.fitting.preprocessing.reading import Reading
from numpyro_mgp.fitting.preprocessing.trials import Trial, Trials


def has_other_sequences(call: Call, fitted: Columns) -> bool:
    """Whether one is known to have changed, so that the fitted call cannot be made again."""
    return any(_under(path, fitted) for path in _unseen(call, fitted))


def check_halves(trials: Trials, fitted: Columns) -> None:
    unseen = _unseen(trials.rerun.call, fitted)
    if not unseen or not isinstance(whole := trials.run(), Trial):
        return
    for length in dict.fromkeys(unseen.values()):
        if _are_linked(trials, whole.reading, length):
            name = ".".join(next(at for at, n in unseen.items() if n == length))
            raise ModelError(
                f"The rows of `{name}` may affect one another, as they do if the model centres or "
                "codes them, and in this form they cannot be given the fitted statistics. Fit and "
                "predict with arrays or a data frame, or preprocess outside the model and pass at "
                "least two rows."
            )


def _unseen(call: Call, fitted: Columns) -> dict[Path, int]:
    new = columns_of(call)
    return {at: n for at, n in sequences_of(call).items() if not _is_seen(at, new, fitted)}


def _under(path: Path, columns: Columns) -> Columns:
    return {at: x for at, x in columns.items() if at[: len(path)] == path}


def _is_seen(path: Path, new: Columns, fitted: Columns) -> bool:
    """Whether it holds what it did, or else arrays in the fitted places, which can be joined."""
    own = _under(path, new)
    if not own or own.keys() != _under(path, fitted).keys():
        return False
    return all(x.values.ndim or are_equal(x, fitted[at]) for at, x in own.items())


def _are_linked(trials: Trials, whole: Reading, length: int) -> bool:
    total, halves = _num_outcomes(whole), (slice(length // 2), slice(length // 2, None))
    if length < 2:  # one row cannot show that it is free of others
        return total == length
    try:
        first, second = (_part(trials, length, half) for half in halves)
    except (TypeError, NotImplementedError):  # nor can rows that cannot be sliced
        return total == length
    if not first or not second or _num_outcomes(first) + _num_outcomes(second) != total:
        return False  # they are settings
    if first.sites.keys() == second.sites.keys() == whole.sites.keys():
        return not whole.is_union_of(first, second)
    return bool(whole.essential(whole.unlike_start(first) & first.sites.keys()))


def _part(trials: Trials, length: int, part: slice) -> Reading | None:
    call = with_rows(trials.rerun.call, length, part)
    found = replace(trials, rerun=replace(trials.rerun, call=call)).run()
    return found.reading if isinstance(found, Trial) else None


def _num_outcomes(reading: Reading) -> int:
    return sum(prod(x.shape) for x in reading.sites.values() if x.kind in ("observed", "drawn"))
