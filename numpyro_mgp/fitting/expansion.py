"""Each unit's log likelihood to second order, around the full data's posterior mean.

Derivatives are differences over about one posterior SD. That smooths the kinks of a loss, and
needs no program but the one that has already checked the model's gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.model import supports
from numpyro_mgp.model.probe import evaluate
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.jackknife import Jackknife, spectral
from numpyro_mgp.resampling.leave_out import HEAVY, LeaveOut
from numpyro_mgp.resampling.weights import Multinomial
from numpyro_mgp.structure.counted import Counted
from numpyro_mgp.structure.owners import Structure

_LOCAL_DRAWS = 16
# The share of the terms' curvature that changes between two steps. It is about 1.4 where they have
# kinks, and 0.1 for a count whose log rate has an SD of 1.
_ROUGH = 0.7
_DRAWS_ERROR = 0.07  # of a variance, from the 400 effective draws that a converged fit has


class FullData(NamedTuple):
    """The posterior of the data as they are, on the unconstrained scale."""

    centre: np.ndarray
    draws: np.ndarray | None = None
    root: np.ndarray | None = None  # of its covariance, if that is known without draws

    @classmethod
    def of(cls, draws: np.ndarray) -> "FullData":
        return cls(draws.mean(0, float), draws)


class Slopes(NamedTuple):
    halves: Sequence[np.ndarray]  # one or two estimates of the scores, by (piece, axis)
    precision: np.ndarray | None  # None to take the posterior's own


@dataclass(frozen=True, eq=False)
class Expansion:
    """The position is ``base + directions @ x``, where local latents follow the global ones."""

    structure: Structure
    rate: float
    full: FullData
    bases: np.ndarray  # several, if local latents must be averaged over
    directions: np.ndarray
    is_scale: np.ndarray  # for each axis; those that are not move no positive parameter
    model: np.ndarray  # the posterior's covariance in x

    @classmethod
    def create(cls, structure: Structure, full: FullData, rate: float = 1) -> "Expansion":
        model, is_global = structure.probe.model, structure.parameter_owners < 0
        positive = (k for k in model.latents if supports.is_scale(model.sites[k].support))
        is_scale = model.mask_of(positive)[is_global]
        if full.draws is None:
            assert full.root is not None
            rows = full.root.T.astype(float)
        else:
            rows = (full.draws - full.centre) / np.sqrt(len(full.draws))
        # A triangular root, by QR since raw units can square the condition number out of reach.
        order = np.flatnonzero(is_global)[np.argsort(is_scale, kind="stable")]
        white = np.linalg.qr(rows[:, order[::-1]])[0][:, ::-1]
        directions, bases = rows.T @ white, full.centre[None]
        if not is_global.all():
            noise = (rows - white @ directions.T)[:: len(rows) // _LOCAL_DRAWS][:_LOCAL_DRAWS]
            bases = full.centre + (noise - noise.mean(0)) * np.sqrt(len(rows))
        return cls(structure, rate, full, bases, directions, np.sort(is_scale), np.eye(len(order)))

    @property
    def root(self) -> np.ndarray:
        return self.directions[self.structure.parameter_owners < 0]

    @property
    def axes(self) -> np.ndarray:
        """The root, with each parameter in units of its own SD."""
        return self.root / np.linalg.norm(self.root, axis=1, keepdims=True)

    def coordinates(self, positions: np.ndarray) -> np.ndarray:
        offsets = (positions - self.full.centre)[:, self.structure.parameter_owners < 0]
        return np.linalg.solve(self.axes, (offsets / np.linalg.norm(self.root, axis=1)).T).T

    def leave_out(
        self, starved: Callable[[Bags], object], slopes: Slopes | None = None
    ) -> tuple["Expansion", LeaveOut] | None:
        """Itself in the coordinates of `Jackknife`, and the units there; None if not finite."""
        own, leverage = self._differences()
        has_kinks = leverage.max() > HEAVY and self._has_kinks()
        halves, precision = slopes or (own._replace(precision=None) if has_kinks else own)
        prior, pull = self._prior()
        if not all(np.isfinite(x).all() for x in (*halves, leverage, prior)):
            return None
        turn = np.eye(len(prior))
        if precision is not None and np.linalg.eigvalsh(precision)[0] > 0.01:
            turn = solve_triangular(cholesky(precision), turn)
        inverse = np.linalg.inv(turn)
        white = replace(self, directions=self.directions @ turn, model=inverse @ inverse.T)
        trial = Bags(self.structure.units, Seed((0,)), weighting=Multinomial())
        return white, LeaveOut(
            self.structure.units,
            self.pieces[1],
            [x @ turn.astype(x.dtype) for x in halves],
            None if has_kinks else leverage,
            white._information,
            lambda: bool(starved(trial)),
            spectral(turn.T @ prior @ turn, lambda x: x.clip(0, 1)),
            pull @ turn,
        )

    def jackknife(self, left_out: LeaveOut) -> Jackknife:
        error = 0 if self.full.draws is None else _DRAWS_ERROR
        return left_out.jackknife(self.model, error, self.rate)

    @cached_property
    def counted(self) -> Counted:
        return Counted(self.structure.probe, self.structure)

    @cached_property
    def pieces(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each term's piece, with one more for the prior, and each piece's unit in each way."""
        owners, count = np.array(self.counted.owners), self.structure.units.count
        if len(owners) == 1:
            return np.where(owners[0] < 0, count, owners[0]), [np.arange(count)]
        # The prior of a cluster's own latents is no cell's, and has no score of its own.
        used, pieces = owners.min(0) >= 0, np.empty(owners.shape[1], int)
        cells, pieces[used] = np.unique(np.sort(owners[:, used], 0), axis=1, return_inverse=True)
        pieces[~used] = cells.shape[1]
        return pieces, list(cells)

    def by_piece(self, terms: np.ndarray) -> np.ndarray:
        pieces, (owners, *_) = self.pieces
        return self.rate * np.bincount(pieces, terms, len(owners) + 1)[:-1]

    def _summed(self, by_piece: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """By a label for each unit."""
        size = labels.max() + 1
        return np.sum([np.bincount(labels[x], by_piece, size) for x in self.pieces[1]], 0)

    def _evaluate(self, step: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The terms, and the gradient by x of their weighted sum."""
        offset = self.directions @ step
        terms, gradients = zip(
            *(evaluate(self.counted.program, x + offset, weights) for x in self.bases), strict=True
        )
        mean = terms[0] if len(terms) == 1 else np.mean(terms, 0)
        return mean, np.mean(gradients, 0, float) @ self.directions

    @cached_property
    def _weights(self) -> np.ndarray:
        is_prior = np.max(self.counted.owners, 0) < 0
        return np.where(is_prior, 1, self.rate).astype(float_dtype())

    def _differences(self) -> tuple[Slopes, np.ndarray]:
        """With each unit's leverage."""
        axes, structure = np.eye(len(self.model)), self.structure
        at = partial(self._evaluate, weights=self._weights)
        here, traces = at(0 * axes[0])[0], np.zeros(len(self.pieces[1][0]))
        scores, precision = np.empty((len(traces), len(axes)), np.float32, "F"), 0 * axes

        def along(j: int) -> None:
            (up, rise), (down, fall) = at(axes[j]), at(-axes[j])
            scores[:, j], precision[j] = self.by_piece(up - down) / 2, (fall - rise) / 2
            np.add(traces, self.by_piece((here - up) + (here - down)), traces)

        with np.errstate(all="ignore"):
            for j in range(len(axes)):
                along(j)
        leverage = self._summed(traces, np.arange(structure.units.count))
        # Under a learnt prior, the curvature at one point says little of the posterior.
        is_regular = np.isfinite(precision).all() and not (
            structure.hierarchical or len(self.bases) > 1
        )
        return Slopes([scores], (precision + precision.T) / 2 if is_regular else None), leverage

    def _has_kinks(self) -> bool:
        """A loss such as |r| has all its curvature at the few rows that happen to lie near zero.

        Those rows have no more leverage than others, and no expansion at one point shows that.
        """
        here = self._evaluate(0 * self.model[0], self._weights)[0]
        rounding = 100 * np.finfo(here.dtype).eps * np.abs(here).clip(1)
        for axis in np.eye(len(self.model)):
            far, near = (
                sum(here - self._evaluate(x * axis, self._weights)[0] for x in (step, -step))
                / step**2
                for step in (1, 1 / 4)
            )
            change = np.maximum(np.abs(far - near) - rounding, 0).sum()
            if change > _ROUGH * max(np.abs(far).sum(), 0.1 / self.rate):
                return True
        return False

    def _prior(self) -> tuple[np.ndarray, np.ndarray]:
        """The curvature and the slope of the global parameters' log prior."""
        axes, is_prior = np.eye(len(self.model)), np.max(self.counted.owners, 0) < 0
        slopes = np.array([self._evaluate(x, is_prior)[1] for x in (0 * axes[0], *axes)])
        curvature = slopes[0] - slopes[1:]
        return (curvature + curvature.T) / 2, slopes[0]

    def _information(self, labels: np.ndarray) -> np.ndarray:
        """By (label, axis, axis).

        Between a scale and the other parameters it is a multiple of the residuals, whose
        expectation is zero. That is left out, or an outlier would pass for leverage.
        """
        axes = np.eye(len(self.model)) / 2
        here = self._evaluate(0 * axes[0], self._weights)[0]

        def curvature(step: np.ndarray) -> np.ndarray:
            up, down = (self._evaluate(x, self._weights)[0] for x in (step, -step))
            return 4 * self._summed(self.by_piece((here - up) + (here - down)), labels)

        diagonal = np.array(list(map(curvature, axes)))
        result = diagonal.T[:, None] * np.eye(len(axes))
        for j, k in combinations(range(len(axes)), 2):
            if self.is_scale[j] == self.is_scale[k]:
                both = curvature(axes[j] + axes[k]) - diagonal[j] - diagonal[k]
                result[:, j, k] = result[:, k, j] = both / 2
        return result
