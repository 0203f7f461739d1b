"""Predictive resampling: the loop that runs any engine's paths, for any bags."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from numpyro_mgp.compute.batching import chunk_size, chunks, padded, stack
from numpyro_mgp.compute.runtime import float_dtype, parallel_map
from numpyro_mgp.compute.seeds import Seed, key_data
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.engines.paths import PathInputs
from numpyro_mgp.engines.schedule import Schedule
from numpyro_mgp.errors import ModelError, check_memory
from numpyro_mgp.jobs import Job, by_draw
from numpyro_mgp.jobs.tasks import Batch
from numpyro_mgp.resampling.units import Units
from numpyro_mgp.resampling.urn import draw_rows, draw_shares

_MIN_TASKS = 8
_MIN_HELD = 16  # paths whose rows are in memory at once, over all threads

# From some bags' counts of the units to each one's first state, and to dicts of arrays by bag.
Starter: TypeAlias = Callable[[Mapping[int, np.ndarray]], tuple[list[Tree], Tree]]


class Footprint(NamedTuple):
    """What one path needs, which sets how many run at once."""

    width: int  # the values in its largest array
    num_results: int
    reads_shares: bool = False  # `PathInputs.shares` costs O(n) a path
    max_bags: int | None = None  # in one block, if their starts set a limit


class PathSampler(Protocol):
    """An engine bound to its data. This is all that `run_paths` knows of it."""

    @property
    def units(self) -> Units: ...

    @property
    def schedule(self) -> Schedule: ...

    @property
    def float64(self) -> bool:
        """Whether to run in double precision, whatever JAX is set to."""

    @property
    def footprint(self) -> Footprint: ...

    def starter(self, job: Job, context: Tree) -> Starter: ...

    def advance(self, states: Tree, inputs: PathInputs, room: int) -> dict[str, Tree]:
        """From states by bag and inputs by (bag, path), results that include an "estimate".

        Every block has one shape, of at most ``room`` paths.
        """

    def not_finite(self, estimate: Tree) -> str:
        """The cause and a remedy, for draws that are NaN or infinite."""


def run_paths(
    sampler: PathSampler, job: Job, prepare: Callable[[], Tree] = dict
) -> tuple[dict[str, Tree], Tree]:
    """The results of ``advance`` by draw, and those of the starts by bag.

    ``prepare`` makes the starter's context, once the job is known to fit in memory.
    """
    check_length(sampler.schedule, job.total)
    with scoped_precision(sampler.float64):
        blocks = Blocks(sampler, job, sampler.footprint)
        check_memory(16 * job.total * blocks.footprint.num_results, "The draws", "Ask for fewer.")
        results = job.map("Bags", _simulate, sampler, prepare(), blocks.num_bags)
    draws = jax.tree.map(by_draw, results["draws"])
    for values in jax.tree.leaves(draws["estimate"]):
        if bags := first_bags(job, ~np.isfinite(values)):
            where = f" in bags {bags}" if job.bags else ""
            cause = sampler.not_finite(draws["estimate"])
            raise ModelError(f"Paths gave NaN or infinite draws{where}. {cause}")
    return draws, results["starts"]


def check_length(schedule: Schedule, num_paths: int = _MIN_HELD) -> None:
    held, steps = num_paths if schedule.keeps_rows else _MIN_HELD, schedule.single
    check_memory(16 * held * steps, f"Paths of {steps:,} steps", "Shorten `horizon`.")


def first_bags(job: Job, flags: np.ndarray) -> list[int]:
    """The first few bags that have a flagged draw."""
    return np.unique(np.nonzero(flags)[0] // job.num_draws + job.indices.start)[:5].tolist()


def scoped_precision(float64: bool) -> AbstractContextManager[None]:
    return jax.enable_x64(float64 or float_dtype() == np.float64)


def _simulate(sampler: PathSampler, job: Job, context: Tree) -> Batch:
    bags = job.bags_of(sampler.units)
    with scoped_precision(sampler.float64):
        blocks, start = Blocks(sampler, job, sampler.footprint), sampler.starter(job, context)

    def simulate(members: list[int]) -> Tree:
        counts = {bag: bags[bag] for bag in members}
        weights = {bag: bags.units.to_rows(counts[bag]) for bag in members}
        with scoped_precision(sampler.float64):
            states, by_bag = start(counts)
            return {"draws": blocks.run(weights, states), "starts": by_bag}

    return simulate


@dataclass(frozen=True)
class Blocks:
    """A job's paths in blocks of one shape, so that one compiled program serves them all."""

    sampler: PathSampler
    job: Job
    footprint: Footprint

    @property
    def room(self) -> int:
        """The most paths in one block."""
        return chunk_size(max(self.footprint.width, 4 * self.sampler.schedule.single))

    @property
    def num_bags(self) -> int:
        """In one block."""
        limit = self.footprint.max_bags or chunk_size(len(self.sampler.units.of_row))
        most = min(-(-len(self.job.indices) // _MIN_TASKS), limit)
        return int(np.clip(self.room // self.job.num_draws, 1, most))

    def run(self, weights: Mapping[int, np.ndarray], states: list[Tree]) -> Tree:
        """Results by (bag, path), from the rows' weights and the first states of some bags."""
        job, num_draws = self.job, self.job.num_draws
        slots = chunks(num_draws, -(-num_draws // -(-num_draws // self.room)))
        first = stack(padded(states, self.num_bags))

        def block(slot: np.ndarray) -> Tree:
            seeds = {bag: job.seed["paths", bag, slot[0]] for bag in weights}
            inputs = [self._inputs(seeds[bag], weights[bag], len(slot)) for bag in weights]
            return self.sampler.advance(first, stack(padded(inputs, self.num_bags)), self.room)

        blocks = parallel_map(block, slots, "Paths", job.bags is None and job.tasks.progress_bar)
        return jax.tree.map(lambda *x: np.concatenate(x, 1)[: len(states), :num_draws], *blocks)

    def _inputs(self, seed: Seed, weights: np.ndarray, size: int) -> PathInputs:
        rng, schedule = seed.generator(), self.sampler.schedule
        keys, rows = key_data(rng, size), draw_rows(rng, weights, size, schedule.single)
        if not self.footprint.reads_shares:
            return PathInputs(keys, rows)
        return PathInputs(keys, rows, draw_shares(rng, weights, rows, schedule.rest or np.inf))
