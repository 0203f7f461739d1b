"""What a sampler gives back: plain arrays and labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from numpyro_mgp.data.record import Variable

# The values that netCDF stores beside an array: numbers, text and short vectors.
Attrs = Mapping[str, Any]
SAMPLE_DIMS = ("chain", "draw")


@dataclass(frozen=True)
class Draws:
    """Arrays with one draw in each row. In a bagged run, each bag's come in turn."""

    posterior: Mapping[str, np.ndarray]
    sample_stats: Mapping[str, np.ndarray] = field(default_factory=dict)
    log_likelihood: Mapping[str, np.ndarray] = field(default_factory=dict)
    observed_data: Mapping[str, np.ndarray] = field(default_factory=dict)
    plates: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    attrs: Attrs = field(default_factory=dict)
    paths: Mapping[str, np.ndarray] = field(default_factory=dict)  # by (draw, step)
    coords: Mapping[str, Any] = field(default_factory=dict)
    variable_attrs: Mapping[str, Attrs] = field(default_factory=dict)
    # For a site of `log_likelihood` with masked terms, which of them count.
    unmasked: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Further groups, which hold no draws: for each variable, its dimension and values.
    tables: Mapping[str, Mapping[str, tuple[Any, np.ndarray]]] = field(default_factory=dict)
    constant_data: Mapping[str, Variable] = field(default_factory=dict)  # the model's arguments

    @classmethod
    def outline(
        cls,
        shapes: Mapping[str, jax.ShapeDtypeStruct],
        observed_data: Mapping[str, np.ndarray],
        plates: Mapping[str, Mapping[int, str]],
        coords: Mapping[str, Any] | None = None,
        log_likelihood: Mapping[str, jax.ShapeDtypeStruct] | None = None,
    ) -> "Draws":
        """No draws yet, of variables with these shapes, so that labels can be checked early."""
        posterior, terms = (
            {name: np.empty((0, *x.shape)) for name, x in group.items()}
            for group in (shapes, log_likelihood or {})
        )
        return cls(posterior, {}, terms, observed_data, plates, coords=coords or {})

    def without_role(self, role: str) -> "Draws":
        hidden = {name for name, attrs in self.variable_attrs.items() if attrs.get("role") == role}
        return replace(self, posterior={k: x for k, x in self.posterior.items() if k not in hidden})

    def with_attrs(self, **attrs: Any) -> "Draws":
        return replace(self, attrs={**self.attrs, **attrs})


def saved_name(name: str) -> str:
    """A site's name in a fit.

    ``handlers.scope`` joins names with a slash, which netCDF reads as a group, and ArviZ keeps
    "chain" and "draw" for itself.
    """
    return f"{name}_" if name in SAMPLE_DIMS else name.replace("/", ".")
