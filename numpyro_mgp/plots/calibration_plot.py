"""The picture of a calibration."""

from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from numpyro_mgp.diagnostics.calibration import JointCalibration, calibration, joint_calibration
from numpyro_mgp.fits.attributes import Attributes, RateSearch
from numpyro_mgp.fits.inference_data import Coords, Fit, group_of
from numpyro_mgp.fits.scalars import VarNames
from numpyro_mgp.fits.spread import BAGS_PER_PARAMETER, bagged_posterior, bagging_of, chosen_names
from numpyro_mgp.plots.panels import as_text, check_legible, colour_of

_COLOURS = {
    "safe": colour_of(2),
    "too narrow": colour_of(1),
    "check the unit": colour_of(3),
    "unclear": "grey",
}
_NOMINAL: dict[str, Any] = {"color": "grey", "linestyle": "dashed", "linewidth": 1}


def plot_calibration(
    fit: Fit, var_names: VarNames = None, *, coords: Coords | None = None, prob: float = 0.95
) -> Figure:
    """Draw a bagged fit's `calibration`, or the search of `GPC`, beside `joint_calibration`.

    Args:
        fit: one from `bag` or `GPC`. The joint panel needs ten bags for each parameter.
        var_names: variables or labels; by default, all but the deterministic and local sites.
        coords: the labels to keep along each dimension, as in ArviZ.
        prob: the probability of the unbagged interval.

    Returns:
        The matplotlib figure.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> method = mgp.bag(mgp.MGP(mgp.engines.GaussianMean()))
        >>> fit = method.run(jax.random.key(0), np.linspace(-3, 3, 50))
        >>> mgp.plot_calibration(fit).axes[0].get_xlabel()
        'Coverage of the unbagged 95% interval'
    """
    if search := Attributes.of(fit).search:
        figure, axes = _figure(2, 0)
        _draw_search(axes[0], group_of(fit, "search"), search)
    else:
        var_names = chosen_names(bagged_posterior(fit), var_names, skipped="deterministic")
        table = calibration(fit, var_names, coords=coords, prob=prob)
        check_legible(len(table))
        joint = bagging_of(group_of(fit)).num_bags >= BAGS_PER_PARAMETER * len(table)
        figure, axes = _figure(1 + joint, len(table))
        _draw_parameters(axes[0], table, prob)
    for ax in axes[1:]:
        _draw_joint(ax, joint_calibration(fit, var_names, coords=coords))
    return figure


def _figure(columns: int, rows: int) -> tuple[Figure, list[Axes]]:
    size = 0.5 + 4.5 * columns, max(4, 1.5 + 0.22 * rows)
    figure, axes = plt.subplots(1, columns, figsize=size, squeeze=False, layout="constrained")
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, list(axes.flat)


def _draw_parameters(ax: Axes, table: pd.DataFrame, prob: float) -> None:
    ax.axvline(prob, **_NOMINAL)
    for verdict, colour in _COLOURS.items():
        if len(rows := table.reset_index().query("verdict == @verdict")):
            ax.hlines(rows.index, rows["coverage_low"], rows["coverage_high"], color=colour)
            ax.plot(rows["coverage"], rows.index, "o", color=colour, label=verdict)
    ax.set_yticks(range(len(table)), map(as_text, table.index))
    ax.set(ylim=(len(table) - 0.5, -0.5), xlabel=f"Coverage of the unbagged {prob:.0%} interval")
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))


def _draw_search(ax: Axes, rounds: xr.Dataset, search: RateSearch) -> None:
    rates, shares = rounds["learning_rate"].values, rounds["coverage"].values
    ax.axhline(search.prob, **_NOMINAL)
    ax.axvline(search.learning_rate, color=colour_of(1), linewidth=1)
    ax.plot(rates, shares, "o-", color=colour_of(0))
    for index, point in enumerate(zip(rates, shares, strict=True)):
        ax.annotate(str(index + 1), point, (5, 5), textcoords="offset points")
    outcome = "Converged" if search.converged else "Did not converge; stopped"
    ax.set(xscale="log", xlabel="Learning rate", ylabel="Bootstrap coverage in each round")
    ax.set_title(f"{outcome} at {search.learning_rate:.3g}", fontsize="medium")


def _draw_joint(ax: Axes, joint: JointCalibration) -> None:
    ax.plot([0, 1], [0, 1], **_NOMINAL)
    ax.plot(joint.coverage.index, joint.coverage, "o-", color=colour_of(0), markersize=4)
    ax.set(xlabel="Level of the joint set", ylabel="Its coverage", aspect="equal")
    low, high = joint.eigenvalues[[-1, 0]]
    ax.set_title(f"Sampling over model variance: {low:.2g} to {high:.2g}", fontsize="medium")
