"""The Pólya urn that gives simulated rows their covariates."""

import numpy as np

from numpyro_mgp.compute.runtime import off_turn


def draw_rows(
    rng: np.random.Generator, weights: np.ndarray, num_paths: int, horizon: int
) -> np.ndarray:
    """For each path and step, an observed row, chosen among all the rows so far.

    Choosing uniformly among the observed rows alone would treat their distribution
    as known, and understate the uncertainty of any functional.
    """
    if not horizon:
        return np.zeros((num_paths, 0), np.int32)
    with off_turn(len(weights)):
        edges = np.cumsum(weights)
    steps = np.arange(horizon)
    picks = rng.random((num_paths, horizon)) * (edges[-1] + steps)
    # A pick beyond the observed rows copies an earlier step; follow it to its source.
    source = np.where(picks < edges[-1], steps, picks - edges[-1]).astype(np.int32)
    while not np.array_equal(deeper := np.take_along_axis(source, source, 1), source):
        source = deeper
    rows = np.searchsorted(edges, np.take_along_axis(picks, source, 1), side="right")
    return rows.astype(np.int32)


def draw_shares(
    rng: np.random.Generator, weights: np.ndarray, rows: np.ndarray, num_steps: float = np.inf
) -> np.ndarray:
    """For each path, each observed row's share of the ``num_steps`` that follow ``rows``."""
    with off_turn(len(rows) * len(weights)):
        if (weights == 1).all():  # the same law, twice as fast
            limit = rng.standard_exponential((len(rows), len(weights)))
        else:
            limit = rng.standard_gamma(weights, (len(rows), len(weights)))
        # Gamma variables add, and each step has added 1 to its row's shape.
        np.add.at(
            limit, (np.arange(len(rows))[:, None], rows), rng.standard_exponential(rows.shape)
        )
        limit /= limit.sum(1, keepdims=True)
    return limit if np.isinf(num_steps) else rng.multinomial(int(num_steps), limit) / num_steps
