"""A bagged fit's parameters as coordinates, and any variable as a contrast of those."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
import xarray as xr

from numpyro_mgp.fits.attributes import Attributes, VariableAttributes, roles
from numpyro_mgp.fits.inference_data import Fit, group_of
from numpyro_mgp.fits.ranks import arranged, normal_quantiles, standardised, straightest
from numpyro_mgp.fits.spread import BAGS_PER_PARAMETER, Spread, bagged_posterior, bagging_of
from numpyro_mgp.model import supports
from numpyro_mgp.resampling.jackknife import Jackknife

_SAME_RANKS = 1 - 1e-6  # a correlation of normal scores, which ties from rounding keep under 1
_ROUNDS, _SETTLED = 6, 0.998
_MIN_VALUES = 20


class Entries(NamedTuple):
    """Scalar variables, as rows, each on the scale that makes it most nearly ``u @ x``.

    That depends on their ranks alone, so it is the same for a ratio and its logarithm.
    """

    working: np.ndarray
    u: np.ndarray
    is_parameter: np.ndarray  # whether it is a transform of a single one
    is_discrete: np.ndarray  # and so left on its own scale


@dataclass(frozen=True, eq=False)
class Basis:
    """Coordinates in which the full data's posterior is about white."""

    posterior: xr.Dataset
    x: np.ndarray  # by (draw, coordinate)
    axes: np.ndarray  # the parameters, in units of their SDs, are ``x @ axes.T``
    jackknife: Jackknife | None = None
    predicted: np.ndarray | None = None  # each bag's mean, by the jackknife's approximation

    @classmethod
    def of(cls, fit: Fit) -> "Basis":
        posterior = bagged_posterior(fit)
        if "jackknife" not in fit:
            return cls._from_draws(posterior)
        table = group_of(fit, "jackknife")
        x, axes, predicted = (table[k].values.astype(float) for k in ("x", "axes", "predicted"))
        return cls(posterior, x, axes, Jackknife.from_table(table), predicted)

    @classmethod
    def _from_draws(cls, posterior: xr.Dataset) -> "Basis":
        """From the latent sites, or an engine's variables, if the bags can show them jointly."""
        role_of, bags = roles(posterior), bagging_of(posterior)
        latents = [name for name, role in role_of.items() if role == "latent"]
        count, most = bags.num_bags * bags.draws_per_bag, bags.num_bags // BAGS_PER_PARAMETER
        blank = cls(posterior, np.zeros((count, 0)), np.zeros((0, 0)))
        names = latents or [name for name, role in role_of.items() if role is None]
        if not 0 < sum(posterior[name].size for name in names) <= 4 * most * count:
            return blank
        rows = np.concatenate([unconstrained(posterior[name])[0] for name in names])
        rows = rows[np.isfinite(rows).all(1) & ~_is_discrete(np.sort(rows))]
        quantiles = normal_quantiles(count)
        scores = standardised(arranged(quantiles, np.argsort(rows)))
        rows = rows[~np.triu(np.abs(scores @ scores.T) > _SAME_RANKS * count, 1).any(0)]
        if not 0 < len(rows) <= most:
            return blank
        if not latents:
            rows = np.array([straightest(np.sort(x), quantiles).forward(x) for x in rows])
        values = standardised(rows).T
        forward, backward, within = Spread.of(posterior, values).directions()
        scale = np.sqrt(within.clip(1e-4))
        axes = backward.T * scale
        if len(within) < len(rows):  # some are linear in the others
            axes = np.eye(len(within))
        return cls(posterior, values @ forward / scale, axes)

    @property
    def attrs(self) -> Attributes:
        return Attributes.of(self.posterior)

    @property
    def principal(self) -> np.ndarray:
        """The directions in which both the model's and the sampling covariance are diagonal."""
        if self.jackknife is None:
            return np.eye(len(self.axes))
        return np.linalg.eigh(self.jackknife.variance + self.jackknife.prior)[1].T

    def contrasts(self, u: np.ndarray) -> Entries:
        return Entries(u @ self.x.T, u, np.ones(len(u), bool), np.zeros(len(u), bool))

    def entries(self, values: np.ndarray) -> Entries:
        """``values`` has each entry's finite draws in a row."""
        order, quantiles = np.argsort(values), standardised(normal_quantiles(len(self.x)))
        is_discrete = _is_discrete(np.take_along_axis(values, order, 1))
        working, u = arranged(quantiles, order), np.zeros((len(values), len(self.axes)))
        is_parameter = np.zeros(len(values), bool)
        if len(self.axes):
            agreement = working @ self._scores.T / len(self.x)
            nearest = np.abs(agreement).argmax(1)
            best = np.take_along_axis(agreement, nearest[:, None], 1)
            is_parameter = (np.abs(best[:, 0]) > _SAME_RANKS) & ~is_discrete
            u[is_parameter] = (np.sign(best) * self.axes[nearest])[is_parameter]
            working[is_parameter] = u[is_parameter] @ self.x.T
            rest = moving = np.flatnonzero(~is_parameter & ~is_discrete)
            # Alternating conditional expectations, for one index.
            for _ in range(_ROUNDS):
                before = working[moving]
                fitted = standardised(before @ self._regression @ self.x.T)
                share = np.mean(fitted * before, 1, keepdims=True) ** 2
                shape = standardised(share * np.sort(fitted) + (1 - share) * quantiles)
                working[moving] = after = arranged(shape, order[moving])
                moving = moving[np.mean(after * before, 1) < _SETTLED]
            u[rest] = working[rest] @ self._regression
        working[is_discrete] = values[is_discrete]
        return Entries(working, u, is_parameter, is_discrete)

    @cached_property
    def _scores(self) -> np.ndarray:
        return arranged(
            standardised(normal_quantiles(len(self.x))), np.argsort(self.axes @ self.x.T)
        )

    @cached_property
    def _regression(self) -> np.ndarray:
        """From an entry's draws to its slopes. A few bags that lack data must not decide them."""
        norms = np.sum(self.x**2, 1)
        weights = 1 / np.maximum(norms, np.quantile(norms, 0.8)) ** 0.5
        design = np.column_stack([self.x, np.ones(len(norms))]) * weights[:, None]
        return (np.linalg.pinv(design) * weights)[:-1].T


def _is_discrete(ordered: np.ndarray) -> np.ndarray:
    cut = ordered.shape[1] // 10
    is_few = np.count_nonzero(np.diff(ordered), 1) < _MIN_VALUES - 1
    return is_few | (ordered[:, cut] == ordered[:, -1 - cut])


def unconstrained(variable: xr.DataArray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """A variable's entries as rows of draws, free of any known constraint, and the way back."""
    attrs, values = VariableAttributes.of(variable), variable.values
    if attrs.support in (None, "real", "unknown"):
        rows = values.reshape(values.shape[0] * values.shape[1], -1).T
        return rows, lambda rows: rows.T.reshape(values.shape)
    with jax.enable_x64():
        transform = supports.bijection(attrs.stored, values.shape[2:])
        free = np.asarray(transform.inv(values.astype(float)))

    def restore(rows: np.ndarray) -> np.ndarray:
        with jax.enable_x64():
            return np.asarray(transform(rows.T.reshape(free.shape)))

    return free.reshape(free.shape[0] * free.shape[1], -1).T, restore
