"""The posterior predictive density of one outcome at each of some rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_mgp.compute.batching import chunks
from numpyro_mgp.compute.runtime import float_dtype, parallel_map
from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.compute.tracing import Program, run
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Args, Kwargs
from numpyro_mgp.data.columns import columns_of
from numpyro_mgp.data.fingerprint import Fingerprint, fingerprint
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.fits.inference_data import Fit
from numpyro_mgp.fitting.means import mean_of
from numpyro_mgp.fitting.preprocessing import ModelTrace
from numpyro_mgp.model.kernels import ModelOrKernel
from numpyro_mgp.model.sites import read_site, simulate
from numpyro_mgp.prediction.given_rows import GivenRows
from numpyro_mgp.prediction.predict import for_each_draw
from numpyro_mgp.prediction.replay import NO_KEY, OutcomeInfo, Replay, log_density

_PER_DRAW = 2  # simulated outcomes, which share the cost of running the model
_BLOCK = 2**19  # the terms that one step of a sum over draws holds


class Precedent(NamedTuple):
    """What calibration rows settle for later ones: the outcome, and the order of columns."""

    site: str | None
    inputs: Fingerprint | None = None


@dataclass(frozen=True)
class Predictive:
    rows: GivenRows
    site: str

    @classmethod
    def read(
        cls, model: ModelOrKernel, fit: Fit, args: Args, kwargs: Kwargs, precedent: Precedent
    ) -> "Predictive":
        rows = GivenRows.read(model, fit, args, kwargs, like=precedent.inputs)
        replay, site = rows.replay, precedent.site
        sizes = {name: np.prod(x.shape + x.event_shape) for name, x in replay.outcomes.items()}
        # A smaller observed site beside the outcome states a prior.
        names = [name for name in sizes if sizes[name] == max(sizes.values())]
        unseen = [name for name, x in replay.outcomes.items() if not x.is_given]
        if site is None and len(unseen or names) == 1:
            (site,) = unseen or names
        if site is None or site not in sizes:
            raise ModelError(f"Pass `site=` with the outcome to predict, one of {list(sizes)}.")
        outcome = replay.outcomes[site]
        if outcome.event_shape or sizes[site] != max(outcome.shape, default=1):
            raise ModelError(
                f"Site '{site}' has several values in each row, and a conformal set is for one. "
                "Give each outcome a site of its own, or use `predict`."
            )
        if outcome.is_censored:
            raise ModelError(
                f"Site '{site}' is censored, so its values are not all outcomes, and sets that "
                "were calibrated on them would cover too few. Use `predict` for the model's own "
                "intervals, or a model without censoring for a sample that was followed to the end."
            )
        lengths = {n for x in columns_of(rows.given).values() for n in x.values.shape[:1]} - {1}
        for name, shape in replay.factors.items():
            if shape and shape[0] in lengths:
                raise ModelError(
                    f"Site '{name}' adds a factor for rows of data, as censoring does, so site "
                    f"'{site}' is not their whole likelihood. Use rows that are fully observed."
                )
        return cls(rows, site)

    @property
    def precedent(self) -> Precedent:
        return Precedent(self.site, fingerprint(self.rows.given))

    @property
    def replay(self) -> Replay:
        return self.rows.replay

    @property
    def outcome(self) -> OutcomeInfo:
        return self.replay.outcomes[self.site]

    @property
    def count(self) -> int:
        return int(np.prod(self.outcome.shape))

    @cached_property
    def program(self) -> Program:
        """A draw, a key and a value for each row -> their log densities."""

        def terms(trace: ModelTrace, _: jax.Array, y: jax.Array) -> jax.Array:
            found = log_density(read_site(trace[self.site]), y.reshape(self.outcome.shape)).ravel()
            return jnp.where(jnp.isnan(found), -jnp.inf, found)

        return self.replay.program(terms, jax.ShapeDtypeStruct((self.count,), float_dtype()))

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """The observed outcomes, and which of them no mask hides."""
        y, mask = (np.ravel(x) for x in self.rows.observed[self.site][:2])
        if not self.outcome.is_given:
            raise DataError(f"Site '{self.site}' is not observed. Pass these rows' outcomes.")
        if (bad := mask & ~np.isfinite(y)).any():
            raise DataError(
                f"Site '{self.site}' has {bad.sum()} NaN or infinite values, the first in row "
                f"{bad.argmax()}. Remove those rows."
            )
        return y.astype(float), mask

    def spaced(self, limit: int) -> np.ndarray:
        """Up to ``limit`` draws, evenly spaced."""
        total = self.replay.num_draws
        return np.arange(min(limit, total)) * total // min(limit, total)

    def log_density(self, columns: np.ndarray, num_draws: int) -> np.ndarray:
        """The log of the mean density over draws, for values by (column, row)."""
        index = self.spaced(num_draws)
        blocks = -(-len(index) * self.count // _BLOCK)
        # A divisor, so that the draws which are used do not depend on the rows.
        blocks = next((k for k in range(blocks, len(index)) if len(index) % k == 0), len(index))
        draws, program = jax.device_put(self.replay.take(index.reshape(blocks, -1))), self.program

        def batch(own: np.ndarray) -> np.ndarray:
            return run(program, draws, columns[own].astype(float_dtype()), how=_log_sum, hot=True)

        size = int(np.clip(_BLOCK // (len(index) * self.count), 1, 8))
        sums = np.concatenate(parallel_map(batch, chunks(len(columns), size)), dtype=float)
        return sums[: len(columns)] - np.log(len(index))

    def simulate(self, count: int) -> np.ndarray:
        """Outcomes by (draw, row). They only place a grid, so they need no key of the user's."""

        def draw(trace: ModelTrace, key: jax.Array) -> jax.Array:
            return simulate(read_site(trace[self.site]), key, (_PER_DRAW,))

        index = np.resize(self.spaced(count // _PER_DRAW), count // _PER_DRAW)
        drawn = for_each_draw(self.replay, self.replay.program(draw), Seed((0,)), index)
        return drawn.reshape(-1, self.count)

    def mean(self, num_draws: int) -> np.ndarray:
        program = self.replay.program(lambda trace, key: mean_of(read_site(trace[self.site]), key))
        means = for_each_draw(self.replay, program, Seed((0,)), self.spaced(num_draws))
        return means.mean(0, float).ravel()


def _log_sum(program: Program, draws: Tree, columns: jax.Array) -> jax.Array:
    def column(y: jax.Array) -> jax.Array:
        def block(draws: Tree) -> jax.Array:
            return jax.nn.logsumexp(jax.vmap(lambda draw: program(draw, NO_KEY, y))(draws), 0)

        return jax.nn.logsumexp(lax.map(block, draws), 0)

    return lax.map(column, columns)
