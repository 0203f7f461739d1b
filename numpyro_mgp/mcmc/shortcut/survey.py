"""Fit the full data's proposal, and look for any part of the posterior that it would miss."""

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.mcmc.pilot import mean_weight
from numpyro_mgp.mcmc.shortcut.ascent import ascend, at_mode
from numpyro_mgp.mcmc.shortcut.frames import Frames
from numpyro_mgp.mcmc.shortcut.metropolis import BURN_IN, least_thinning, propose, walk
from numpyro_mgp.mcmc.shortcut.surface import Surface
from numpyro_mgp.model.rounding import check_resolution, check_rounding
from numpyro_mgp.model.start import find_start
from numpyro_mgp.structure.density import Densities

# What `survey` gives, in the plain form that workers and checkpoints take.
Survey: TypeAlias = dict[str, Tree]

MAX_THINNING = 8
_NUM_PAIRS = 3  # of starts. Opposite starts lie in different modes if labels or signs can swap
_MAX_TAIL = 0.025
_MIN_TRIALS, _MAX_TRIALS = 1024, 8192
_NUM_DRAWS = 1000  # at least, from the chain that the trials make
_SEED = Seed((0,))  # so that which sampler runs depends on the model and the data alone


class UnsuitedError(Exception):
    """A check has failed, so the run is for NUTS. The message says which, and is recorded."""


def survey(densities: Densities) -> Survey:
    """Raises `UnsuitedError` at the first failure, so the cheapest checks come first."""
    model = densities.probe.model
    starts = np.array([find_start(model, _SEED[i].generator()) for i in range(_NUM_PAIRS)])
    starts = np.concatenate([starts, -starts])
    frame = _rough_frame(Surface.of(densities), densities.probe.position, starts)
    for _ in range(2):  # a search in raw units may stop short
        frame = at_mode(frame)
        surface = Surface.of(densities.centred_at(frame.centre[0]))
        frame, found = replace(frame, surface=surface).fitted()
        if found:
            break
    else:
        raise UnsuitedError("No Gaussian fits the posterior.")
    mode = replace(frame, centre=at_mode(frame).centre)
    # A second mode may also lie beyond this one, as the starts see it.
    check_one_mode(mode, np.vstack([starts, 2 * mode.centre - starts[::_NUM_PAIRS]]))
    if (tails := frame.tails()[0]).max() > _MAX_TAIL:
        raise UnsuitedError(f"Site '{model.latent_at(int(tails.argmax()))}' has a heavy tail.")
    count = int(np.clip(2**21 // model.terms.size, _MIN_TRIALS, _MAX_TRIALS))
    trials = propose(frame, [_SEED["trials"].generator()], count)
    if not (thinning := int(least_thinning(trials.log_weight, MAX_THINNING)[0])):
        raise UnsuitedError("The posterior is too far from Gaussian.")
    # The median size of the gradient, in a Gaussian.
    slopes = 0.67 * np.linalg.norm(np.linalg.inv(frame.root[0]), axis=0)
    check_resolution(model, frame.centre[0], slopes)
    check_rounding(model, frame.centre[0], slopes, mean_weight(densities()))
    held = walk(trials.log_weight[0], _SEED["walk"].generator())[BURN_IN * thinning :]
    return {
        "draws": frame.position(trials.z[:, held[:: len(held) // _NUM_DRAWS]])[0],
        "centre": frame.centre[0],
        "root": frame.root[0],
        "mode": mode.centre[0],
        "thinning": thinning,
    }


def check_one_mode(mode: Frames, starts: np.ndarray) -> None:
    """Every start that has a finite density must climb to within one SD of this one mode."""
    frames = mode[np.zeros(len(starts), int)]
    z = np.linalg.solve(mode.root[0], (starts - mode.centre).T).T
    is_finite = np.isfinite(mode.slopes(z[None])[0][0])
    ends, _ = ascend(frames, z, 1e-6, homing=True)
    if not (np.linalg.norm(ends[is_finite], axis=1) <= 1).all():
        raise UnsuitedError("Dispersed starts do not all reach one mode.")


def _rough_frame(surface: Surface, position: np.ndarray, starts: np.ndarray) -> Frames:
    """Scales that are right for independent Gaussians, whatever their units."""
    points, row = np.vstack([position, starts]), np.zeros(1, int)
    values, gradients = (x[0] for x in surface.slopes(row, points[None]))
    kept = np.isfinite(values)
    spans = (np.median(np.abs(x[kept][1:] - x[0]), 0) for x in (points, gradients))
    scale = np.sqrt(np.divide(*spans))
    scale = np.where(np.isfinite(scale) & (scale > 0), scale, 1)
    return Frames.alike(surface, row, position, np.diag(scale))
