"""The leave-one-unit-out variance of any contrast, and its degrees of freedom.

All is in coordinates x that are zero at the full data's estimate, and in which the information
of all units and the prior sums to the identity. With H and s a unit's information and score,
leaving it out moves the estimate by (I − H)⁻¹s. The sum of those squares is then scaled to be
unbiased if the model is right, and given Satterthwaite's degrees of freedom under the same
assumption, as Bell and McCaffrey did for least squares.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from numpyro_mgp.compute.batching import chunk_size

# For each variable of a fit's `jackknife` group, its dimensions and values.
Table: TypeAlias = dict[str, tuple[tuple[str, ...], np.ndarray]]

_SQUARE = "axis", "other_axis"
_DIMS = {
    "changes": ("unit", "axis"),
    "information": ("heavy_unit", *_SQUARE),
    "peers": ("stratum", *_SQUARE),
    "stratum": ("heavy_unit",),
    "stratum_sizes": ("stratum",),
}


class Contrasts(NamedTuple):
    """By contrast. All but ``df`` and ``pull`` are variances."""

    sampling: np.ndarray
    df: np.ndarray
    model: np.ndarray  # of the full data's posterior
    expected: np.ndarray  # what ``sampling`` would be if the model and the unit were right
    prior: np.ndarray  # the part of the model's that the prior holds
    pull: np.ndarray  # how far the prior moves the estimate
    lone: np.ndarray  # the part of the model's that rests on single units


@dataclass(frozen=True, eq=False)
class Jackknife:
    """A fit's group of this name holds these fields.

    Only heavy units have their information listed. Each of the others holds too little of any
    direction to need more than a scalar correction, which ``variance`` includes.
    """

    variance: np.ndarray  # the design's sum of the squared changes
    changes: np.ndarray  # the largest of them
    model: np.ndarray  # the covariance of the full data's posterior
    model_error: float  # the relative Monte Carlo error of a variance in that
    expected: np.ndarray
    prior: np.ndarray  # the log prior's curvature
    pull: np.ndarray  # and its slope
    lone: np.ndarray  # the information in directions that only one unit informs
    singled: np.ndarray  # the same, of the units that have more such directions than most do
    is_blind: int  # whether some direction may rest on a few units that could not be examined
    freedom: float  # the units less the strata
    ways: int  # the units that each row belongs to
    information: np.ndarray | None = None  # of each heavy unit, less its part in ``lone``
    stratum: np.ndarray | None = None  # of each heavy unit
    peers: np.ndarray | None = None  # the mean information of the units in each such stratum
    stratum_sizes: np.ndarray | None = None

    @classmethod
    def from_table(cls, table: Mapping[Any, ArrayLike]) -> "Jackknife":
        names = (f.name for f in fields(cls) if f.name in table)
        values: dict[str, Any] = {name: np.asarray(table[name])[()] for name in names}
        return cls(**values)

    def to_table(self) -> Table:
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        return {
            name: (_DIMS.get(name, _SQUARE[: np.ndim(x)]), np.asarray(x))
            for name, x in values.items()
            if x is not None
        }

    def contrasts(self, u: np.ndarray) -> Contrasts:
        """Of the rows of ``u``."""
        whole, prior, lone, total = (
            np.sum(u @ x * u, 1) for x in (np.eye(u.shape[1]), self.prior, self.lone, self.variance)
        )
        width = 0 if self.information is None else len(self.information)
        step = chunk_size(max(width * max(width, u.shape[1]), len(self.changes)))
        parts = [self._moments(u[i : i + step]) for i in range(0, len(u), step)]
        share, mean, square, fourth = np.concatenate(parts, 1)
        tiny = 1e-9 * whole + 1e-150
        light = np.maximum(whole - prior - lone - share, 0) + tiny
        # The directions that rest on one unit are taken to be as noisy as the others.
        sampling = total.clip(0) * np.maximum(whole - prior, 0) / (mean + light)
        by_design = (mean + light) ** 2 / (square + light**2 / self.freedom)
        # Satterthwaite's rule again, for heavy tails that the model does not foresee.
        by_data = 2 * (total + tiny) ** 2 / (fourth + 1e-300)
        return Contrasts(
            sampling,
            np.minimum(by_design, by_data).clip(1, self.freedom),
            np.sum(u @ self.model * u, 1),
            np.sum(u @ self.expected * u, 1).clip(0),
            prior.clip(0),
            u @ self.pull,
            lone,
        )

    def _moments(self, u: np.ndarray) -> np.ndarray:
        """The heavy units' share of information, tr B and tr B², and all changes' fourth powers.

        B is the covariance of the heavy units' changes if the model is right.
        """
        fourth = np.sum(np.square(np.square(u @ self.changes.T)), 1)
        if self.information is None:
            return np.array([*np.zeros((3, len(u))), fourth])
        assert (
            self.stratum is not None and self.peers is not None and self.stratum_sizes is not None
        )
        a = (u @ self._inverses).swapaxes(0, 1)  # by (contrast, unit, axis)
        own, peer = (
            (a.swapaxes(0, 1) @ x).swapaxes(0, 1)
            for x in (self.information, self.peers[self.stratum])
        )
        sizes, diagonal = self.stratum_sizes[self.stratum], np.arange(a.shape[1])
        # Scores are centred within their stratum, and by the estimate itself.
        shared = (own - peer / 2) @ a.swapaxes(1, 2)
        b = (shared + shared.swapaxes(1, 2)) * -(np.equal.outer(self.stratum, self.stratum) / sizes)
        b -= (own - peer) @ (own - peer).swapaxes(1, 2)
        b[:, diagonal, diagonal] += np.sum(own * a, 2)
        b *= np.outer(*[np.sqrt(sizes / np.maximum(sizes - 1, 1))] * 2)
        share = np.sum(u @ self.information.sum(0) * u, 1)
        mean = np.trace(b, axis1=1, axis2=2)
        return np.array([share / self.ways, mean / self.ways, np.sum(b**2, (1, 2)), fourth])

    @cached_property
    def _inverses(self) -> np.ndarray:
        assert self.information is not None
        return without_unit(self.information)


def without_unit(information: np.ndarray) -> np.ndarray:
    """(I − H)⁻¹ for each unit. The cap keeps errors in H from reaching a pole."""
    return spectral(information, lambda shares: 1 / np.maximum(1 - shares, 0.01))


def spectral(matrices: np.ndarray, fn: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply a function to the eigenvalues of symmetric matrices."""
    values, vectors = np.linalg.eigh(matrices)
    return vectors * fn(values)[..., None, :] @ vectors.swapaxes(-1, -2)
