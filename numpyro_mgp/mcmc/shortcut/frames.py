"""Coordinates in which a posterior looks like a standard normal, and how to find them."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.fft import dct

from numpyro_mgp.mcmc.shortcut.surface import Surface

_MAX_ROUNDS = 12
_MAX_STRETCH = 10.0  # in one round
_NEAR = 2.0  # a round that finds all variances within this factor is the last
_RADII = np.array([5.0, 10, 20, 80, 320, 1280])


@dataclass(frozen=True)
class Frames:
    """For each item, position = centre + root @ z, and the row of the surface that it is on."""

    surface: Surface
    rows: np.ndarray
    centre: np.ndarray
    root: np.ndarray

    @classmethod
    def alike(
        cls, surface: Surface, rows: np.ndarray, centre: np.ndarray, root: np.ndarray
    ) -> "Frames":
        return cls(surface, rows, *(np.repeat(x[None], len(rows), 0) for x in (centre, root)))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, items: np.ndarray) -> "Frames":
        return Frames(self.surface, self.rows[items], self.centre[items], self.root[items])

    @property
    def size(self) -> int:
        return self.centre.shape[1]

    def position(self, z: np.ndarray) -> np.ndarray:
        """Here and below, ``z`` is by (item, point, coordinate)."""
        return self.centre[:, None] + z @ self.root.mT

    def values(self, z: np.ndarray) -> np.ndarray:
        return self.surface.values(self.rows, self.position(z))

    def slopes(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = self.surface.slopes(self.rows, self.position(z))
        return values, gradients @ self.root

    def moved(self, z: np.ndarray) -> "Frames":
        return replace(self, centre=self.position(z[:, None])[:, 0])

    def fitted(self) -> tuple["Frames", np.ndarray]:
        """The frames of the nearest Gaussians, and whether each was found.

        The mean gradient is zero and the mean curvature the identity over 2p points of the
        typical set. Unlike the Hessian at the mode, that allows for skewness and for kinks.
        """
        frames = replace(self, centre=self.centre.copy(), root=self.root.copy())
        half = np.sqrt(self.size) * dct(np.eye(self.size), 4, norm="ortho")
        z, found = np.concatenate([half, -half]), np.zeros(len(self), bool)
        for _ in range(_MAX_ROUNDS):
            if not len(items := np.flatnonzero(~found)):
                break
            values, slopes = frames[items].slopes(z)
            is_finite = np.isfinite(values).all(1)
            slopes[~is_finite] = -(_MAX_STRETCH**2) * z
            curvature = -z.T @ slopes / len(z)
            precisions, axes = np.linalg.eigh((curvature + curvature.mT) / 2)
            stretch = np.clip(np.abs(precisions) ** -0.5, 1 / _MAX_STRETCH, _MAX_STRETCH)
            # Rounding can rotate the axes at will, and leaves this symmetric root alone.
            turn = axes * stretch[:, None] @ axes.mT
            pull = slopes.mean(1, keepdims=True) @ turn
            is_near = (precisions.min(1) > 1 / _NEAR) & (precisions.max(1) < _NEAR)
            frames.root[items] = frames.root[items] @ turn
            frames.centre[items] = frames[items].position(pull * is_near[:, None, None])[:, 0]
            found[items] = is_near & (np.sum(pull**2, (1, 2)) < 1)
        return frames, found

    def tails(self) -> np.ndarray:
        """By (item, parameter), roughly the variance beyond five SDs, over the frame's own.

        It is read off the line along which the other parameters follow by their regression.
        """
        lines = self.root / np.linalg.norm(self.root, axis=2, keepdims=True)
        z = np.multiply.outer(np.append(_RADII, -_RADII), lines).transpose(1, 2, 0, 3)
        z = np.insert(z.reshape(len(self), -1, self.size), 0, 0, 1)
        values = self.values(z)
        heights = np.exp(values[:, 1:] - values[:, :1]).reshape(len(self), self.size, -1)
        return np.nan_to_num(heights @ np.tile(_RADII**3, 2) / 4, nan=np.inf)
