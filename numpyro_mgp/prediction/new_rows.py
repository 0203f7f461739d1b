"""Each outcome's values at some rows, and the refusal of rows that have no sound distribution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_mgp.compute.tracing import run
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.fitting.preprocessing import ModelTrace
from numpyro_mgp.model.indices import check_indices
from numpyro_mgp.model.overflow import check_overflow
from numpyro_mgp.prediction.replay import NO_KEY, Replay, Saved, given_outcome, log_density

_REMEDY = (
    "Use the fit's codes for groups and levels, or `NewGroups` for groups that it has not seen."
)


class Observed(NamedTuple):
    value: np.ndarray  # NaN if none was given
    mask: np.ndarray
    density: np.ndarray  # at the value, or at a point of the support in its place
    is_seen: np.ndarray  # whether a term has a whole value, which no mask hides

    @property
    def is_defined(self) -> np.ndarray:
        """Whether the distribution is, which a NaN covariate prevents."""
        return ~np.isnan(self.density)


def read_rows(replay: Replay) -> dict[str, Observed]:
    """Each outcome's values and mask, once its distribution is known to be sound."""

    def read(trace: ModelTrace, _: jax.Array) -> dict[str, Tree]:
        found = {}
        for name, outcome in replay.outcomes.items():
            given = given_outcome(trace[name], outcome)
            mask = jnp.broadcast_to(given.site.mask, given.site.shape)
            density = log_density(given.site, given.filled)
            found[name] = Observed._make((given.value, mask, density, given.is_seen))
        return found

    program, args = replay.program(read), (replay.take(0), NO_KEY)
    rows = {n for outcome in replay.outcomes.values() for n in outcome.shape}
    check_indices(
        program.select(lambda found: [x.density for x in found.values()]),
        *args,
        rows=rows,
        remedy=_REMEDY,
    )
    check_overflow(program, *args)
    found = run(program, *args)
    for name, site in found.items():
        if (bad := site.mask & ~site.is_defined).any():
            raise DataError(
                f"Site '{name}' has no valid distribution at {bad.sum()} rows, the first at "
                f"{np.argwhere(np.atleast_1d(bad))[0].tolist()}. Check the covariates for NaN."
            )
    return found


def check_shared_latents(replay: Replay, saved: Saved) -> None:
    """Refuse new rows that would take the latents of as many fitted ones."""
    fitted = {x.shape[0] for x in saved.observed.values() if x.ndim and len(x) > 1}
    lengths = {outcome.shape[0] for outcome in replay.outcomes.values() if outcome.shape}
    for name, draws in replay.draws.items():
        if draws.ndim > 1 and draws.shape[1] in fitted & lengths:
            raise ModelError(
                f"Site '{name}' has a value for each fitted row, which new rows cannot share. "
                f'Use `NewGroups(model, fit, ["{name}"])`, or pass the fitted rows with '
                "their outcomes."
            )
