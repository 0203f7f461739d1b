"""The picture of one new group's bands."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from numpyro_mgp.data import tables
from numpyro_mgp.data.call import as_arrays
from numpyro_mgp.errors import DataError
from numpyro_mgp.plots.panels import colour_of, panels


def plot_bands(
    table: pd.DataFrame,
    x: ArrayLike | Mapping[str, ArrayLike],
    y: Mapping[str, ArrayLike] | None = None,
    *,
    group: int = 0,
) -> Figure:
    """Draw one group's rows of what `bands` returns, a panel a variable.

    Args:
        table: what `bands` returns.
        x: each row's place on the horizontal axis, or a dict of them by variable.
        y: values to mark, by variable; those that were given to `predict` are filled.
        group: which of the table's groups to draw.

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
    if "simultaneous_lower" not in table or group not in table["group"].values:
        raise DataError(f"Pass the table from `mgp.bands`, and one of its groups, not {group!r}.")
    names = list(table.index.unique("variable"))
    figure, axes = panels(names, 3.4)
    figure.set_figwidth(max(6, 4.5 * min(len(names), 4)))
    for ax, name in zip(axes, names, strict=True):
        rows, places = (
            table.loc[name],
            tables.numbers("x", as_arrays(x[name] if isinstance(x, Mapping) else x)),
        )
        if places.shape != (len(rows),):
            raise DataError(f"`x` has shape {places.shape}, but '{name}' has {len(rows)} rows.")
        rows = rows.assign(x=places, y=np.asarray((y or {}).get(name, np.nan), float))
        rows = rows[rows["group"] == group].sort_values("x")
        for label, prefix, alpha in ("Simultaneous", "simultaneous_", 0.15), ("Pointwise", "", 0.3):
            ends = rows[f"{prefix}lower"], rows[f"{prefix}upper"]
            ax.fill_between(rows["x"], *ends, color=colour_of(0), alpha=alpha, lw=0, label=label)
        ax.plot(rows["x"], rows["median"], color=colour_of(0), label="Median")
        for label, given, face in ("Given", True, "black"), ("Held out", False, "white"):
            if len(points := rows[rows["given"] == given].dropna()):
                ax.plot(points["x"], points["y"], "o", color="black", mfc=face, ms=4, label=label)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure
