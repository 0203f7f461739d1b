"""Effective sample sizes and Monte Carlo errors, for many parameters at once.

These are the estimators of Vehtari et al. (2021), and they agree with ArviZ's, which take a
millisecond for each parameter. Draws are by (parameter, chain, draw).
"""

from functools import lru_cache

import numpy as np
from scipy import fft, special

MIN_DRAWS = 4  # in a chain
_FIRST_LAGS = 10  # enough for most parameters, and far cheaper than all of them


def ess(draws: np.ndarray) -> np.ndarray:
    """The effective sample size of a mean, from split chains."""
    halves = _split(draws)
    _, chains, length = halves.shape
    means = halves.mean(2)
    centred, between = halves - means[..., None], means.var(1, ddof=1, dtype=float)
    lags = range(min(_FIRST_LAGS, length))
    sums = [np.einsum("pcd,pcd->p", centred[..., k:], centred[..., : length - k]) for k in lags]
    time, is_open = _geyer(np.stack(sums, 1) / (chains * length), between, length)
    if is_open.any():
        size = fft.next_fast_len(2 * length, real=True)
        power = np.mean(np.abs(fft.rfft(centred[is_open], size)) ** 2, 1)
        every = fft.irfft(power, size)[:, :length] / length
        time[is_open] = _geyer(every, between[is_open], length)[0]
    total = chains * length
    return np.where(sums[0] + between == 0, total, total / np.maximum(time, 1 / np.log10(total)))


def ess_bulk(draws: np.ndarray) -> np.ndarray:
    """That of the draws' normal scores, with tied draws at their mean rank."""
    rows = _split(draws).reshape(len(draws), -1)
    size, ordered = rows.shape[1], np.sort(rows)
    table = _normal_scores(size)
    scores = np.tile(table[::2], len(rows))
    row, place = np.nonzero(ordered[:, 1:] == ordered[:, :-1])
    if len(tied := row * size + place):
        starts = np.flatnonzero(np.diff(tied, prepend=-2) > 1)
        counts = np.diff(starts, append=len(tied))
        scores[tied] = scores[tied + 1] = np.repeat(table[2 * place[starts] + counts], counts)
    result = np.empty_like(scores)
    result[(np.argsort(rows) + size * np.arange(len(rows))[:, None]).ravel()] = scores
    return ess(result.reshape(*draws.shape[:2], -1))


def mcse_sd(standardised: np.ndarray) -> np.ndarray:
    """As a share of the SD, for draws of mean 0 and variance about 1."""
    squares = standardised**2
    variance = squares.mean((1, 2), dtype=float)
    return np.sqrt(squares.var((1, 2)) / ess(squares) / variance / 4)


def mcse_quantile(draws: np.ndarray, ordered: np.ndarray, prob: float) -> np.ndarray:
    """``ordered`` holds each parameter's draws, sorted."""
    size = ordered.shape[1]
    count = ess((draws <= ordered[:, int(prob * (size - 1)), None, None]).astype(np.float32))
    shares = special.betaincinv(count * prob + 1, count * (1 - prob) + 1, special.ndtr([[-1], [1]]))
    places = np.clip([np.floor(shares[0] * size - 1), np.ceil(shares[1] * size - 1)], 0, size - 1)
    low, high = ordered[np.arange(len(ordered)), places.astype(int)].astype(float)
    return (high - low) / 2


def _split(draws: np.ndarray) -> np.ndarray:
    count, chains, length = draws.shape
    even = np.delete(draws, length // 2, 2) if length % 2 else draws
    return even.reshape(count, 2 * chains, length // 2)


def _geyer(covariances: np.ndarray, between: np.ndarray, length: int) -> tuple[np.ndarray, ...]:
    """Autocorrelation times by the initial monotone sequence, and which need further lags."""
    variance = covariances[:, :1].astype(float)
    rho = 1 - (variance * length / (length - 1) - covariances) / (variance + between[:, None])
    rho[:, 0] = 1
    most = max((length - 3) // 2, 0) + 1
    count = min(most, rho.shape[1] // 2)
    pairs = rho[:, : 2 * count].reshape(len(rho), count, 2).sum(2)
    is_open = (pairs > 0).all(1)
    last, rows = np.where(is_open, count - 1, (pairs > 0).argmin(1)), np.arange(len(rho))
    total = np.sum(np.minimum.accumulate(pairs, 1), 1, where=np.arange(count) < last[:, None])
    rest = np.where(is_open, rho[rows, 2 * last], np.maximum(rho[rows, 2 * last], 0))
    return np.where(np.isnan(pairs[:, 0]), np.nan, 2 * total + rest - 1), is_open & (count < most)


@lru_cache(maxsize=4)
def _normal_scores(size: int) -> np.ndarray:
    """Blom's, for the ranks 1, 1.5, 2, and so on."""
    return special.ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4)).astype("f4")
