"""BayesBag: short chains on every bag, audited and redone as needed."""

import jax
import numpy as np

from numpyro_mgp.compute.batching import stack
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.errors import ModelError, warn
from numpyro_mgp.jobs import Job, by_draw
from numpyro_mgp.jobs.draws import Attrs
from numpyro_mgp.jobs.tasks import Batch
from numpyro_mgp.mcmc.bag_chains import MIN_BURN_IN, BagChains, BagSchedule, DensitySource, Tuning
from numpyro_mgp.mcmc.convergence import drift

_MAX_BURN_IN = 400
_AUDIT_R_HAT = 1.2  # two short chains that agree reach 1.1 by chance
_MAX_DRIFT = 4.0
_MAX_THINNING = 10
_NUM_ROUNDS = 3


def sample_bags(
    sampler: DensitySource,
    job: Job,
    tuning: Tuning,
    burn_in: int | None,
    width: int,
    bags: np.ndarray | None,
) -> tuple[np.ndarray, dict[str, np.ndarray], Attrs]:
    """Positions and statistics for the draws of these bags, or of all, and the audit's findings.

    ``width`` bags advance in one compiled call, and all wait for the longest trajectory.
    """
    schedule = safe = _schedule(tuning, tuning["time"])
    if burn_in is not None:
        schedule = safe._replace(burn_in=int(burn_in))
    indices = np.array(job.indices) if bags is None else bags
    # A pilot that never converged has no tuning to trust, so each bag has its own at once.
    schedule = schedule._replace(shared=tuning["converged"])
    for attempt in range(_NUM_ROUNDS):
        schedule = schedule._replace(attempt=attempt)
        context = {"tuning": tuning, "schedule": schedule._asdict(), "width": width}
        fits = job.map("Bags", _fits, sampler, context, width, indices.tolist())
        first, last = (_with_distance(tuning, x) for x in fits["features"].swapaxes(0, 1))
        audited = indices[_extremes(fits, last[:, -1])].tolist()
        audits = job.map("Audit", _audits, sampler, context, bags=audited)
        time, disagreement = audits["time"].max(), audits["r_hat"].max()
        drifting = drift(first, last)
        # Two autocorrelation times leave about 2% of the start's pull.
        too_short = schedule.shared and schedule.burn_in < 2 * time
        passed = not too_short and drifting < _MAX_DRIFT and disagreement < _AUDIT_R_HAT
        if passed or not schedule.shared:
            break
        longer = _schedule(tuning, max(time, safe.burn_in / 5, 2 * schedule.burn_in / 5))
        schedule = longer._replace(shared=attempt < _NUM_ROUNDS - 2)
    _check_moved(fits["stats"], indices, len(job.indices))
    positions, stats = jax.tree.map(by_draw, (fits["positions"], fits["stats"]))
    stats["audited"] = np.repeat(np.isin(indices, audited), job.num_draws)
    if not passed:
        warn(
            "Long chains on the most extreme bags disagree with the short ones, even with "
            f"each bag tuned on its own (R-hat {disagreement:.2f}, drift {drifting:.1f}). "
            "Those posteriors have several modes or mix badly: reparameterise the model."
        )
    attrs = {
        "burn_in": schedule.burn_in,
        "thinning": schedule.thinning,
        "audit_rounds": attempt + 1,
        "audit_passed": int(passed),
        "audit_r_hat": disagreement,
        "audit_autocorrelation_time": time,
        "audit_drift": drifting,
    }
    return positions, stats, attrs


def _fits(sampler: DensitySource, job: Job, context: Tree) -> Batch:
    chains = BagChains.create(sampler, job, context)
    return lambda members: stack(chains.fit(members))


def _audits(sampler: DensitySource, job: Job, context: Tree) -> Batch:
    chains = BagChains.create(sampler, job, context)
    return lambda members: stack(list(map(chains.audit, members)))


def _schedule(tuning: Tuning, time: float) -> BagSchedule:
    """``time`` is an autocorrelation time. The log density's is often the longest."""
    burn_in = np.clip(round(5 * time), MIN_BURN_IN, _MAX_BURN_IN)
    # A bag's few draws show its variance only if its parameters barely remember the last.
    thinning = max(time // 2, round(tuning["parameter_time"]))
    return BagSchedule(int(burn_in), int(np.clip(thinning, 1, _MAX_THINNING)))


def _with_distance(tuning: Tuning, draws: np.ndarray) -> np.ndarray:
    """Features, and their distance from the pilot, which grows while a chain leaves it."""
    scaled = (draws[:, :-1] - tuning["mean"]) / tuning["sd"]
    return np.column_stack([draws, np.sum(scaled**2, axis=1)])


def _extremes(fits: Tree, distances: np.ndarray) -> list[int]:
    """The bags least like the pilot, of those that kept its metric if any did."""
    shared, steps = ~fits["stats"]["readapted"][:, 0], fits["step_size"]
    candidates = np.flatnonzero(shared if shared.any() else ~shared)
    scores = distances, steps, -steps, fits["stats"]["n_steps"].mean(1)
    return sorted({int(candidates[score[candidates].argmax()]) for score in scores})


def _check_moved(stats: dict[str, np.ndarray], indices: np.ndarray, total: int) -> None:
    lp, acceptance = (stats[k].mean(1) for k in ("lp", "acceptance_rate"))
    stuck = indices[~np.isfinite(lp) | ~(acceptance > 0.01)]
    if not np.isfinite(lp).all() or len(stuck) > 0.05 * total:
        raise ModelError(
            f"The sampler is stuck in bags {stuck[:5].tolist()}, even "
            "after tuning for each. Their posteriors may be improper: use proper priors, "
            'or `weights="dirichlet"`, which keeps every row in every bag.'
        )
