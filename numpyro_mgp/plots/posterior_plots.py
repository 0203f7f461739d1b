"""Pictures that set posteriors side by side."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import offset_copy
from scipy.stats import gaussian_kde

from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.inference_data import Coords
from numpyro_mgp.fits.scalars import SomeFits, VarNames, check_prob, fallbacks
from numpyro_mgp.plots.panels import (
    NOTE_WIDTH,
    as_text,
    colour_of,
    method_label,
    new_axes,
    panels,
    varying_draws,
)

# Scott's rule suits the peak, and leaves the outer contours ragged.
_SMOOTHING = 1.6


def plot_intervals(
    fits: SomeFits, var_names: VarNames = None, *, coords: Coords | None = None, prob: float = 0.95
) -> Figure:
    """Draw each method's mean and its 50% and ``prob`` intervals, a panel a parameter.

    Args:
        fits: a dict of fits as `compare` returns, a list of fits, or one. A fit that `compare`
            copied after a fallback is labelled as a copy, and dashed.
        var_names: variables, or single labels such as ``"beta[age]"``; by default, all. Entries
            that are fixed, as half of a Cholesky factor is, get no panel.
        coords: the labels to keep along each dimension, as in ArviZ.
        prob: the probability of the outer equal-tailed interval.

    Returns:
        The matplotlib figure, of at most 60 panels.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> key, y = jax.random.key(0), np.linspace(-3, 3, 50)
        >>> method = mgp.MGP(mgp.engines.GaussianMean())
        >>> figure = mgp.plot_intervals([method.run(key, y), mgp.bag(method).run(key, y)])
        >>> figure.axes[0].get_title()
        'mean'
    """
    check_prob(prob)
    (labels, draws), notes = varying_draws(fits, var_names, coords), fallbacks(fits)
    figure, axes = panels(labels, 0.8 + (0.4 if notes else 0.25) * len(draws), sharey=True)
    figure.set_figwidth(figure.get_figwidth() + NOTE_WIDTH * bool(notes))
    for ax, label in zip(axes, labels, strict=True):
        for height, (method, found) in enumerate(draws.items()):
            if label in found:
                for level, width in ((prob, 1.5), (0.5, 4)):
                    ends = np.quantile(found[label], [(1 - level) / 2, (1 + level) / 2])
                    style = _style(method in notes and level == prob)
                    ax.hlines(
                        height,
                        ends[0],
                        ends[1],
                        colors=colour_of(height),
                        linestyles=style,
                        linewidth=width,
                    )
                ax.plot(found[label].mean(), height, "o", color=colour_of(height), mfc="white")
        ax.set_yticks(range(len(draws)), [method_label(name, notes) for name in draws])
        ax.set_ylim(len(draws) - 0.4, -0.6)
    figure.supxlabel(f"Mean, 50% and {100 * prob:g}% intervals", fontsize="medium")
    return figure


def plot_regions(
    fits: SomeFits,
    var_names: VarNames = None,
    *,
    coords: Coords | None = None,
    probs: Sequence[float] = (0.5, 0.95),
    ax: Axes | None = None,
) -> Axes:
    """Draw joint highest-density regions of two parameters, with their marginals.

    Args:
        fits: a dict of fits as `compare` returns, a list of fits, or one. A fit that `compare`
            copied after a fallback is labelled as a copy, and dashed.
        var_names: variables or labels, which with ``coords`` must leave two parameters, as
            ``["beta[arm 2]", "beta[arm 3]"]`` does.
        coords: the labels to keep along each dimension, as in ArviZ.
        probs: the probabilities of the regions.
        ax: where to draw; by default, in a new figure.

    Returns:
        The matplotlib axes.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> engine, upper = mgp.engines.GaussianMean(), mgp.functionals.quantile(0.9)
        >>> method = mgp.MGP(engine, upper, num_samples=200)
        >>> fit = method.run(jax.random.key(0), np.linspace(-3, 3, 50))
        >>> mgp.plot_regions(fit).get_xlabel()
        'mean'
    """
    levels = sorted(np.atleast_1d(probs), reverse=True)
    for level in levels:
        check_prob(level)
    (labels, draws), notes = varying_draws(fits, var_names, coords), fallbacks(fits)
    if len(labels) != 2 or any(list(found) != labels for found in draws.values()):
        raise DataError(
            f"A joint region needs the same two parameters in every fit, but got "
            f"{labels[:6]}. Choose two with `var_names` or `coords`."
        )
    ax = ax or new_axes(5.5, 7 if notes else 5.5)
    top = ax.inset_axes((0, 1.02, 1, 0.16), sharex=ax)
    right = ax.inset_axes((1.02, 0, 0.16, 1), sharey=ax)
    handles = []
    for index, (method, found) in enumerate(draws.items()):
        points, colour = np.stack([x.ravel() for x in found.values()]), colour_of(index)
        x, y, density = density_grid(points, method)
        heights = [region_height(density, level) for level in levels]
        style, widths = _style(method in notes), np.linspace(1.8, 1, len(levels))
        ax.contour(x, y, density, heights, colors=colour, linewidths=widths, linestyles=style)
        ax.contourf(x, y, density, [heights[0], np.inf], colors=colour, alpha=0.08)
        top.plot(x, gaussian_kde(points[0])(x), color=colour, linestyle=style)
        right.plot(gaussian_kde(points[1])(y), y, color=colour, linestyle=style)
        handles.append(Line2D([], [], color=colour, linestyle=style))
    top.set_axis_off()
    right.set_axis_off()
    ax.set(xlabel=as_text(labels[0]), ylabel=as_text(labels[1]))
    title = " and ".join(f"{100 * level:g}%" for level in reversed(levels))
    names = [method_label(name, notes) for name in draws]
    legend = ax.legend(handles, names, title=f"{title} regions", frameon=False, loc="upper left")
    if notes:  # which are too long to share the axes with the regions
        legend.set_bbox_to_anchor(
            (0, 0), offset_copy(ax.transAxes, ax.get_figure(root=True), y=-0.5)
        )
    return ax


def _style(is_copy: bool) -> Literal["dashed", "solid"]:
    return "dashed" if is_copy else "solid"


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
