"""Convergence checks on arrays of shape (chain, draw, feature)."""

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy.stats import norm, rankdata

from numpyro_mgp.mcmc.chain import ChainDraws

# Checking more parameters than this adds time and false alarms, and little else.
_MAX_FEATURES = 200


def features(trace: ChainDraws, watched: np.ndarray) -> np.ndarray:
    """The watched coordinates of the draws, and last their log density."""
    watched = watched[:: -(-len(watched) // _MAX_FEATURES) or 1]
    return np.column_stack([trace.positions[:, watched], trace.stats["lp"]])


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    ranks = rankdata(draws.reshape(-1, draws.shape[-1]), axis=0)
    return norm.ppf(ranks / (len(ranks) + 1)).reshape(draws.shape)


def autocorrelation_time(draws: np.ndarray) -> float:
    """Transitions for each independent draw, for the slowest feature."""
    scores = _normal_scores(draws)
    scores -= scores.mean(1, keepdims=True)  # disagreement between chains is R-hat's job
    total = scores.shape[0] * scores.shape[1]
    with np.errstate(all="ignore"):
        times = total / effective_sample_size(scores)
    return float(np.nan_to_num(times, nan=total, posinf=total).max(initial=0))


def r_hat(draws: np.ndarray) -> np.ndarray:
    """Rank-normalised split R-hat for each feature; infinite for a stuck one."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(split_gelman_rubin(_normal_scores(draws)), nan=np.inf)


def drift(first: np.ndarray, last: np.ndarray) -> float:
    """The largest t statistic for a change between paired draws of many chains."""
    change = np.sign(last - first)  # signs, since bags may differ wildly in scale
    return float(np.abs(change.sum(0) / np.sqrt(np.abs(change).sum(0).clip(1))).max())
