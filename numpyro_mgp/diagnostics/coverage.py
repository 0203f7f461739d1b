"""Repeated-sampling studies."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from numpyro_mgp.compute.seeds import Seed, as_key, key_data
from numpyro_mgp.data.call import Args, Argument, Kwargs
from numpyro_mgp.errors import DataError, check_count, collected_warnings, warn
from numpyro_mgp.fits.attributes import Attributes
from numpyro_mgp.fits.inference_data import Fit, group_of
from numpyro_mgp.fits.scalars import check_prob, entries
from numpyro_mgp.jobs import Placement
from numpyro_mgp.jobs.draws import saved_name
from numpyro_mgp.jobs.identity import digest
from numpyro_mgp.jobs.remote import AnyExecutor, model_lock

_MEASURES = ["coverage", "length", "bias"]

# A model's arguments, and the true values of posterior variables by name.
Simulated: TypeAlias = tuple[Args, Kwargs, Mapping[str, ArrayLike]]


class Runnable(Protocol):
    def run(
        self, rng_key: jax.Array, /, *args: Argument, **kwargs: Argument
    ) -> Fit | dict[str, Fit]: ...


def coverage(
    rng_key: jax.Array,
    methods: Mapping[str, Runnable],
    simulate: Callable[[jax.Array], Simulated],
    num_replications: int = 200,
    *,
    prob: float = 0.95,
    by_replication: bool = False,
    executor: AnyExecutor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    chunk_size: int | None = None,
    progress_bar: bool | None = None,
) -> pd.DataFrame:
    """Fit every method to the same simulated data sets, and score its intervals.

    Args:
        rng_key: seeds the data sets and the fits.
        methods: by name. Each is anything with a ``run``, such as `compare`'s result.
        simulate: takes a key and returns ``(args, kwargs, truth)``: what ``run`` takes,
            and the true values of posterior variables, by name.
        num_replications: the data sets. A coverage of 0.95 has a standard error of 0.015 at 200.
        prob: the probability of the equal-tailed intervals.
        by_replication: return each replication's scores, with its interval's ``lower``
            and ``upper`` ends, and not their means.
        executor, checkpoint, chunk_size: as for `bag`, with replications for bags.
        progress_bar: by default, a bar appears once the study has proved slow.

    Returns:
        By (method, parameter): ``coverage``, ``length`` and ``bias``, each with a standard
        error ``_se``, and the median ``seconds`` of a fit. If `compare` fell back to another
        engine or left a fit out, a last column, ``note``, says which and how often.

    Example:
        >>> import jax, numpyro_mgp as mgp
        >>> def simulate(key):
        ...     return (jax.random.normal(key, (30,)),), {}, {"mean": 0.0}
        >>> methods = {"MGP": mgp.MGP(mgp.engines.GaussianMean())}
        >>> table = mgp.coverage(jax.random.key(0), methods, simulate, num_replications=5)
        >>> list(table.index), list(table.columns[:4])
        ([('MGP', 'mean')], ['coverage', 'coverage_se', 'length', 'length_se'])
    """
    check_count("num_replications", num_replications, minimum=2)
    check_prob(prob)
    if not isinstance(methods, Mapping) or {hasattr(m, "run") for m in methods.values()} != {True}:
        raise DataError('Pass `methods` as a dict, such as `{"Bayes": mgp.Bayes(model)}`.')
    study = _Study(Seed.from_key(rng_key), list(methods.items()), simulate, prob)
    placement = Placement(executor, checkpoint, chunk_size)
    identity = {} if checkpoint is None else study.identity()
    with placement.open(lambda: replace(study, is_shared=True), identity, progress_bar) as tasks:
        items = range(num_replications)
        results = tasks.map("Replications", _replications, study, None, items, threads=False)
    records = []
    for index, (fits, messages) in enumerate(map(json.loads, results)):
        for message in messages:
            warn(message)
        for place, part, scores, note, seconds in fits:
            records += [(study.label(place, part), *x, index, seconds, note) for x in scores]
    names = ["method", "parameter", *_MEASURES, "lower", "upper", "replication", "seconds", "note"]
    table = pd.DataFrame(records, columns=names).set_index([*names[:2], "replication"])
    if not by_replication:
        groups = table.groupby(names[:2], sort=False)
        summaries = {"": groups[_MEASURES].mean(), "_se": groups[_MEASURES].sem()}
        columns = {m + suffix: x[m] for m in _MEASURES for suffix, x in summaries.items()}
        notes = groups["note"].agg(_tally, num_replications)
        table = pd.DataFrame({**columns, "seconds": groups["seconds"].median(), "note": notes})
    if table["note"].eq("").all():
        del table["note"]
    table.attrs["prob"] = prob
    return table


def _tally(notes: pd.Series, total: int) -> str:
    """A mean that is partly of copies, or of only some replications, says so."""
    counts = {**notes[notes != ""].value_counts(), "missing": total - len(notes)}
    return "; ".join(f"{note} in {count} of {total}" for note, count in counts.items() if count)


@dataclass(frozen=True)
class _Study:
    seed: Seed
    methods: list[tuple[str, Runnable]]
    simulate: Callable[[jax.Array], Simulated]
    prob: float
    is_shared: bool = False  # whether other threads may be running replications too

    def label(self, place: int, part: str | None) -> str:
        """A fit's name, from its method's place and its key if the method gives several."""
        return self.methods[place][0] if part is None else f"{self.methods[place][0]} {part}"

    def identity(self) -> dict[str, str]:
        """A method can be anything with a ``run``, so it is known by its first results."""
        fits, _ = self.replicate(0)
        return {
            "key": digest(self.seed),
            "settings": digest(([name for name, _ in self.methods], self.prob)),
            "methods or simulated data": digest([fit[:-1] for fit in fits]),
        }

    def replicate(self, index: int) -> tuple[list[Any], list[str]]:
        """Each fit's place, part, scores, note and seconds, and the warnings that they gave."""
        data_key, run_key = map(as_key, key_data(self.seed[index].generator(), 2))
        args, kwargs, truth = _checked(self.simulate(data_key))
        results = []
        with collected_warnings() as messages:
            for place, (name, method) in enumerate(self.methods):
                start = perf_counter()
                try:
                    fits = method.run(run_key, *args, **kwargs)
                except Exception as error:
                    error.add_note(f"In replication {index} of the study, for method '{name}'.")
                    raise
                seconds = perf_counter() - start
                for part, fit in fits.items() if isinstance(fits, dict) else [(None, fits)]:
                    scores = _scores(self.label(place, part), fit, truth, self.prob)
                    results.append((place, part, scores, Attributes.of(fit).fallback, seconds))
        return results, messages


def _replications(study: _Study, _: None) -> Callable[[list[int]], np.ndarray]:
    def run(indices: list[int]) -> np.ndarray:
        with model_lock if study.is_shared else nullcontext():
            return np.array([json.dumps(study.replicate(index)) for index in indices])

    return run


def _checked(result: Any) -> Simulated:
    kinds = (tuple, list), Mapping, Mapping
    complete = isinstance(result, tuple | list) and len(result) == 3
    if not (complete and all(map(isinstance, result, kinds)) and result[2]):  # type: ignore[arg-type]
        raise DataError(
            "`simulate` must return (args, kwargs, truth): a tuple and two dicts, such as "
            '`(X,), {"y": y}, {"beta": beta}`.'
        )
    return result


def _scores(
    method: str, fit: Fit, truth: Mapping[str, ArrayLike], prob: float
) -> list[tuple[Any, ...]]:
    """For each scalar that has a true value: its label, the measures and its interval."""
    posterior, truth = group_of(fit), {saved_name(name): x for name, x in truth.items()}
    scores: list[tuple[Any, ...]] = []
    for name in (name for name in truth if name in posterior.data_vars):
        draws, shape = entries(posterior[name]), posterior[name].shape[2:]
        target = np.asarray(truth[name], float)
        if (target.ndim and target.shape != shape) or not np.isfinite(target).all():
            raise DataError(
                f"The truth for '{name}' has shape {target.shape}. Return finite values of "
                f"shape {shape}, as the posterior of '{method}' has."
            )
        values = np.reshape(list(draws.values()), (len(draws), -1)).astype(float)
        low, high = np.quantile(values, [(1 - prob) / 2, (1 + prob) / 2], axis=1)
        target = target.ravel()
        covered = 1.0 * ((low <= target) & (target <= high))
        scores += zip(draws, covered, high - low, values.mean(1) - target, low, high, strict=True)
    if missing := set(truth) - set(posterior.data_vars):
        raise DataError(
            f"The truth names {sorted(missing)}, but the posterior of '{method}' has only "
            f"{list(posterior.data_vars)}. Return true values for those alone."
        )
    return scores
