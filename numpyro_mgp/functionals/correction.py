"""The one-step correction, which frees an arm's outcomes from the model's bias.

With weights w on the rows, and v ∝ w / P(arm | x) on those observed in the arm, the corrected law
is Σ w P(· | x) + Σ v (δ_y − P(· | x)): the model's, plus what it misses of the data. It is a
population like any other, so every functional of it is corrected.
"""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.functionals.population import Arrays, Population, Recorded, Statistic, pick

_MIN_ROWS = 10  # an arm's effective number
_MIN_OVERLAP = 0.3  # the share of an arm's rows that its weights may leave it worth


@dataclass(frozen=True, eq=False)
class Corrected(Population):
    _model: Population  # under the intervention
    _data: dict[str, Recorded]
    _inverse: np.ndarray  # 1 / P(arm | x) for the arm's rows, and 0 for the others
    _follow_up: dict[str, float]  # the time up to which each censored site is observed

    def _means(self) -> Arrays:
        means = self._model._means()
        return {
            name: x + self._factor(name) * (self._values(name) - x)
            for name, x in self._uncensored(means).items()
        }

    def _expectations(self, statistic: Statistic, site: str | None) -> jax.Array:
        name = pick({name: name for name in self._data}, site)
        expected, factor = self._model._expectations(statistic, name), self._factor(name)
        observed, data = statistic.at(self._values(name)), self._data[name]
        if data.censored is not None:
            if statistic.reach > self._follow_up[name]:
                raise DataError(
                    f"The functional reads '{name}' at {statistic.reach:g}, but one arm was "
                    f"followed only to {self._follow_up[name]:g}. Pass earlier times."
                )
            ratio, left = _kaplan_meier(data.values, data.censored, factor * self.row_weights)
            observed = ratio * observed + left * statistic.at(jnp.full(1, jnp.inf))
        return expected + factor * (observed - expected)

    def _replicates(self) -> tuple[Arrays, jax.Array]:
        """The observed outcomes join the model's, whose shares may then be negative."""
        outcomes, shares = self._model._replicates()
        seen = np.column_stack([x.seen.reshape(len(x.seen), -1) for x in self._data.values()])
        if len(self._uncensored(outcomes)) < len(outcomes) or (seen != seen[:, :1]).any():
            raise ModelError(
                "Some rows' outcomes are only partly observed, so the rows cannot be corrected "
                "whole. Use `mean`, `survival`, `restricted_mean` or `probabilities`."
            )
        factor = self._factor(next(iter(outcomes))).reshape(len(seen), -1)[:, 0]
        joined = {
            name: jnp.concatenate([x, self._values(name)[None].astype(x.dtype)])
            for name, x in outcomes.items()
        }
        return joined, jnp.concatenate([shares * (1 - factor), factor[None]])

    def _factor(self, name: str) -> jax.Array:
        """v / w, for each of a site's values."""
        inverse = jnp.asarray((self._data[name].seen.T * self._inverse).T)
        return inverse / jnp.tensordot(self.row_weights, inverse, 1)

    def _values(self, name: str) -> jax.Array:
        return jnp.asarray(np.where(self._data[name].seen, self._data[name].values, 0), float)

    def _uncensored(self, arrays: Arrays) -> Arrays:
        kept = {name: x for name, x in arrays.items() if self._data[name].censored is None}
        if not kept:
            raise ModelError(
                f"Site '{next(iter(arrays))}' is censored, so the data cannot correct what lies "
                "beyond the follow-up. Pass `of=survival(times)` or `of=restricted_mean(horizon)`."
            )
        return kept

    def _classes(self, site: str | None) -> np.ndarray:
        return self._model._classes(site)

    def _recorded(self) -> dict[str, Recorded]:
        return self._data

    def _rebound(self) -> Self:
        raise DataError(
            "A corrected effect's `of` cannot change arguments, since no outcome was observed "
            "under them. Make the change in `treated` and `control`."
        )

    def _completed(self, rows: jax.Array, simulated: Tree) -> Arrays:
        raise AssertionError("A corrected population is infinite.")


def follow_up(data: dict[str, Recorded], arms: np.ndarray) -> dict[str, float]:
    """For each censored site, the last time that all these sets of rows reach."""
    return {
        name: min(x.values[rows & x.seen].max() for rows in arms)
        for name, x in data.items()
        if x.censored is not None
    }


def check_overlap(label: str, chance: np.ndarray, seen: np.ndarray) -> None:
    """Refuse an arm that cannot stand for these rows. ``seen`` marks those observed in it."""
    overlap = 1 / (chance.mean() * np.mean(1 / chance))
    if overlap < _MIN_OVERLAP:
        raise DataError(
            f"The overlap is too poor to correct {label}: its propensity falls to "
            f"{chance.min():.2g}, and weights would leave its rows worth {overlap:.1%} of their "
            f"number, where {_MIN_OVERLAP:.0%} is needed. Keep only rows that could have been in "
            "either arm, such as those with a propensity from 0.1 to 0.9."
        )
    weights = 1 / chance[seen]
    if (size := weights.sum() ** 2 / np.sum(weights**2) if seen.any() else 0) < _MIN_ROWS - 1e-6:
        raise DataError(
            f"The correction of {label} rests on an effective {size:.3g} observed rows, and needs "
            f"{_MIN_ROWS}. A row is in an arm if that arm's changes leave it as it is. Name arms "
            "that the data have, use larger subgroups, or leave out the correction."
        )


def _kaplan_meier(
    times: np.ndarray, censored: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each row's mass in the weighted estimate, over its weight; and the mass beyond the last."""
    distinct, place = np.unique(np.nan_to_num(times), return_inverse=True)
    leaving = jax.ops.segment_sum(weights, place, len(distinct))
    failing = jax.ops.segment_sum(weights * ~censored, place, len(distinct))
    at_risk = jax.lax.cumsum(leaving, reverse=True)
    inverse = jnp.where(at_risk > 0, 1 / at_risk, 0)
    surviving = jnp.cumprod(jnp.append(1, 1 - failing * inverse))
    return (surviving[:-1] * inverse)[place] * ~censored, surviving[-1]
