"""What functionals return, with the labels that it carries into a fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax

from numpyro_mgp.jobs.draws import Attrs, Draws


@dataclass(frozen=True)
class Labelling:
    """One variable's labelled axes, as (meaning, labels) by position, and its attributes."""

    axes: Mapping[int, tuple[str, Sequence[object]]] = field(default_factory=dict)
    attrs: Attrs = field(default_factory=dict)
    not_finite: str = (  # why a draw may be NaN, and the remedy
        "The outcome may have no mean, as a Cauchy has none: use a quantile. Or a loss may have no "
        'single minimum, as when a bag lacks a rare level: use `weights="dirichlet"`.'
    )


class Features(dict[str, jax.Array]):
    """A functional's arrays by name, which a caller may treat as a plain dict."""

    def __init__(self, values: Mapping[str, jax.Array], labels: Mapping[str, Labelling]) -> None:
        super().__init__(values)
        self.labels = labels


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Labellings:
    """Those of all variables, in a form that a trace can return."""

    by_name: Mapping[str, Labelling]


def labels_of(result: Mapping[str, object]) -> Mapping[str, Labelling]:
    return result.labels if isinstance(result, Features) else {}


def with_labels(draws: Draws, labels: Mapping[str, Labelling]) -> Draws:
    """A dimension is named for its variable, so that two curves can have different times."""
    plates, coords, attrs = dict(draws.plates), dict(draws.coords), dict(draws.variable_attrs)
    for name, own in labels.items():
        plates[name] = {place: f"{name}_{meaning}" for place, (meaning, _) in own.axes.items()}
        coords |= {plates[name][place]: values for place, (_, values) in own.axes.items()}
        attrs[name] = {**attrs.get(name, {}), **own.attrs}
    return replace(draws, plates=plates, coords=coords, variable_attrs=attrs)
