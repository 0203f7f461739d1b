"""The layout, colours and labels that all plots share."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.inference_data import Coords
from numpyro_mgp.fits.scalars import SomeFits, VarNames, scalar_draws

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MAX_PANELS = 60
_COLUMNS = 4
NOTE_WIDTH = 2.5  # inches that the label of a copied fit takes


def check_legible(count: int) -> None:
    if count > _MAX_PANELS:
        raise DataError(
            f"The fits have {count} parameters, and the limit for one figure is "
            f"{_MAX_PANELS}. Choose some with `var_names` or `coords`."
        )


def panels(titles: Sequence[str], height: float, **options: Any) -> tuple[Figure, list[Axes]]:
    """A grid with one titled panel for each parameter."""
    check_legible(len(titles))
    columns = min(len(titles), _COLUMNS)
    rows = -(-len(titles) // columns)
    size = max(1.5 + 2.8 * columns, 6), 0.4 + rows * height
    figure, axes = plt.subplots(
        rows, columns, figsize=size, squeeze=False, layout="constrained", **options
    )
    for ax, title in zip(axes.flat, titles, strict=False):
        ax.set_title(as_text(title), fontsize="medium")
        ax.locator_params(axis="x", nbins=5)
        ax.spines[["top", "right"]].set_visible(False)
    for ax in axes.flat[len(titles) :]:
        ax.set_visible(False)
    return figure, list(axes.flat[: len(titles)])


def new_axes(width: float, height: float) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def varying_draws(
    fits: SomeFits, var_names: VarNames, coords: Coords | None
) -> tuple[list[str], dict[str, dict[str, np.ndarray]]]:
    """The labels worth a row, and each method's draws of them that are not NaN.

    An entry that is the same in every draw has none, unless nothing else was asked for.
    """
    draws = scalar_draws(fits, var_names, coords)
    labels = list(dict.fromkeys(label for found in draws.values() for label in found))
    varying = {k for found in draws.values() for k, x in found.items() if not _is_fixed(x)}
    labels = [label for label in labels if label in varying or not varying]
    return labels, {
        method: {k: found[k] for k in labels if k in found and not np.isnan(found[k]).any()}
        for method, found in draws.items()
    }


def _is_fixed(draws: np.ndarray) -> bool:
    """A correlation matrix has ones that differ by rounding."""
    return bool(np.ptp(draws) == 0 or np.abs(draws - 1).max() < 1e-6)


def colour_of(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def method_label(name: str, notes: Mapping[str, str]) -> str:
    """A method's name, above what it is a copy of if `compare` fell back."""
    return as_text(f"{name}\n({notes[name]})" if name in notes else name)


def as_text(label: object) -> str:
    """Keep a label from being read as mathematics."""
    return str(label).replace("$", r"\$")
