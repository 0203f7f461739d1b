"""Rows that each stand for many independent units: a table of counts, or a Binomial's trials."""

from typing import NamedTuple

import numpy as np

from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.structure.data_sites import ObservedSites
from numpyro_mgp.structure.doubts import MIN_CLUSTERS, listed, readings
from numpyro_mgp.structure.rows import Rows


class Table(NamedTuple):
    counts: np.ndarray  # by (row, class of outcome)
    trial_sites: tuple[str, ...]  # whose terms are split by class


def trial_counts(observed: ObservedSites, name: str) -> np.ndarray | None:
    """By (term, class), if the site counts the outcomes of more than one trial."""
    counts = observed.probe.model.known["trials"].get(name, [None])[0]
    if counts is None or not _is_whole(counts.sum(-1)) or (counts % 1).any():
        return None
    return counts.reshape(-1, counts.shape[-1])


def count_doubt(observed: ObservedSites, rows: Rows) -> ModelError | None:
    """Whole-number weights may be counts of rows or survey weights, which differ in variance."""
    for name in rows.sites:
        if (weights := _weights(observed, name)) is not None and _is_whole(weights):
            choices = {
                "frequencies=True": "they count independent units, as in a table",
                "frequencies=False": "each row is one unit, with a survey or other weight",
            }
            return readings(f"The terms of site '{name}' have whole-number weights.", choices)
    return None


def too_few_rows(observed: ObservedSites, rows: Rows) -> bool | ModelError:
    """True if only the trials can vary, and the error if the rows barely can.

    Resampling rows is otherwise right whether or not their trials are independent.
    """
    if any(trial_counts(observed, name) is None for name in rows.sites):
        return False
    owners = observed.probe.model.dependence.input_owners(rows.of_term)
    count, used = rows.present.sum(), owners != -1
    shares = count == 1 or (owners[used] < 0).any()
    if shares and count <= used.sum():
        return True
    if shares and count >= MIN_CLUSTERS:
        return False
    cause = f"Site {listed(list(rows.sites))} has {count} rows of counts"
    cause += ", too few to resample." if shares else ", which share no parameter."
    return readings(cause, {"frequencies=True": "the trials are independent, and are resampled"})


def find_table(observed: ObservedSites, rows: Rows, given: np.ndarray | None) -> Table:
    """Check the ``given`` frequencies against the model's own, or else take the model's."""
    parts: dict[int, np.ndarray] = {}
    trial_sites = []
    for name, (_, offset, length) in rows.sites.items():
        own = None if given is None else given[offset : offset + length]
        counts, is_split = _site_counts(observed, rows, name, own)
        trial_sites += [name] * is_split
        if offset in parts and (is_split or not np.array_equal(parts[offset], counts)):
            raise ModelError(
                f"Site '{name}' shares its rows with another, but not its counts, so they are "
                "not one table. Write one row for each unit, and leave out `frequencies`."
            )
        parts[offset] = counts
    table = np.zeros((rows.count, max(x.shape[1] for x in parts.values())), np.int64)
    for offset, counts in parts.items():
        table[offset : offset + len(counts), : counts.shape[1]] = counts
    if given is None and table.sum(1).max() < 2:
        raise ModelError(
            "`frequencies` is True, but no site is a Binomial or has whole-number weights. "
            "Put the outcome inside `numpyro.handlers.scale(scale=counts)`."
        )
    return Table(table * rows.present[:, None], tuple(trial_sites))


def _site_counts(
    observed: ObservedSites, rows: Rows, name: str, given: np.ndarray | None
) -> tuple[np.ndarray, bool]:
    """By (row, class), and whether the site's terms must be split by class."""
    probe, (_, offset, length) = observed.probe, rows.sites[name]
    row = rows.of_term[probe.slices[name]] - offset
    trials, weights = trial_counts(observed, name), _weights(observed, name)
    is_table, present = weights is not None and _is_whole(weights), row >= 0
    if trials is not None and len(trials) == length:
        matches = given is not None and np.array_equal(given[present], trials[present].sum(1))
        if matches or (given is None and not is_table):
            return trials, True
    row, stated = row[present], np.ones(present.sum()) if weights is None else weights[present]
    if given is None:
        given = np.ones(length)
        given[row] = stated if is_table else 1
    if weights is not None:  # any other factor in them is each unit's survey weight
        agrees = np.array_equal(stated > 0, given[row] > 0)
    elif probe.model.sites[name].kind == "factor":
        agrees = not probe.values[probe.slices[name]][present][given[row] == 0].any()
    else:
        agrees = bool(np.all(given[row] == probe.model.known["scales"].get(name, np.ones(1)).max()))
    if not agrees:
        raise DataError(
            f"Site '{name}' does not count its rows as often as `frequencies` says. Put it "
            "inside `numpyro.handlers.scale(scale=counts)`, or pass a Binomial's trials."
        )
    return given[:, None], False


def _weights(observed: ObservedSites, name: str) -> np.ndarray | None:
    """By term: a site's ``scale``, or what multiplies a model's only factor, if it varies."""
    model = observed.probe.model
    weights = model.known["scales"].get(name)
    if weights is None and observed.data_sites == [name] and model.sites[name].kind == "factor":
        program = model.terms.select(lambda terms: terms[name])
        data = dict(zip(program.graph.data, program.data, strict=True))
        for op in reversed(program.graph.ops):
            if op.primitive.name not in ("broadcast_in_dim", "convert_element_type", "neg"):
                found = [data[v] for v in op.inputs if v in data and op.primitive.name == "mul"]
                weights = np.abs(found[0]) if found else None
                break
    if weights is None or not np.ptp(weights):
        return None
    return np.broadcast_to(weights, model.sites[name].shape).ravel()


def _is_whole(counts: np.ndarray) -> bool:
    return bool(counts.min() >= 0 and counts.max() > 1 and (counts == counts.round()).all())
