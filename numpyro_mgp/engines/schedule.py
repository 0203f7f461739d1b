"""How far a path goes, settled in one way for every engine."""

from dataclasses import dataclass

import numpy as np

from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.jobs.sampler import Request

_NUM_RECORDED = 41


@dataclass(frozen=True)
class Schedule:
    horizon: int
    single: int  # the steps that are simulated one by one
    rest: float  # the steps that the tail stands for
    is_recorded: bool
    keeps_rows: bool  # whether every path's rows are held at once

    @classmethod
    def settle(
        cls,
        request: Request,
        engine: str,
        default_horizon: int,
        has_tail: bool = True,
        exact_steps: int | None = None,
        keeps_rows: bool = False,
    ) -> "Schedule":
        """Refuse a request whose draws would stop short without the user having said where."""
        if request.tail and request.horizon is not None and not has_tail:
            raise ModelError(
                f"{engine} has no `tail`, so draws would stop at the horizon and be too "
                "narrow. Pass `tail=False` to accept that, or leave out `horizon`."
            )
        if not request.tail and request.horizon is None and has_tail:
            raise DataError("`tail=False` stops at the horizon. Pass `horizon` too.")
        single = horizon = default_horizon if request.horizon is None else request.horizon
        every_step = request.record_paths or (request.functionals and not request.tail)
        if exact_steps is not None and not every_step:
            single = min(horizon, exact_steps)
        rest = np.inf if request.tail and has_tail else horizon - single
        return cls(horizon, single, rest, request.record_paths, keeps_rows)

    @property
    def coords(self) -> dict[str, np.ndarray]:
        return {"step": recorded_steps(self.horizon)} if self.is_recorded else {}


def recorded_steps(horizon: int) -> np.ndarray:
    """Where a path is recorded: most often at its start, where it moves most."""
    return np.unique(np.ceil(horizon * np.linspace(0, 1, _NUM_RECORDED) ** 2).astype(np.int32))
