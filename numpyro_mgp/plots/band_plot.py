"""The picture of bands, around a fit's curves or one new group's outcomes."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from numpyro_mgp.data import tables
from numpyro_mgp.data.call import as_arrays
from numpyro_mgp.errors import DataError
from numpyro_mgp.plots.panels import as_text, colour_of, panels

_ALPHA = 0.3
_EDGE: dict[str, Any] = {"linestyle": "dotted", "linewidth": 1}


def plot_bands(
    table: pd.DataFrame,
    x: ArrayLike | Mapping[str, ArrayLike] | None = None,
    y: Mapping[str, ArrayLike] | None = None,
    *,
    group: int | str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw what `bands` returns: each median, in its pointwise and simultaneous bands.

    One fit has a panel for each variable, which overlays its curves. Several fits have a panel for
    each curve, which overlays the methods.

    Args:
        table: what `bands` returns.
        x: each row's place on the horizontal axis, or a dict of them by variable; by default,
            a curve's own labels.
        y: values to mark, by variable; those that were given to `predict` are filled.
        group: which of the table's groups to draw; by default, every curve of a fit, or a
            prediction's group 0.
        ax: where to draw them all; by default, in a new figure.

    Returns:
        The matplotlib figure.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(person, x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     scale = numpyro.sample("scale", dist.HalfNormal(1))
        ...     with numpyro.plate("people", person.max() + 1):
        ...         level = numpyro.sample("level", dist.Normal(0, scale))
        ...     numpyro.sample("y", dist.Normal(level[person] + slope * x, 1), obs=y)
        >>> key, person, x = jax.random.key(0), np.arange(60) // 5, np.arange(60.0) % 5
        >>> fit = mgp.Bayes(model, num_samples=200).run(key, person, x, y=x + 3 * np.sin(person))
        >>> prediction = mgp.NewGroups(model, fit, "people").predict(key, person[:5], x[:5])
        >>> mgp.plot_bands(mgp.bands(prediction), x[:5]).axes[0].get_title()
        'y'
    """
    if "simultaneous_lower" not in table:
        raise DataError("Pass the table from `mgp.bands`.")
    group = 0 if group is None and "given" in table else group
    rows = _placed(table.reset_index(), x, y or {})
    if group is not None and not len(rows := rows[rows["group"].astype(str) == str(group)]):
        raise DataError(f"Pass one of the table's groups, not {group!r}.")
    keys = [key for key in ("variable", "group", "method") if key in rows]
    several = [key for key in keys if rows[key].nunique() > 1]
    apart = [] if ax else ["variable", *["group"] * ("method" in several and "group" in several)]
    rows = rows.assign(
        panel=_joined(rows, apart), line=_joined(rows, [k for k in several if k not in apart])
    )
    titles, lines = list(rows["panel"].unique()), list(rows["line"].unique())
    if ax:
        figure, axes = cast(Figure, ax.get_figure(root=True)), [ax]
    else:
        figure, axes = panels(titles, 3.6)
        figure.set_figwidth(max(6, 4.5 * min(len(titles), 4)))
    for (title, line), own in rows.groupby(["panel", "line"], sort=False):
        _draw(panel := axes[titles.index(title)], own, colour_of(lines.index(line)), len(lines))
        if x is None and not panel.get_xlabel():
            panel.set_xlabel(as_text(table.attrs.get("axes", {}).get(own["variable"].iloc[0], "")))
    handles = _legend(rows, lines, table.attrs.get("prob"))
    if ax:
        ax.legend(handles=handles, frameon=False)
    else:
        figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _placed(
    rows: pd.DataFrame, x: ArrayLike | Mapping[str, ArrayLike] | None, y: Mapping[str, ArrayLike]
) -> pd.DataFrame:
    """With columns ``x`` and ``y``. The values of one curve also serve its variable's others."""

    def filled(option: str, values: ArrayLike, own: pd.DataFrame) -> np.ndarray:
        curve = len(own) if "given" in own else own["group"].eq(own["group"].iloc[0]).sum()
        if np.shape(values) not in ((len(own),), (curve,)):
            name = own["variable"].iloc[0]
            raise DataError(
                f"`{option}` has shape {np.shape(values)}, but '{name}' has {curve} rows."
            )
        return np.resize(values, len(own))

    parts = []
    for _, own in rows.groupby([k for k in ("variable", "method") if k in rows], sort=False):
        name = own["variable"].iloc[0]
        places = own["x" if "x" in own else "row"]
        if (given := x.get(name) if isinstance(x, Mapping) else x) is not None:
            places = filled("x", tables.numbers("x", as_arrays(given)), own)
        marks = filled("y", np.asarray(as_arrays(y[name]), float), own) if name in y else np.nan
        parts.append(own.assign(x=places, y=marks, given=own.get("given", False)))
    return pd.concat(parts)


def _joined(rows: pd.DataFrame, keys: list[str]) -> list[str]:
    return [", ".join(filter(None, map(str, labels))) for labels in rows[keys].to_numpy()]


def _draw(ax: Axes, rows: pd.DataFrame, colour: str, count: int) -> None:
    """Overlaid bands are fainter, and a dotted edge keeps each simultaneous one legible."""
    rows = rows.infer_objects()
    rows = rows.sort_values("x") if pd.api.types.is_numeric_dtype(rows["x"]) else rows
    x, alpha = rows["x"], _ALPHA / np.sqrt(count)
    ax.fill_between(x, rows["lower"], rows["upper"], color=colour, alpha=alpha, lw=0)
    ax.plot(x, rows["median"], color=colour)
    for end in "simultaneous_lower", "simultaneous_upper":
        ax.plot(x, rows[end], color=colour, **_EDGE)
    for is_given, points in rows.dropna(subset="y").groupby("given"):
        ax.plot(points["x"], points["y"], **_mark(is_given))


def _legend(rows: pd.DataFrame, lines: list[str], prob: float | None) -> list[Artist]:
    grey, level = "grey" if len(lines) > 1 else colour_of(0), f" {100 * prob:g}%" if prob else ""
    handles: list[Artist] = [
        Line2D([], [], color=colour_of(index), label=as_text(line or "Median"))
        for index, line in enumerate(lines)
    ]
    handles.append(Patch(color=grey, alpha=_ALPHA, lw=0, label=f"Pointwise{level}"))
    handles.append(Line2D([], [], color=grey, label=f"Simultaneous{level}", **_EDGE))
    for is_given in rows.dropna(subset="y")["given"].unique():
        label = "Given" if is_given else "Held out" if prob is None else "Observed"
        handles.append(Line2D([], [], label=label, **_mark(is_given)))
    return handles


def _mark(is_given: object) -> dict[str, Any]:
    face = "black" if is_given else "white"
    return {"marker": "o", "linestyle": "", "color": "black", "mfc": face, "ms": 4}
