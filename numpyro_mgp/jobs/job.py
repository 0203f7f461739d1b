"""One run of a sampler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.jobs.tasks import Stage, Tasks
from numpyro_mgp.resampling.bags import Bags


@dataclass(frozen=True)
class Job:
    """``num_draws`` for each bag or, if ``bags`` is None, for the data as they are."""

    sampler: Any
    seed: Seed
    bags: Bags | None
    num_draws: int
    tasks: Tasks = field(default_factory=Tasks)

    @property
    def every(self) -> Bags:
        """The bags, of which the data as they are count as one."""
        return self.bags or Bags(self.sampler.units, self.seed)

    @property
    def total(self) -> int:
        return self.num_draws * (self.bags.count if self.bags else 1)

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        return self.tasks.once(name, compute)

    def map(
        self,
        label: str,
        stage: Stage,
        context: Any = None,
        batch_size: int = 1,
        bags: Sequence[int] | None = None,
    ) -> Any:
        """A stage's results by bag, for all of them by default. See `Tasks.map`."""
        items = self.every.indices if bags is None else bags
        return self.tasks.map(label, stage, self, context, items, batch_size)

    def by_bag(self, draws: np.ndarray) -> np.ndarray:
        return draws.reshape(len(draws) // self.num_draws, self.num_draws, *draws.shape[1:])


def by_draw(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
