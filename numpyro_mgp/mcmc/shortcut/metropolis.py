"""The independence sampler, and what its importance weights say of how fast it mixes."""

from collections.abc import Sequence
from math import lgamma
from typing import NamedTuple

import numpy as np

from numpyro_mgp.compute.batching import concatenate
from numpyro_mgp.mcmc.shortcut.frames import Frames

Generators = Sequence[np.random.Generator] | np.ndarray

BURN_IN = 3  # in thinning intervals
# The chance that a chain has not moved since its last draw, and by its first draw.
MAX_STICKING = np.array([0.1, 0.01])
# A share of the proposals is far wider than the frame, to find what the frame misses.
_WIDE_SHARE, _WIDE_FREEDOM, _WIDE_SCALE = 0.1, 4.0, 1.5
_SEGMENT = 2048  # proposals for each chain that are held at once


class Proposals(NamedTuple):
    """By (item, proposal)."""

    z: np.ndarray
    log_density: np.ndarray
    log_weight: np.ndarray


def propose(frames: Frames, rngs: Generators, count: int) -> Proposals:
    """From a mixture of two multivariate t laws, whose tails outweigh any exponential one."""
    size = frames.size
    freedom, scale = np.array([4.0 * size + 8, _WIDE_FREEDOM]), np.array([1, _WIDE_SCALE])

    def draw(rng: np.random.Generator) -> np.ndarray:
        part = (rng.random(count) < _WIDE_SHARE).astype(int)
        radii = scale[part] * np.sqrt(freedom[part] / rng.chisquare(freedom[part]))
        return radii[:, None] * rng.standard_normal((count, size))

    z = np.stack(list(map(draw, rngs)))
    squares, shares = np.sum(z**2, 2), (1 - _WIDE_SHARE, _WIDE_SHARE)
    parts = [
        np.log(share) + lgamma((df + size) / 2) - lgamma(df / 2) - size / 2 * np.log(df * s**2)
        - (df + size) / 2 * np.log1p(squares / (df * s**2))
        for share, df, s in zip(shares, freedom, scale, strict=True)
    ]  # fmt: skip
    values = frames.values(z)
    return Proposals(z, values, values - np.logaddexp(*parts))


def sticking(log_weights: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """By (item, number of steps), the chance that a stationary chain rejects all of them.

    That bounds the distance of a chain's law from its target, to the extent that these proposals
    have met the target's high weights.
    """
    ordered, count = np.sort(log_weights), log_weights.shape[1]
    weights = np.exp(ordered - ordered[:, -1:]).clip(1e-300)
    below = np.cumsum(weights, 1)
    rejection = (np.arange(1, count + 1) - below / weights) / count
    chances = [np.sum(weights * rejection**k, 1) / below[:, -1] for k in steps]
    return np.nan_to_num(np.transpose(chances), nan=1)


def least_thinning(log_weights: np.ndarray, limit: int) -> np.ndarray:
    """For each item, the first that keeps within `MAX_STICKING`, or 0 if none to ``limit`` does."""
    steps = np.outer(np.arange(1, limit + 1), [1, BURN_IN + 1])
    chances = sticking(log_weights, steps.ravel()).reshape(-1, *steps.shape)
    is_enough = np.asarray((chances <= MAX_STICKING).all(2))
    return (is_enough.argmax(1) + 1) * is_enough.any(1)


def run_chains(
    frames: Frames, rngs: Generators, num_draws: int, thinning: int
) -> dict[str, np.ndarray]:
    """By (item, draw), positions and statistics; and by item, its `sticking` at the two lags."""
    # A start of no weight gives way to the first proposal.
    nowhere = np.full((len(frames), 1), -np.inf)
    parts, weights = [], []
    state = Proposals(np.zeros((len(frames), 1, frames.size)), nowhere, nowhere)
    total, items = BURN_IN + num_draws, np.arange(len(frames))[:, None]
    for done in range(0, total, length := max(_SEGMENT // thinning, 1)):
        count = min(length, total - done) * thinning
        new = propose(frames, rngs, count)
        pool = Proposals(*(np.concatenate(x, 1) for x in zip(state, new, strict=True)))
        held = np.array(list(map(walk, pool.log_weight, rngs)))
        kept = Proposals(*(x[items, held[:, thinning - 1 :: thinning]] for x in pool))
        moves = (held == np.arange(1, count + 1)).reshape(len(frames), -1, thinning).mean(2)
        parts.append([x.swapaxes(0, 1) for x in (frames.position(kept.z), kept.log_density, moves)])
        weights.append(new.log_weight)
        state = Proposals(*(x[:, -1:] for x in kept))
    positions, values, moves = (x[BURN_IN:].swapaxes(0, 1) for x in concatenate(parts))
    lp = values + frames.surface.offsets[frames.rows, None]
    # With a fresh momentum, as a Hamiltonian chain would have at this draw.
    kinetic = np.stack([rng.standard_gamma(frames.size / 2, num_draws) for rng in rngs])
    lags = thinning * np.array([1, BURN_IN + 1])
    return {
        "positions": positions,
        "lp": lp,
        "energy": kinetic - lp,
        "acceptance_rate": moves,
        "sticking": sticking(np.concatenate(weights, 1), lags),
    }


def walk(log_weights: np.ndarray, rng: np.random.Generator) -> list[int]:
    """Metropolis–Hastings from the first point: the index of the one that it holds at each step."""
    held, current, heights = [], 0, log_weights.tolist()
    for index, margin in enumerate(rng.standard_exponential(len(heights) - 1).tolist(), 1):
        if heights[index] + margin >= heights[current]:
            current = index
        held.append(current)
    return held
