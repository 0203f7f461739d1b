"""Pictures that set posteriors side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.stats import gaussian_kde

from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.scalars import VarNames, check_prob, scalar_draws
from numpyro_mgp.plots.panels import as_text, colour_of, panels

# Scott's rule suits the peak, and leaves the outer contours ragged.
_SMOOTHING = 1.6


def plot_intervals(
    fits: Any,
    var_names: VarNames = None,
    *,
    coords: Mapping[str, Any] | None = None,
    prob: float = 0.95,
) -> Figure:
    """Draw each method's mean and its 50% and ``prob`` intervals, a panel a parameter."""
    check_prob(prob)
    draws = scalar_draws(fits, var_names, coords)
    labels = list(dict.fromkeys(label for found in draws.values() for label in found))
    figure, axes = panels(labels, 0.8 + 0.25 * len(draws), sharey=True)
    for ax, label in zip(axes, labels, strict=True):
        for height, found in enumerate(draws.values()):
            if label in found:
                for level, width in ((prob, 1.5), (0.5, 4)):
                    ends = np.quantile(found[label], [(1 - level) / 2, (1 + level) / 2])
                    ax.hlines(height, *ends, color=colour_of(height), linewidth=width)
                ax.plot(found[label].mean(), height, "o", color=colour_of(height), mfc="white")
        ax.set_yticks(range(len(draws)), map(as_text, draws))
        ax.set_ylim(len(draws) - 0.4, -0.6)
    figure.supxlabel(f"Mean, 50% and {100 * prob:g}% intervals", fontsize="medium")
    return figure


def plot_regions(
    fits: Any,
    var_names: VarNames = None,
    *,
    coords: Mapping[str, Any] | None = None,
    probs: Sequence[float] = (0.5, 0.95),
    ax: Axes | None = None,
) -> Axes:
    """Draw joint highest-density regions of two parameters, with their marginals.

    ``var_names`` and ``coords`` must leave two, as ``["beta[arm 2]", "beta[arm 3]"]`` does.
    """
    levels = sorted(np.atleast_1d(probs), reverse=True)
    for level in levels:
        check_prob(level)
    draws = scalar_draws(fits, var_names, coords)
    labels = list(next(iter(draws.values())))
    if len(labels) != 2 or any(list(found) != labels for found in draws.values()):
        raise DataError(
            f"A joint region needs the same two parameters in every fit, but got "
            f"{labels[:6]}. Choose two with `var_names` or `coords`."
        )
    if ax is None:
        ax = plt.subplots(figsize=(5.5, 5.5), layout="constrained")[1]
    top = ax.inset_axes((0, 1.02, 1, 0.16), sharex=ax)
    right = ax.inset_axes((1.02, 0, 0.16, 1), sharey=ax)
    handles = []
    for index, (method, found) in enumerate(draws.items()):
        points, colour = np.stack([x.ravel() for x in found.values()]), colour_of(index)
        x, y, density = density_grid(points, method)
        heights = [region_height(density, level) for level in levels]
        ax.contour(
            x, y, density, heights, colors=colour, linewidths=np.linspace(1.8, 1, len(levels))
        )
        ax.contourf(x, y, density, [heights[0], np.inf], colors=colour, alpha=0.08)
        top.plot(x, gaussian_kde(points[0])(x), color=colour)
        right.plot(gaussian_kde(points[1])(y), y, color=colour)
        handles.append(Line2D([], [], color=colour))
    top.set_axis_off()
    right.set_axis_off()
    ax.set(xlabel=as_text(labels[0]), ylabel=as_text(labels[1]))
    title = " and ".join(f"{100 * level:g}%" for level in reversed(levels))
    ax.legend(
        handles, map(as_text, draws), title=f"{title} regions", frameon=False, loc="upper left"
    )
    return ax


def density_grid(points: np.ndarray, name: str = "") -> tuple[np.ndarray, ...]:
    """A kernel density estimate of draws in the plane, with the draws' own covariance."""
    centre = points.mean(1, keepdims=True)
    try:
        factor = _SMOOTHING * gaussian_kde(points).factor
        # Smoothing adds the kernel's variance, which would inflate every region.
        kde = gaussian_kde(centre + (points - centre) / np.hypot(1, factor), factor)
    except np.linalg.LinAlgError as error:
        raise DataError(
            f"The draws of fit '{name}' lie on a line, so they have no joint density. "
            "Choose two parameters that do not determine each other."
        ) from error
    low, high = np.quantile(points, [0.001, 0.999], axis=1)
    x, y = np.linspace(low - 0.15 * (high - low), high + 0.15 * (high - low), 100, axis=1)
    return x, y, kde(np.reshape(np.meshgrid(x, y), (2, -1))).reshape(len(y), len(x))


def region_height(density: np.ndarray, prob: float) -> float:
    """The density above which ``prob`` of the mass lies."""
    ordered = np.sort(density, axis=None)[::-1]
    return float(ordered[np.searchsorted(np.cumsum(ordered), prob * ordered.sum())])
