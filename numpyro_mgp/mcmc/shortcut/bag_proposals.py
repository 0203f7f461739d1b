"""Each bag's proposal: the full data's at the bag's own mode, or else one fitted to the bag.

A bag's proposal and thinning are settled before its chain runs. Choosing among finished chains
would favour those that had not met the target's tails.
"""

from dataclasses import dataclass, replace

import numpy as np

from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.mcmc.shortcut.ascent import ascend, at_mode
from numpyro_mgp.mcmc.shortcut.frames import Frames
from numpyro_mgp.mcmc.shortcut.metropolis import Generators, least_thinning, propose, run_chains
from numpyro_mgp.mcmc.shortcut.surface import Surface
from numpyro_mgp.mcmc.shortcut.survey import MAX_THINNING, Survey, UnsuitedError, check_one_mode
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.structure.density import Densities

_TOLERANCE = 0.3  # a squared step, in SDs, that is taken without looking where it lands
# The full data's proposal serves a bag if the gradient at a typical point is within this squared
# distance of the Gaussian's, which on average bounds the variance of the log weights,
_MAX_MISFIT = 1.0
# and if no direction's curvature is off by more than this share.
_MAX_BEND, _NO_BEND = 0.4, 0.05
_MAX_TAIL = 0.25  # ten times the full data's limit, since few bags are that unlike it
_MAX_AUDITED_TAIL = 1.0  # for the most extreme of them
_NUM_TRIALS = 128
_MAX_THINNING = 3 * MAX_THINNING


@dataclass(frozen=True)
class BagProposals:
    densities: Densities
    bags: Bags
    survey: Survey
    seed: Seed
    num_draws: int

    def fit(self, members: list[int]) -> dict[str, Tree]:
        """By bag, its chain's results. A thinning of 0 marks one that is left for NUTS."""
        rngs = np.array([self.seed[bag].generator() for bag in members])
        modes, distance = self._modes(members)
        frames = replace(modes, centre=modes.centre + self._skew, root=modes.root.copy())
        misfit = _misfit(frames, modes, rngs)
        is_own = ~(misfit <= _MAX_MISFIT)
        slowing = 1 + np.sqrt(np.where(is_own, 0, misfit))
        thinning = np.rint(self.survey["thinning"] * slowing).astype(int)
        if is_own.any():
            own, thinning[is_own] = _own_proposals(modes[is_own], rngs[is_own])
            frames.centre[is_own], frames.root[is_own] = own.centre, own.root
        by_draw = len(members), self.num_draws
        results = {name: np.zeros(by_draw) for name in ("lp", "energy", "acceptance_rate")}
        results["positions"] = np.zeros((*by_draw, frames.size))
        results["sticking"] = np.zeros((len(members), 2))
        for steps in set(thinning.tolist()) - {0}:
            alike = thinning == steps
            for name, x in run_chains(frames[alike], rngs[alike], self.num_draws, steps).items():
                results[name][alike] = x
        thinning[~np.isfinite(results["lp"]).all(1)] = 0
        return results | {
            "thinning": thinning,
            "is_own": is_own,
            "misfit": misfit,
            "distance": distance,
        }

    def audit(self, bag: int) -> str:
        """Why a bag fails the full data's checks of tails and modes, if it does."""
        mode = at_mode(self._modes([bag])[0])
        frame, found = mode.fitted()
        if not found or frame.tails().max() > _MAX_AUDITED_TAIL:
            return "It has a heavy tail, or no Gaussian fits it."
        signs = _signs([self.seed["audit", bag].generator()] * 2, frame.size)
        around = frame.position(5 * np.concatenate([signs, -signs])[None])[0]
        try:
            check_one_mode(replace(frame, centre=mode.centre), around)
        except UnsuitedError as error:
            return str(error)
        return ""

    @property
    def _skew(self) -> np.ndarray:
        return self.survey["centre"] - self.survey["mode"]

    def _modes(self, members: list[int]) -> tuple[Frames, np.ndarray]:
        """The full data's frame at each bag's mode, and how far that has moved."""
        surface = Surface.of(self.densities, [self.bags[bag] for bag in members])
        root = self.survey["root"] / np.sqrt(float(self.bags.fraction))
        frames = Frames.alike(surface, np.arange(len(members)), self.survey["mode"], root)
        z, _ = ascend(frames, 0 * frames.centre, _TOLERANCE)
        return frames.moved(z), np.linalg.norm(z, axis=1)


def _signs(rngs: Generators, size: int) -> np.ndarray:
    return np.sign([rng.random(size) - 0.5 for rng in rngs])


def _misfit(frames: Frames, modes: Frames, rngs: Generators) -> np.ndarray:
    """As `_MAX_MISFIT` measures it, or infinite if one direction is beyond `_MAX_BEND`.

    Weights barely show that one direction of many has widened, as when a bag loses a rare
    level's rows. Power iteration on the gradient's error finds that direction.
    """

    def errors(frames: Frames, z: np.ndarray) -> np.ndarray:
        values, slopes = frames.slopes(z[:, None])
        return np.where(np.isfinite(values), slopes[:, 0] + z, np.inf)

    error = errors(frames, _signs(rngs, frames.size))
    misfit = np.sum(error**2, 1)
    active = np.flatnonzero((misfit <= _MAX_MISFIT) & (misfit > 0))
    for _ in range(3):
        if not len(active):
            break
        two_sds = 2 * error[active] / np.linalg.norm(error[active], axis=1, keepdims=True)
        error[active] = errors(modes[active], two_sds)
        bend = np.linalg.norm(error[active], axis=1) / 2
        misfit[active[~(bend <= _MAX_BEND)]] = np.inf
        active = active[(bend > _NO_BEND) & (bend <= _MAX_BEND)]
    return misfit


def _own_proposals(frames: Frames, rngs: Generators) -> tuple[Frames, np.ndarray]:
    """With the thinning for each, or 0. So few trials understate it, and so it is doubled."""
    frames, found = at_mode(frames).fitted()
    is_regular = found & (frames.tails().max(1) <= _MAX_TAIL)
    trials = propose(frames, rngs, _NUM_TRIALS)
    return frames, is_regular * 2 * least_thinning(trials.log_weight, _MAX_THINNING)
