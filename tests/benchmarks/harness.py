"""Time each job in a process of its own, so that its first call pays for all its compilation."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size

_ENOUGH = 5  # seconds of repeat calls


class Answer(NamedTuple):
    """Draws of one scalar, by (independent batch, draw), or one number.

    A baseline may do a share of the job. ``seconds`` is the part of its time that grows with
    its draws, and is scaled until its Monte Carlo error is that of the job.
    """

    draws: Any
    seconds: float = 0.0
    is_chain: bool = False  # the batches are chains, so effective sizes are compared


class Case(NamedTuple):
    """``job`` and ``baseline`` do untimed preparation, and return a function of a seed."""

    name: str
    job: Callable
    baseline: Callable | None = None
    baseline_name: str = ""
    repeats: int = 3


class Timing(NamedTuple):
    first: float
    repeat: float
    gigabytes: float
    answers: list[Answer]


def measure(prepare, repeats):
    global _PREPARE
    _PREPARE = prepare
    # A fork is safe, since the parent has imported JAX but never run it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measure, repeats).result()


def _measure(repeats):
    call, times, answers = _PREPARE(), [], []
    while len(times) <= repeats and sum(times[1:]) < _ENOUGH:
        start = time.perf_counter()
        answer = call(len(times))
        answer = answer if isinstance(answer, Answer) else Answer(answer)
        answers.append(answer._replace(draws=np.asarray(answer.draws, float)))
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return Timing(times[0], np.median(times[1:]) if repeats else np.nan, peak, answers)


def at_equal_error(baseline, job):
    """The baseline's first and repeat times, had it made as many effective draws as the job."""
    if not baseline.answers[0].seconds:
        return baseline.first, baseline.repeat
    size = effective_sample_size if baseline.answers[0].is_chain else np.size
    ours, theirs = (np.mean([size(a.draws) for a in x.answers]) for x in (job, baseline))
    more = (ours / theirs - 1) * np.median([a.seconds for a in baseline.answers])
    return baseline.first + more, baseline.repeat + more


def gap(baseline, job):
    """How the answers differ: in standard errors of the mean or the variance, or as a share."""
    if not job.answers[0].draws.ndim:
        ours, theirs = (np.mean([a.draws for a in x.answers]) for x in (job, baseline))
        return f"{abs(ours / theirs - 1):.0%}"
    (a, a_error), (b, b_error) = _moments(job.answers), _moments(baseline.answers)
    return f"{np.max(np.abs(a - b) / np.hypot(a_error, b_error)):.1f} SE"


def _moments(answers):
    draws = np.concatenate([answer.draws for answer in answers])
    if draws.shape[1] >= 500:  # long chains, whose tenths are nearly independent
        draws = draws.reshape(10 * len(draws), -1)
    moments = np.stack([draws.mean(1), np.mean((draws - draws.mean()) ** 2, 1)])
    return moments.mean(1), moments.std(1, ddof=1) / np.sqrt(len(draws))


def by_batch(fit, name, *index):
    """A fit's draws of one scalar, by bag or by chain."""
    values = fit["posterior"][name].values[:, :, *index]
    return values.reshape(fit["posterior"].attrs.get("num_bags", len(values)), -1)
