"""Draws by their ranks, and increasing maps between a variable's scale and another."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtri


class Link(NamedTuple):
    forward: Callable[[np.ndarray], np.ndarray]
    inverse: Callable[[np.ndarray], np.ndarray]


_LINKS = [
    Link(np.positive, np.positive),
    Link(np.log, np.exp),
    Link(lambda x: -np.log(-x), lambda x: -np.exp(-x)),
    Link(logit, expit),
    Link(np.arctanh, np.tanh),
]


def normal_quantiles(count: int) -> np.ndarray:
    return ndtri((np.arange(count) + 0.5) / count)


def arranged(ordered: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Sorted values, put in the ranks of the rows that ``order`` sorts."""
    result = np.empty(order.shape)
    np.put_along_axis(result, order, ordered, -1)
    return result


def standardised(rows: np.ndarray) -> np.ndarray:
    centred = rows - rows.mean(-1, keepdims=True)
    return centred / np.maximum(np.sqrt(np.mean(centred**2, -1, keepdims=True)), 1e-300)


def slopes(values: np.ndarray, against: np.ndarray) -> np.ndarray:
    """Of one sorted row by another, over their middle 80%."""
    cut = values.shape[-1] // 10
    return (values[..., -1 - cut] - values[..., cut]) / (against[..., -1 - cut] - against[..., cut])


def straightest(values: np.ndarray, against: np.ndarray) -> Link:
    """The usual scale on which some sorted values are most nearly linear in others."""
    with np.errstate(all="ignore"):
        options = np.array([scale.forward(values) for scale in _LINKS])
        fits = np.nan_to_num(standardised(options) @ against, nan=-np.inf)
    return _LINKS[fits.argmax()]


def translated(new: np.ndarray, old: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Map ``new`` by the increasing function that takes the sorted ``old`` to ``values``.

    Within the draws that needs no scale, so all transforms of a variable get one answer.
    Beyond them it goes on in a straight line, on the scale that has been straightest.
    """
    scale = straightest(values, standardised(old))
    known = scale.forward(values)
    beyond = new - new.clip(old[0], old[-1])
    return scale.inverse(np.interp(new, old, known) + beyond * slopes(known, old))
