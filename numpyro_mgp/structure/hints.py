"""What is known of a model's rows before they are found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from numpyro_mgp.errors import ModelError
from numpyro_mgp.model.traced import TracedModel
from numpyro_mgp.structure.data_sites import ObservedSites

Axes: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Hints:
    """Where these allow several readings, a finder takes one and adds the error to ``doubts``."""

    observed: ObservedSites
    clusters: Sequence[np.ndarray]  # labellings of the terms, none of which a row may split
    lengths: Sequence[int]  # of the user's labels
    doubts: list[ModelError]
    notes: list[str]

    @property
    def model(self) -> TracedModel:
        return self.observed.probe.model

    def length(self, name: str, axes: Axes) -> int:
        """The rows of a site, if they lie along these axes."""
        return int(np.prod([self.model.sites[name].shape[axis] for axis in axes]))

    def index(self, name: str, axes: Axes) -> np.ndarray:
        """Each term's row within its site."""
        shape = self.model.sites[name].shape
        kept = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        return np.broadcast_to(np.arange(self.length(name, axes)).reshape(kept), shape)
