"""From the units' scores and information to a `Jackknife`, and to where each bag should lie."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from numpyro_mgp.compute.batching import chunk_size, concatenate
from numpyro_mgp.compute.runtime import off_turn, parallel_map
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.jackknife import Jackknife, spectral, without_unit
from numpyro_mgp.resampling.score_variance import by_cluster, centred_scores, score_variance
from numpyro_mgp.resampling.units import Units

# A unit with less leverage than this changes a variance by under 5%, whatever its direction.
HEAVY = 0.05
# Limits on cost. Each unit's information takes p² densities for all of them together.
_MAX_HEAVY, _MAX_PARAMETERS, _MAX_CHANGES = 128, 100, 2000
# The share of a direction that one unit must hold before we ask whether it is the only one.
_ALL = 0.9


class Heavy(NamedTuple):
    """The units that hold much of the information in some direction."""

    units: np.ndarray
    information: np.ndarray
    stratum: np.ndarray
    peers: np.ndarray
    stratum_sizes: np.ndarray
    lone: np.ndarray
    singled: np.ndarray


@dataclass(frozen=True, eq=False)
class LeaveOut:
    """In the coordinates of `Jackknife`. A piece is a unit, or a cell of two-way clusters."""

    units: Units
    owners: Sequence[np.ndarray]  # for each way, each piece's unit
    halves: Sequence[np.ndarray]  # one or two estimates of the scores, by (piece, axis)
    leverage: np.ndarray | None  # the trace of each unit's information, unless it has kinks
    information: Callable[[np.ndarray], np.ndarray]  # summed by a label for each unit
    is_starved: Callable[[], bool]  # whether some direction rests on a handful of units
    prior: np.ndarray
    pull: np.ndarray

    def jackknife(self, model: np.ndarray, model_error: float, rate: float) -> Jackknife:
        units, heavy, size = self.units, self._heavy, len(self.prior)
        counts = np.maximum(units.frequencies, 1)[:, None]
        scores, means = centred_scores(units, self._by_unit)
        # For a single row, this is the whole correction. A group's trace spans many directions.
        most = 0.5 if units.kind != "groups" and units.second is None else HEAVY
        scales = (1 - self._leverage.clip(0, most)) ** -0.5
        changes = scores * scales.astype(scores.dtype)[:, None]
        if heavy:
            inverses = without_unit(heavy.information)
            changes[heavy.units] = np.einsum("gij,gj->gi", inverses, scores[heavy.units])
        variance = score_variance(units, self.owners, self.halves)
        variance += changes.T @ changes - scores.T @ scores
        changes /= counts**0.25  # so that a cell's fourth power is that of all its units
        largest = np.argsort(-np.einsum("ij,ij->i", changes, changes))[:_MAX_CHANGES]
        # A bound, as zero is for a scale, holds a parameter by the prior's slope.
        fixed = self.prior + np.outer(self.pull, self.pull)
        if len(means) > 1 and units.second is None:
            fixed = fixed + means.T * units.stratum_sizes @ means
        listed = heavy._asdict() if heavy else dict.fromkeys(["lone", "singled"], 0 * fixed)
        unlisted = np.delete(self._leverage, listed.pop("units", []))
        is_blind = (
            self.is_starved() if self.leverage is None else most == HEAVY and (unlisted > 0.5).any()
        )
        return Jackknife(
            variance=spectral(variance, lambda x: x.clip(0)),  # which rounding can undo
            changes=changes[largest].astype(np.float32),
            model=model,
            model_error=model_error,
            expected=min(rate, 1) * (np.eye(size) - fixed),
            prior=self.prior,
            pull=self.pull,
            freedom=max(units.freedom, 1),
            ways=len(self.owners),
            is_blind=int(is_blind),
            **listed,
        )

    def predicted(self, bags: Bags) -> np.ndarray:
        """Each bag's estimate after one scoring step, which is exact for least squares."""
        scores, heavy, whole = self.halves[0], self._heavy, np.eye(len(self.prior))
        total = scores.sum(0, float)

        def predict(members: range) -> np.ndarray:
            counts = np.array([bags[bag] for bag in members], scores.dtype)
            with off_turn(counts.size):
                weights = counts
                if len(self.owners) > 1:
                    weights = counts[:, self.owners[0]] * counts[:, self.owners[1]]
                slopes = weights @ scores - bags.fraction * total
            precision = bags.fraction * (whole - self.prior) + self.prior
            if heavy:
                extra = (counts[:, heavy.units] - bags.fraction) / len(self.owners)
                precision = precision + np.tensordot(extra, heavy.information, 1)
                return np.linalg.solve(precision + 1e-6 * whole, slopes[..., None])[..., 0]
            return np.linalg.solve(precision, slopes.T).T

        step = chunk_size(max(len(scores), whole.size))
        blocks = [bags.indices[i : i + step] for i in range(0, bags.count, step)]
        return concatenate(parallel_map(predict, blocks))

    @property
    def _by_unit(self) -> np.ndarray:
        scores = self.halves[0] if len(self.halves) == 1 else np.mean(self.halves, 0)
        if len(self.owners) == 1:
            return scores
        return by_cluster(self.units, self.owners, scores - scores.mean(0))

    @cached_property
    def _leverage(self) -> np.ndarray:
        """That of one independent unit. A series' rows are never left out one by one."""
        if self.leverage is None or (self.units.block_size or 1) > 1:
            return np.zeros(self.units.count)
        return self.leverage / np.maximum(self.units.frequencies, 1)

    @cached_property
    def _heavy(self) -> Heavy | None:
        units, ways = self.units, len(self.owners)
        found = np.flatnonzero((self._leverage > HEAVY) & (units.frequencies > 0))
        found = found[np.argsort(-self._leverage[found], kind="stable")]
        found = found[np.cumsum(units.frequencies[found]) <= _MAX_HEAVY]
        if not len(found) or len(self.prior) > _MAX_PARAMETERS:
            return None
        # Each heavy unit, then the rest of each of their strata, then all other units.
        strata, stratum = np.unique(units.strata[found], return_inverse=True)
        rest = np.full(len(units.stratum_sizes), len(strata))
        rest[strata] = range(len(strata))
        labels = len(found) + rest[units.strata]
        labels[found] = range(len(found))
        # Observed information can be indefinite, and its shares must still sum to one.
        parts = spectral(np.nan_to_num(self.information(labels)), lambda x: x.clip(0))
        whole = parts.sum(0) / ways + self.prior
        scale = spectral(whole, lambda x: x.clip(1e-6) ** -0.5)
        parts = scale @ parts @ scale
        counts = units.frequencies[found]
        own = parts[: len(found)] / counts[:, None, None]
        lone = self._lone(own, parts.sum(0) / ways)
        own = own - lone
        totals = np.zeros((len(strata), *whole.shape))
        np.add.at(totals, stratum, own * counts[:, None, None])
        others = parts[len(found) :][: len(strata)]
        totals[: len(others)] += others
        sizes, each = units.stratum_sizes[strata], np.repeat(np.arange(len(found)), counts)
        ranks = np.sum(np.linalg.eigvalsh(lone) > HEAVY, 1)
        usual = np.median(np.pad(ranks, (0, units.count - len(ranks))))  # 1 with fixed effects
        parts_alone = lone.sum(0), lone[ranks > usual].sum(0)
        peers = totals / sizes[:, None, None]
        return Heavy(found[each], own[each], stratum[each], peers, sizes, *parts_alone)

    def _lone(self, own: np.ndarray, total: np.ndarray) -> np.ndarray:
        """The part of each unit's information that lies where no other unit has any."""
        root = spectral(total, lambda x: x.clip(1e-3) ** 0.5)
        inverse = np.linalg.inv(root)
        lone = root @ spectral(inverse @ own @ inverse, lambda x: x * (x > _ALL)) @ root
        return lone * (lone.any() and self.is_starved())
