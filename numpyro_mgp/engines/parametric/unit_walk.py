"""Paths whose steps are new units with latents of their own, along the marginal score.

The model can only be run on all its units at once. So a stage of a path simulates one new unit in
the design of each observed one, and its steps draw from that pool. Within the pool the score's
mean and covariance are known exactly, which makes the path a martingale with the limit covariance
P⁻¹ at any sample size. A stage ends when the sample has grown by half.
"""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.primitives import Messenger

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import KEY, as_key, key_data
from numpyro_mgp.compute.tracing import Program, map_in_batches
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.engines.paths import PathInputs
from numpyro_mgp.engines.schedule import Schedule, recorded_steps
from numpyro_mgp.model.families import CENSORED
from numpyro_mgp.model.sites import Message, constrain, read_site, simulate, trace_model
from numpyro_mgp.structure.marginal import Marginal
from numpyro_mgp.structure.owners import Structure
from numpyro_mgp.structure.simulable import simulated_sites


@dataclass(frozen=True)
class UnitWalk:
    pool: Program  # global parameters, key -> the new units' scores, by (unit, parameter)
    schedule: Schedule

    @classmethod
    def create(
        cls, whole: Structure, marginal: Marginal | None, schedule: Schedule, remedy: str
    ) -> "UnitWalk":
        model, names = whole.probe.model, simulated_sites(whole, remedy)
        call = replace(model.call, model=_Uncensored(model.call.model))

        def outcomes_at(position: jax.Array, key: jax.Array) -> Tree:
            held = {k: x for k, x in model.unravel(position).items() if k not in whole.redrawn}
            keys = jax.random.split(as_key(key), len(names) + 1)
            trace = trace_model(call, constrain(held), keys[-1])
            return {k: simulate(read_site(trace[k]), keys[i]) for i, k in enumerate(names)}

        new_outcomes = model.trace(outcomes_at, KEY)
        terms = model.terms_by_site(call, new_outcomes.shapes)
        # Imputed values are covariates, which a new unit takes from an observed one.
        imputed = set(whole.local_sites) - set(whole.redrawn)
        impute = marginal.integral.sampler(marginal.order) if marginal and imputed else None

        def scores(theta: jax.Array, key: jax.Array) -> jax.Array:
            position = theta if marginal is None else marginal.integral.position(theta)
            if impute:
                own = jax.random.key_data(jax.random.fold_in(as_key(key), len(names) + 1))
                position = impute(theta, own, jnp.ones(len(whole.term_owners)))
            outcomes = new_outcomes(position, key)

            def by_unit(theta: jax.Array) -> jax.Array:
                if marginal is None:
                    flat = ravel_pytree(terms(model.unravel(theta), outcomes))[0]
                    return jax.ops.segment_sum(flat, whole.rows.of_term, whole.rows.count)
                logs = marginal.integral.log_likelihoods(
                    theta, marginal.order, lambda x: terms(x, outcomes)
                )
                return logs[: whole.units.count]

            return jax.jacfwd(by_unit)(theta)

        shape = marginal.integral.theta_shape if marginal else model.position_shape
        return cls(Program.trace(scores, shape, KEY).fold(), schedule)

    @property
    def width(self) -> int:
        count, size = self.pool.shapes.shape
        return size * max(size, count, self.schedule.single)

    def advance(self, states: Tree, inputs: PathInputs, room: int) -> dict[str, Tree]:
        """``states`` are each bag's start and its rows' weights."""
        (positions, roots), weights = states
        rngs, num_paths = (
            [np.random.default_rng(x.ravel()) for x in inputs.key],
            inputs.key.shape[1],
        )
        # Until the paths of a bag part, one pool serves them all.
        path, roots = positions[:, None, None].astype(float), roots[:, None].astype(float)
        along, done = [np.repeat(path, num_paths, 1)], 0
        while done < self.schedule.single:
            length = min((weights.shape[1] + done + 1) // 2, self.schedule.single - done)
            pools = self._pools(path[:, :, -1], rngs)
            stage = partial(_stage, length=length, num_paths=num_paths)
            moves, roots = map(np.stack, zip(*map(stage, rngs, pools, weights, roots), strict=True))
            along.append(path := path[:, :, -1:] + moves)
            done += length
        last = along[-1][:, :, -1]
        if self.schedule.rest:
            noise = np.stack([rng.normal(size=last.shape[1:]) for rng in rngs])
            last = last + (roots @ noise[..., None])[..., 0]
        paths = None
        if self.schedule.is_recorded:
            paths = np.concatenate(along, 2)[:, :, recorded_steps(done)].astype(float_dtype())
        return {"estimate": last.astype(float_dtype()), "paths": paths, "simulated": None}

    def _pools(self, thetas: np.ndarray, rngs: list[np.random.Generator]) -> np.ndarray:
        keys = np.concatenate([key_data(rng, thetas.shape[1]) for rng in rngs])
        flat = thetas.reshape(len(keys), -1).astype(float_dtype())
        scores = map_in_batches(self.pool, len(keys), lambda i: (flat[i], keys[i]))
        return scores.reshape(*thetas.shape[:2], *scores.shape[1:]).astype(float)


def _stage(
    rng: np.random.Generator,
    scores: np.ndarray,
    weights: np.ndarray,
    roots: np.ndarray,
    length: int,
    num_paths: int,
) -> tuple[np.ndarray, np.ndarray]:
    """A bag's moves by (path, step, parameter), and the roots of P⁻¹ after them."""
    shares = weights / weights.sum(dtype=float)
    white = np.where(shares[:, None] > 0, scores, 0) @ roots
    white -= (shares @ white)[:, None]
    # In the eigenbasis each step adds its eigenvalue to a precision of 1. NaN stays in `white`.
    values, vectors = np.linalg.eigh(np.nan_to_num(white.mT * shares @ white))
    precisions = 1 + values.clip(0)[:, None] * np.arange(length + 1)[:, None]
    picks = rng.choice(len(shares), (num_paths, length, 1), p=shares)
    # The covariance of a step is then the fall in P⁻¹.
    steps = np.take_along_axis(white @ vectors, picks, 1)
    steps /= np.sqrt(precisions[:, :-1] * precisions[:, 1:])
    roots = roots @ vectors
    return steps.cumsum(1) @ roots.mT, roots / np.sqrt(precisions[:, -1:])


class _Uncensored(Messenger):
    """Future outcomes are seen in full."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "sample" or not msg["is_observed"]:
            return
        site = read_site(msg | {"value": 0})
        if isinstance(site.base, CENSORED):
            fn = site.base.base_dist.expand(site.shape).mask(site.mask).to_event(site.event_ndim)
            msg["fn"], msg["value"] = fn, jnp.ones(fn.shape())
