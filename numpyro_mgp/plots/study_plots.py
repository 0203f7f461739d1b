"""Pictures that check a method: its paths, and its coverage."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.inference_data import Coords, Fit, group_of
from numpyro_mgp.fits.scalars import VarNames, listed, scalar_draws, scalar_entries
from numpyro_mgp.plots.panels import NOTE_WIDTH, colour_of, method_label, panels


def plot_paths(
    fit: Fit, var_names: VarNames = None, *, coords: Coords | None = None, num_paths: int = 30
) -> Figure:
    """Draw recorded paths, the band that holds 95% of them, and the posterior's interval.

    The horizon was long enough if the band has levelled off. Where a tail follows, the
    gap between the band and the interval is what the tail adds.

    Args:
        fit: one from ``MGP(engine, record_paths=True)``, bagged or not.
        var_names: variables, or single labels such as ``"beta[age]"``; by default, all.
        coords: the labels to keep along each dimension, as in ArviZ.
        num_paths: how many paths to draw as lines.

    Returns:
        The matplotlib figure, with a panel for each parameter.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> method = mgp.MGP(mgp.engines.GaussianMean(), horizon=50, record_paths=True)
        >>> fit = method.run(jax.random.key(0), np.linspace(-3, 3, 20))
        >>> len(mgp.plot_paths(fit, num_paths=5).axes[0].lines)
        5
    """
    if "paths" not in fit:
        raise DataError("Pass one fit that has paths, from `MGP(engine, record_paths=True)`.")
    recorded = group_of(fit, "paths")
    step = next(iter(recorded.values())).dims[2]  # "step", unless the model has taken that name
    steps = recorded[step].values
    as_chains = recorded.drop_vars(["chain", "draw"]).stack(
        path=("chain", "draw"), create_index=False
    )
    (paths,) = scalar_entries(
        {"paths": as_chains.rename({"path": "chain", step: "draw"})}, var_names, coords
    ).values()
    (limits,) = scalar_draws(fit, var_names or list(map(str, recorded)), coords).values()
    figure, axes = panels(list(paths), 2.8)
    for ax, (label, values) in zip(axes, paths.items(), strict=True):
        band = np.quantile(values, [0.025, 0.975], axis=0)
        ax.fill_between(steps, *band, color=colour_of(0), alpha=0.2, label="95% of paths")
        shown = values[:: max(len(values) // num_paths, 1)][:num_paths]
        ax.plot(steps, shown.T, color=colour_of(0), linewidth=0.5)
        ends = np.quantile(limits[label], [0.025, 0.975])
        ax.hlines(ends, 0, steps[-1], colour_of(1), "dashed", label="95% posterior interval")
        ax.set_xlabel("Simulated steps")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def plot_coverage(table: pd.DataFrame, var_names: VarNames = None) -> Figure:
    """Draw `coverage`'s table: each method's coverage and mean length, a panel a parameter.

    Args:
        table: what `coverage` returns without ``by_replication``.
        var_names: variables, or single labels such as ``"beta[age]"``; by default, all.

    Returns:
        The matplotlib figure.

    Example:
        >>> import jax, numpyro_mgp as mgp
        >>> def simulate(key):
        ...     return (jax.random.normal(key, (30,)),), {}, {"mean": 0.0}
        >>> methods = {"MGP": mgp.MGP(mgp.engines.GaussianMean())}
        >>> table = mgp.coverage(jax.random.key(0), methods, simulate, num_replications=5)
        >>> mgp.plot_coverage(table).axes[0].get_title()
        'mean'
    """
    if "coverage_se" not in table:
        raise DataError("Pass the table that `mgp.coverage` returns, without `by_replication`.")
    methods, labels = (list(table.index.unique(level)) for level in ("method", "parameter"))
    names = listed(var_names) if var_names else labels
    chosen = [x for x in labels if x in names or x.partition("[")[0] in names]
    if not chosen:
        raise DataError(f"The table has no {names}. Choose `var_names` from {labels[:20]}.")
    figure, axes = panels(chosen, 0.9 + 0.4 * len(methods), sharex=True, sharey=True)
    notes = {name: note for (name, _), note in table.get("note", {}).items() if note}
    figure.set_figwidth(figure.get_figwidth() + NOTE_WIDTH * bool(notes))
    prob = table.attrs.get("prob", 0.95)
    for ax, label in zip(axes, chosen, strict=True):
        ax.axvline(prob, color="grey", linestyle="dashed", linewidth=1)
        for method, row in table.xs(label, level="parameter").iterrows():
            height, share, margin = methods.index(method), row["coverage"], 2 * row["coverage_se"]
            ax.hlines(height, share - margin, min(share + margin, 1), color=colour_of(height))
            ax.plot(share, height, "o", color=colour_of(height))
            ax.annotate(
                f"{row['length']:.3g}",
                (share, height),
                (0, 5),
                textcoords="offset points",
                ha="center",
                fontsize="small",
            )
        ax.set_yticks(range(len(methods)), [method_label(name, notes) for name in methods])
        ax.set_ylim(len(methods) - 0.5, -0.8)
    figure.supxlabel(
        f"Coverage of {100 * prob:g}% intervals, ± 2 standard errors; above it, mean length",
        fontsize="medium",
    )
    return figure
