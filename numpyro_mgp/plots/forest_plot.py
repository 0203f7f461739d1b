"""Several estimates on one axis, as a journal prints them."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, LogLocator, MaxNLocator, NullLocator

from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.inference_data import Coords
from numpyro_mgp.fits.scalars import SomeFits, VarNames, by_method, check_prob, fallbacks
from numpyro_mgp.plots.panels import (
    as_text,
    check_legible,
    colour_of,
    method_label,
    new_axes,
    varying_draws,
)

_MARKERS = "osD^vPX"  # which tell methods apart in black and white


def plot_forest(
    fits: SomeFits,
    var_names: VarNames = None,
    *,
    coords: Coords | None = None,
    prob: float = 0.95,
    log: bool | None = None,
    null: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each parameter's median and interval on a shared axis, with their values beside it.

    Args:
        fits: a dict of fits as `compare` returns, a list of fits, or one.
        var_names: variables, or single labels such as ``"beta[age]"``; by default, all. Entries
            that are fixed, as half of a Cholesky factor is, get no row.
        coords: the labels to keep along each dimension, as in ArviZ.
        prob: the probability of the equal-tailed interval.
        log: whether the axis is logarithmic; by default, if all are `average_effect`'s ratios.
        null: where to draw the line of no effect; by default, 1 for ratios and otherwise 0.
        ax: where to draw; by default, in a new figure.

    Returns:
        The matplotlib axes.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> key, y = jax.random.key(0), np.linspace(1, 3, 50)
        >>> method = mgp.MGP(mgp.engines.GaussianMean())
        >>> ax = mgp.plot_forest([method.run(key, y), mgp.bag(method).run(key, y)], log=True)
        >>> ax.get_xscale(), ax.get_yticklabels()[0].get_text()
        ('log', 'mean')
    """
    check_prob(prob)
    (labels, draws), notes = varying_draws(fits, var_names, coords), fallbacks(fits)
    check_legible(len(labels))
    ratios = {
        name
        for posterior in by_method(fits).values()
        for name, variable in posterior.data_vars.items()
        if "ratio" in variable.attrs.get("contrast", "")
    }
    variables = list(dict.fromkeys(label.partition("[")[0] for label in labels))
    are_ratios = ratios.issuperset(variables)
    log = are_ratios if log is None else log
    levels = [(1 - prob) / 2, 0.5, (1 + prob) / 2]
    ends = {
        method: {label: np.quantile(x, levels) for label, x in found.items()}
        for method, found in draws.items()
    }
    if log and (bad := [k for found in ends.values() for k, x in found.items() if x[0] <= 0]):
        raise DataError(
            f"The interval of '{bad[0]}' reaches 0, so it has no logarithm. Pass `log=False`."
        )
    step = 0.8 / len(draws)
    ax = ax or new_axes(7, 1.2 + len(labels) * (0.12 + 0.2 * len(draws)))
    ax.axvline(float(log or are_ratios) if null is None else null, color="grey", lw=1, ls="dashed")
    for index, (method, found) in enumerate(ends.items()):
        if not found:
            continue
        heights = [labels.index(label) + step * (index + 0.5) - 0.4 for label in found]
        lower, median, upper = np.transpose(list(found.values()))
        colour, marker = colour_of(index), _MARKERS[index % len(_MARKERS)]
        ax.hlines(heights, lower, upper, colour, "dashed" if method in notes else "solid")
        ax.plot(median, heights, marker, color=colour, ms=4.5, label=method_label(method, notes))
        for height, (label, values) in zip(heights, found.items(), strict=True):
            text = _printed(values, max(np.ptp(x[label]) for x in ends.values() if label in x))
            place, side = (1.02, height), ax.get_yaxis_transform()
            ax.annotate(text, place, xycoords=side, va="center", fontsize="small")
    # The rows of one variable need not repeat its name.
    is_one = len(variables) == 1 and variables != labels
    ticks = [x.partition("[")[2][:-1] for x in labels] if is_one else labels
    ax.set_yticks(range(len(labels)), map(as_text, ticks))
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    title = f"{as_text(variables[0])}: median" if is_one else "Median"
    ax.set(ylim=(len(labels) - 0.5, -0.5), xlabel=f"{title} and {100 * prob:g}% interval")
    if log:
        _log_axis(ax)
    if len(draws) > 1:
        columns = 2 if notes else len(draws) if len(draws) <= 4 else 3
        ax.legend(frameon=False, ncols=columns, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def _printed(values: np.ndarray, width: float) -> str:
    """To the second significant digit of the parameter's widest interval."""
    digits = int(np.clip(1 - np.floor(np.log10(width or 1)), 0, 12))
    lower, median, upper = (f"{x:z.{digits}f}".replace("-", "−") for x in values)
    return f"{median} ({lower}, {upper})"


def _log_axis(ax: Axes) -> None:
    """With plain numbers, since ratios seldom span a power of ten."""
    ax.set_xscale("log")
    low, high = ax.get_xlim()
    wide = LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,), numticks=9)
    ticks = (wide if high > 6 * low else MaxNLocator(5, steps=[1, 2, 5])).tick_values(low, high)
    ax.xaxis.set(
        major_locator=FixedLocator([x for x in ticks if x > 0]), minor_locator=NullLocator()
    )
    ax.xaxis.set_major_formatter("{x:g}")
