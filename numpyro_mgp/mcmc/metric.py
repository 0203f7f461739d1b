"""The linear map that makes a posterior look like a standard normal to the sampler."""

from typing import NamedTuple, TypeVar

import jax
import numpy as np

Vectors = TypeVar("Vectors", np.ndarray, jax.Array)

# Up to this dimension the metric is dense; above it, diagonal plus low rank.
_DENSE, _LOW_RANK = 128, 32


class Metric(NamedTuple):
    """position = centre + scale · (I + basis · diag(stretch − 1) · basisᵀ) z.

    A scale of zero holds that coordinate at its centre.
    """

    centre: np.ndarray
    scale: np.ndarray
    basis: np.ndarray  # orthonormal columns
    stretch: np.ndarray

    @classmethod
    def diagonal(cls, centre: np.ndarray, scale: np.ndarray) -> "Metric":
        rank = _rank(len(centre))
        return cls(centre, scale, np.zeros((len(centre), rank)), np.ones(rank))

    @classmethod
    def from_covariance(cls, centre: np.ndarray, covariance: np.ndarray) -> "Metric":
        scale = np.sqrt(np.diag(covariance))
        variances, basis = np.linalg.eigh(covariance / np.outer(scale, scale))
        return cls(centre, scale, basis, np.sqrt(variances))

    def position(self, z: Vectors) -> Vectors:
        return self._turn(z, self.stretch) * self.scale + self.centre

    def whiten(self, position: np.ndarray) -> np.ndarray:
        return self._turn((position - self.centre) * self._inverse_scale, 1 / self.stretch)

    def gradient(self, z_gradient: np.ndarray) -> np.ndarray:
        """A gradient by z, as one by the position."""
        return self._turn(z_gradient, 1 / self.stretch) * self._inverse_scale

    def take(self, index: np.ndarray, size: int) -> "Metric":
        """The metric for a position that repeats some coordinates, padded to ``size``."""
        if size == len(index) == len(self.centre) and (np.diff(index) == 1).all():
            return self
        blank = Metric.diagonal(np.zeros(size), np.zeros(size))
        blank.centre[: len(index)] = self.centre[index]
        blank.scale[: len(index)] = self.scale[index]
        # Repeated rows are no longer orthonormal, so the stretches are found again.
        q, r = np.linalg.qr(self.basis[index])
        logs, turn = np.linalg.eigh((r * np.log(self.stretch)) @ r.T)
        logs = np.clip(logs, *np.log([self.stretch.min(), self.stretch.max()]))
        return blank._with_directions(q @ turn, np.exp(logs))

    @property
    def _inverse_scale(self) -> np.ndarray:
        return np.divide(1, self.scale, out=np.zeros(len(self.scale)), where=self.scale > 0)

    def _turn(self, x: Vectors, factors: np.ndarray) -> Vectors:
        return x + ((x @ self.basis) * (factors - 1)) @ self.basis.T

    def _with_directions(self, basis: np.ndarray, stretch: np.ndarray) -> "Metric":
        """Keep as many of the strongest directions as this metric has room for."""
        keep = np.argsort(-np.abs(np.log(stretch)))[: len(self.stretch)]
        room, factors = np.zeros_like(self.basis), np.ones_like(self.stretch)
        room[: len(basis), : len(keep)], factors[: len(keep)] = (basis[:, keep], stretch[keep])
        return self._replace(basis=room, stretch=factors)


def _rank(size: int) -> int:
    return size if size <= _DENSE else _LOW_RANK


def estimate_metric(positions: np.ndarray, gradients: np.ndarray, previous: Metric) -> Metric:
    """Fit a metric to draws and their gradients.

    For a Gaussian, the covariance of the gradients is the inverse of that of the
    draws, so the geometric mean of the two estimates is exact however badly the
    draws cover the posterior. It needs far fewer draws than a covariance does.

    This is nutpie's low-rank estimator (``src/transform/adapt/low_rank.rs`` in
    https://github.com/pymc-devs/nuts-rs), with another ridge and another cut-off.
    """
    centre = positions.mean(0)
    x, g = positions - centre, gradients - gradients.mean(0)
    free = (previous.scale > 0) & (x.std(0) > 0) & (g.std(0) > 0)
    if not free.any():
        return previous._replace(centre=centre)
    scale = previous.scale.copy()
    scale[free] = np.sqrt(x.std(0)[free] / g.std(0)[free])
    x, g = x[:, free] * (1 / scale[free]), g[:, free] * scale[free]

    count, size = x.shape
    span = np.eye(size) if size <= 2 * count else np.linalg.qr(np.vstack([x, g]).T)[0]
    # Shrinks towards the diagonal where there are few draws for each dimension.
    ridge = min(0.05 * (size / count) ** 2, 1) * np.eye(span.shape[1])
    draws, slopes = ((y @ span).T @ (y @ span) / count + ridge for y in (x, g))
    values, vectors = np.linalg.eigh(slopes)
    values = np.maximum(values, 1e-14 * values[-1])
    root, inverse_root = vectors * values**0.5, vectors * values**-0.5
    values, vectors = np.linalg.eigh(root.T @ draws @ root)
    factor = inverse_root @ vectors * np.maximum(values, 1e-14 * values[-1]) ** 0.25
    directions, stretch, _ = np.linalg.svd(factor)
    if count < 5 * size:  # mild stretches are then mostly noise
        stretch = np.where(np.abs(np.log(stretch)) > np.log(1.5), stretch, 1)
    basis = np.zeros((len(centre), len(stretch)))
    basis[free] = span @ directions
    return Metric.diagonal(centre, scale)._with_directions(basis, stretch)
