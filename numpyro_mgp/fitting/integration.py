"""Fit a model with its local latents integrated out, check the integral, and draw them again."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from numpyro_mgp.compute.batching import stack
from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import key_data
from numpyro_mgp.compute.tracing import Program, map_in_batches
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.errors import DataError, ModelError, collected_warnings, warn
from numpyro_mgp.fitting.bound_model import BoundModel
from numpyro_mgp.jobs import Job, Tasks
from numpyro_mgp.jobs.draws import Draws
from numpyro_mgp.jobs.tasks import Batch, Stage, Subject
from numpyro_mgp.model.rounding import check_precision
from numpyro_mgp.structure.counted import within_weights
from numpyro_mgp.structure.integral import ORDERS, Integral

Bound = TypeVar("Bound", bound=BoundModel)
# A named tuple with the draws' unconstrained ``positions`` and the run's ``attrs``.
Positions: TypeAlias = Any

_NUM_CHECKED = 16
# Of the log density's error over the draws. No mean can be off by more of its SD than this.
_MAX_ERROR = 0.05
# With fewer units, or more nodes, NUTS samples the copies' own latents in less time.
_MANY_UNITS, _FEW_NODES = 50, 27


def by_best_route(
    sampler: Bound, job: Job, run: Callable[[Bound, Job], Positions], may_choose: bool
) -> Positions:
    """For a sampler that could also sample the local latents themselves.

    Without ``may_choose`` it does so unless the weights or a learning rate need the integral.
    """
    if sampler.request.integrated and sampler.structure.local_sites:
        return integrated(sampler, job, run, "Use `Sandwich`, or `tighten` a bagged fit.")
    if job.bags is None or (integral := sampler.integral) is None:
        return run(sampler, job)
    if not job.bags.weighting.whole:
        return integrated(sampler, job, run, 'Pass `weights="multinomial"`, which copies them.')
    if (
        not may_choose
        or sampler.units.count < _MANY_UNITS
        or integral.first_order ** len(integral.slots) > _FEW_NODES
    ):
        return run(sampler, job)
    with collected_warnings() as doubts:
        try:
            result = integrated(sampler, job, run, "")
        except ModelError as error:
            doubts.append(str(error))
    if not doubts:
        return result
    result = run(sampler, job)
    return result._replace(attrs={**result.attrs, "quadrature_reason": doubts[-1].strip()})


def integrated(
    sampler: Bound, job: Job, run: Callable[[Bound, Job], Positions], remedy: str
) -> Positions:
    """``run`` on the marginal model, again with more nodes if its draws show a need for them."""
    if (integral := sampler.integral) is None:
        raise refusal(sampler, str(Integral(sampler.structure).obstacle), remedy)
    order, needed = 0, integral.first_order
    while needed > order:
        order = needed
        tasks = _MarginalTasks(**vars(job.tasks), order=order)
        with collected_warnings() as messages:
            result = run(sampler.integrated(order), replace(job, tasks=tasks))
        positions = _completed(integral, order, job, result.positions)
        with np.errstate(divide="ignore"):
            slopes = np.nan_to_num(1 / positions.std(0), posinf=0)
        check_precision(sampler.probe.model, positions[0], slopes * (len(positions) > 9))
        needed, error = accurate_order(sampler, result.positions, order, remedy)
    for message in messages:
        warn(message)
    attrs = {**result.attrs, "quadrature_order": order, "quadrature_error": error}
    return result._replace(positions=positions, attrs=attrs)


def accurate_order(
    sampler: BoundModel, thetas: np.ndarray, least: int, remedy: str
) -> tuple[int, float]:
    """The first order that agrees with the next at some of these draws, and how closely."""
    integral = sampler.integral
    assert integral is not None
    points = thetas[np.linspace(0, len(thetas) - 1, _NUM_CHECKED).astype(int)]
    if any(integral.has_second_mode(theta, least) for theta in points[:: _NUM_CHECKED // 4]):
        raise refusal(sampler, "they have several modes given one unit's data", remedy)
    totals = cache(partial(integral.totals, points))
    for order in (x for x in integral.orders if x >= least):
        with np.errstate(invalid="ignore"):
            error = float(np.std(totals(order) - totals(ORDERS[ORDERS.index(order) + 1])))
        # A later run has draws of its own, at which it must pass too.
        if error * max(sampler.request.learning_rate, 1) < _MAX_ERROR / (1 + (order > least)):
            return order, error
    cause = f"quadrature of order {order} still moves the log density by {error:.2g}"
    raise refusal(sampler, cause, remedy)


def with_unit_likelihood(sampler: BoundModel, positions: np.ndarray, draws: Draws) -> Draws:
    """Give ``az.loo`` each unit's marginal likelihood, so that it predicts a new unit."""
    try:
        structure, integral = sampler.structure, sampler.integral
    except (ModelError, DataError):  # the model has no units, and an unbagged fit needs none
        return draws
    proper = {*structure.redrawn, *structure.imputed} >= set(structure.local_sites)
    if integral is None or structure.doubt or not proper:
        return draws
    thetas, count = positions[:, integral.is_global], structure.units.count
    try:
        order, _ = accurate_order(sampler, thetas, integral.first_order, "")
    except ModelError as error:
        warn(f"{error}So the log likelihood is each row's, given those values.")
        return draws
    logs = Program.trace(
        partial(integral.log_likelihoods, order=order), integral.theta_shape
    ).fold()
    terms = map_in_batches(logs, len(thetas), lambda i: (thetas[i],))[:, :count]
    name = "_".join(structure.outcome_sites)
    if (
        structure.units.kind != "rows"
        or draws.log_likelihood.get(name, terms.T).shape != terms.shape
    ):
        name += f"_by_{structure.units.kind[:-1]}"
        if structure.units.kind != "rows":  # in the order of the latents' own levels
            terms = terms[:, np.argsort(integral.slots[0, :count], kind="stable")]
    return replace(draws, log_likelihood={name: terms}, unmasked={})


def refusal(sampler: BoundModel, cause: str, remedy: str) -> ModelError:
    return ModelError(
        f"Sites {sampler.structure.local_sites} have values for each of the {sampler.units.kind}, "
        f"which cannot be integrated out, since {cause}. {remedy}"
    )


def _completed(integral: Integral, order: int, job: Job, thetas: np.ndarray) -> np.ndarray:
    """In a bag, latents are drawn under a bootstrap of their own unit's data, and so bagged too."""
    structure, dtype = integral.structure, float_dtype()

    def inputs(draws: np.ndarray) -> Tree:
        @cache
        def of_bag(index: int) -> tuple[np.ndarray, np.ndarray]:
            rng = job.seed["latents", job.indices[index]].generator()
            weights = (
                within_weights(structure, rng) if job.bags else np.ones(integral.is_prior.size)
            )
            return key_data(rng, job.num_draws), weights.astype(dtype)

        places = zip(*np.divmod(draws, job.num_draws), strict=True)
        own = stack([(of_bag(bag)[0][draw], of_bag(bag)[1]) for bag, draw in places])
        return thetas[draws].astype(dtype), *own

    program = integral.sampler(order)
    return map_in_batches(program, len(thetas), inputs, "Local latents", job.tasks.progress_bar)


@dataclass(frozen=True, kw_only=True)
class _MarginalTasks(Tasks):
    """Workers bind the whole model, so each stage first integrates it. Orders are saved apart."""

    order: int

    def once(self, name: str, compute: Callable[[], Tree]) -> Tree:
        return super().once(f"{name}-order-{self.order}", compute)

    def map(
        self, label: str, stage: Stage, subject: Subject, context: Tree, *args: Any, **kwargs: Any
    ) -> Tree:
        context = {"order": self.order, "context": context}
        return super().map(label, partial(_on_marginal, stage), subject, context, *args, **kwargs)


def _on_marginal(stage: Stage, subject: tuple[BoundModel, Job], context: Tree) -> Batch:
    sampler, job = subject
    return stage((sampler.integrated(context["order"]), job), context["context"])
