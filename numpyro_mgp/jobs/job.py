"""One run: how many draws, on which bags, from which seed, and where."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.jobs.tasks import Batch, Tasks
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.units import Units

Owner = TypeVar("Owner")


@dataclass(frozen=True)
class Job:
    """``num_draws`` for each bag or, if ``bags`` is None, for the data as they are."""

    seed: Seed
    bags: Bags | None
    num_draws: int
    tasks: Tasks = field(default_factory=Tasks)

    @property
    def indices(self) -> range:
        """Those of the bags, of which the data as they are count as one."""
        return self.bags.indices if self.bags else range(1)

    @property
    def total(self) -> int:
        return self.num_draws * len(self.indices)

    @property
    def data_seed(self) -> Seed:
        """For the fit to the full data: a bagged run has that of its twin under the same key."""
        return Seed(self.seed.path[:-1]) if self.bags else self.seed

    def bags_of(self, units: Units) -> Bags:
        """The bags, or one that holds each of these units once."""
        return self.bags or Bags(units, self.seed)

    def map(
        self,
        label: str,
        stage: Callable[[Owner, "Job", Tree], Batch],
        sampler: Owner,
        context: Tree = None,
        batch_size: int = 1,
        bags: Sequence[int] | None = None,
    ) -> Tree:
        """A stage's results by bag, for all of them by default. See `Tasks.map`.

        On a worker, the stage is given the worker's own sampler and job.
        """
        items = self.indices if bags is None else bags
        unpacked = partial(_unpack, stage)
        return self.tasks.map(label, unpacked, (sampler, self), context, items, batch_size)

    def by_bag(self, draws: np.ndarray) -> np.ndarray:
        return draws.reshape(len(draws) // self.num_draws, self.num_draws, *draws.shape[1:])


def _unpack(
    stage: Callable[[Owner, Job, Tree], Batch], subject: tuple[Owner, Job], context: Tree
) -> Batch:
    return stage(*subject, context)


def by_draw(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
