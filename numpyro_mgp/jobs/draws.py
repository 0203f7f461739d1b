"""What passes between a method, its sampler and the output: plain arrays and labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from numpyro_mgp.jobs import Job
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.units import DataSites, Design, Units


@dataclass(frozen=True, eq=False)
class Request:
    """What a method asks of a sampler."""

    functionals: Sequence[Any] = ()
    log_likelihood: bool = False
    horizon: int | None = None
    tail: bool = True
    record_paths: bool = False
    learning_rate: float = 1.0
    design: Design | None = None  # None unless the data will be resampled
    data_sites: DataSites = None
    global_sites: Sequence[str] = ()

    @property
    def settings(self) -> tuple[Any, ...]:
        """The options that change the draws but leave no mark on the model or its units."""
        return self.log_likelihood, self.horizon, self.tail, self.record_paths, self.learning_rate


@dataclass(frozen=True)
class Draws:
    """Arrays with one draw in each row. In a bagged run, each bag's come in turn."""

    posterior: Mapping[str, np.ndarray]
    sample_stats: Mapping[str, np.ndarray] = field(default_factory=dict)
    log_likelihood: Mapping[str, np.ndarray] = field(default_factory=dict)
    observed_data: Mapping[str, np.ndarray] = field(default_factory=dict)
    plates: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    paths: Mapping[str, np.ndarray] = field(default_factory=dict)  # by (draw, step)
    coords: Mapping[str, Any] = field(default_factory=dict)
    variable_attrs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # Further groups, which hold no draws: for each variable, its dimension and values.
    tables: Mapping[str, Mapping[str, tuple[Any, np.ndarray]]] = field(default_factory=dict)

    def without_role(self, role: str) -> "Draws":
        hidden = {name for name, attrs in self.variable_attrs.items() if attrs["role"] == role}
        return replace(self, posterior={k: x for k, x in self.posterior.items() if k not in hidden})

    def with_attrs(self, **attrs: Any) -> "Draws":
        return replace(self, attrs={**self.attrs, **attrs})


def saved_name(name: str) -> str:
    """``handlers.scope`` joins names with a slash, which netCDF reads as a group."""
    return name.replace("/", ".")


class Sampler(Protocol):
    """A method bound to its data. This is all that ``bag`` knows of what it wraps."""

    @property
    def units(self) -> Units: ...

    @property
    def sizes(self) -> dict[str, Any]:
        """The attributes that count the units, the rows and the global parameters."""
        ...

    def choose_weights(self, weights: str, trial: Bags) -> tuple[str, str]:
        """Settle ``bag``'s ``weights`` option, and say why, given multinomial bags."""
        ...

    @property
    def identity(self) -> dict[str, Any]:
        """The "model", "data" and "settings" that draws depend on, for `digest`."""
        ...

    def sample(self, job: Job) -> Draws: ...
