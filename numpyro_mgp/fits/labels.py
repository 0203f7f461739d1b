"""Name and label a variable's axes, in forms that xarray and netCDF both take."""

from collections.abc import Collection, Iterator, Mapping, MappingView, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from numpyro_mgp.errors import DataError
from numpyro_mgp.jobs.draws import SAMPLE_DIMS, Draws, saved_name

# ArviZ's labels: each dimension's values, and each variable's dimensions.
Coords: TypeAlias = Mapping[str, Any]
Dims: TypeAlias = Mapping[str, Sequence[str]]


class Axis(NamedTuple):
    dim: str
    labels: np.ndarray | range


@dataclass(frozen=True)
class Labeller:
    coords: Coords
    dims: Dims
    plates: Mapping[str, Mapping[int, str]]
    taken: Collection[str]  # the names that no further dimension can have

    @classmethod
    def create(cls, draws: Draws, coords: Coords | None, dims: Dims | None) -> "Labeller":
        if not (isinstance(coords, Mapping | None) and isinstance(dims, Mapping | None)):
            raise DataError(
                'Pass `coords` and `dims` as dicts, such as `coords={"arm": ["A", "B"]}` and '
                '`dims={"beta": ["arm"]}`.'
            )
        saved: dict[str, str] = {}
        for name in (*draws.posterior, *draws.observed_data):
            if (other := saved.setdefault(saved_name(name), name)) != name:
                raise DataError(
                    f"Sites '{other}' and '{name}' would both be saved as '{saved_name(name)}'. "
                    "Rename one."
                )
        own = {k: x for k, x in draws.coords.items() if not (draws.paths and k == "step")}
        return cls(
            {saved_name(str(dim)): x for dim, x in {**own, **(coords or {})}.items()},
            {saved_name(k): x if _is_list(x) else [str(x)] for k, x in (dims or {}).items()},
            draws.plates,
            {*saved, *map(saved_name, SAMPLE_DIMS)},
        )

    def axes(self, name: str, shape: Sequence[int]) -> list[Axis]:
        """The user's names for the first axes, then those of plates, then ArviZ's defaults.

        A dimension cannot share its name with a variable or with another of these axes. It then
        has the default name, and keeps its labels.
        """
        given, axes = list(self.dims.get(saved_name(name), ())), list[Axis]()
        for place, size in enumerate(shape):
            default = self.spare(f"{saved_name(name)}_dim_{place}")
            wanted = given[place] if place < len(given) else self.plates.get(name, {}).get(place)
            wanted = default if wanted is None else saved_name(str(wanted))
            is_free = wanted not in self.taken and wanted not in [axis.dim for axis in axes]
            axes.append(Axis(wanted if is_free else default, self.labels(wanted, size, name)))
        return axes

    def labels(self, dim: str, size: int, name: str) -> np.ndarray | range:
        if dim not in self.coords:
            return range(size)
        labels = as_labels(dim, self.coords[dim])
        if len(labels) != size:
            raise mismatch(dim, len(labels), size, name)
        return labels

    def sample_axis(self, dim: str, size: int) -> Axis:
        """Labels under this name that do not fit are meant for a plate, as of retail chains."""
        labels = as_labels(dim, self.coords.get(saved_name(dim), ()))
        named = *self.dims.values(), *(x.values() for x in self.plates.values())
        is_plate = any(dim in names for names in named)
        return Axis(dim, labels if len(labels) == size and not is_plate else range(size))

    def spare(self, dim: str) -> str:
        return self.spare(f"{dim}_") if dim in self.taken else dim


def mismatch(dim: str, expected: int, size: int, name: str) -> DataError:
    return DataError(
        f"Dimension '{dim}' has length {expected} in `coords` or another variable, but {size} "
        f"in '{name}'. Correct `coords` or `dims`."
    )


def as_labels(dim: str, values: Any) -> np.ndarray:
    """Numbers, text and plain times stay as they are, and any other label becomes its text."""
    is_unordered = isinstance(values, Set) and not isinstance(values, MappingView)
    if not _is_list(values) or is_unordered or getattr(values, "ndim", 1) != 1:
        raise DataError(
            f"`coords` has a {type(values).__name__} for '{dim}'. Pass a flat list of labels, "
            "in the order of that axis."
        )
    if not isinstance(getattr(values, "dtype", None), np.dtype) or values.dtype == object:
        values = pd.Index(
            list(np.asarray(values) if hasattr(values, "dtype") else values), tupleize_cols=False
        )
    labels = np.asarray(values)
    return labels if labels.dtype.kind in "biufUmM" else np.array(list(map(as_text, values)), str)


def as_text(label: object) -> str:
    """A MultiIndex's label reads like those of several axes."""
    if isinstance(label, tuple):
        return ", ".join(map(as_text, label))
    return label.decode() if isinstance(label, bytes) else str(label)


def _is_list(values: object) -> bool:
    """An iterator is none, since a second run would find it empty."""
    return pd.api.types.is_list_like(values) and not isinstance(values, Iterator)
