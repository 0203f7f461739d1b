"""The one reader of a fit's attributes, which says what kind of fit it is.

A field has the name of the attribute that it holds. One with a default may be absent, as
from a fit that an earlier release saved.
"""

import json
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import xarray as xr

from numpyro_mgp.fits.inference_data import Fit, group_of, is_fit
from numpyro_mgp.jobs.draws import Attrs, Draws
from numpyro_mgp.resampling.small_sample import Sizes

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Record = TypeVar("Record", bound="DataclassInstance")


@dataclass(frozen=True)
class Resampled:
    """The independent units of a fit that allows for sampling variance."""

    unit: str
    num_units: int
    num_rows: int | None = None
    num_strata: int = 1
    weights: str | None = None
    weights_reason: str = ""
    unit_note: str = ""  # how the units were found

    @property
    def overcount(self) -> int:
        """The most times that bags count a row's own noise: by each of its units, and by both."""
        return 3 if self.unit in ("two-way clusters", "members of pairs") else 1


@dataclass(frozen=True)
class Bagging:
    """How a fit's draws divide into bags."""

    num_bags: int
    draws_per_bag: int
    size: int
    num_units: int
    thinning: int | None = None
    identity: str = "{}"

    @property
    def is_chain(self) -> bool:
        """Whether a bag's draws come from a Markov chain, and so are correlated."""
        return self.thinning is not None

    @property
    def digests(self) -> dict[str, str]:
        """The key, and digests of the model, data, units and settings."""
        return json.loads(self.identity)


@dataclass(frozen=True)
class RateSearch:
    """Where the search of `GPC` ended."""

    prob: float
    learning_rate: float
    converged: int


@dataclass(frozen=True)
class Attributes:
    """What a fit records of how it was made. One from another library has only the defaults."""

    stored: Attrs = field(repr=False)  # to be copied, not read
    inference_library_version: str | None = None
    method: str | None = None
    engine: str | None = None
    engine_reason: str | None = None  # why `compare` fell back to this engine
    tightened: int = 0
    kept: str = ""  # what `tighten` left as it was, and why
    withheld: str = ""  # what has NaN for its draws, and why
    out_of_bag_reason: str | None = None  # why the fit has no such scores
    inputs: str | None = None
    precision: str | None = None  # of the run that made it; version 0.2 did not say

    @classmethod
    def of(cls, source: Fit | xr.Dataset | Draws) -> "Attributes":
        """Read a fit, its posterior or unlabelled draws. Anything else has no attributes."""
        if isinstance(source, xr.Dataset | Draws):
            stored = dict(source.attrs)
        else:
            stored = dict(group_of(source).attrs) if is_fit(source) else {}
        return cls(**_values(cls, {**stored, "stored": stored}))

    @property
    def resampled(self) -> Resampled | None:
        return _record(Resampled, self.stored)

    @property
    def bagging(self) -> Bagging | None:
        """None unless the draws are as their bags gave them."""
        return None if self.tightened else _record(Bagging, self.stored)

    @property
    def search(self) -> RateSearch | None:
        return _record(RateSearch, self.stored) if self.method == "GPC" else None

    @property
    def is_posterior(self) -> bool:
        """Whether the draws have the law of the ordinary posterior, as another library's do."""
        by_engine = (self.method, self.engine) == ("MGP", "PosteriorPredictive")
        return self.method in (None, "Bayes") or by_engine

    @property
    def fallback(self) -> str:
        """For tables and plots, the engine that `compare` fell back to and the fit it copied."""
        if self.engine_reason is None or self.method is None:
            return ""
        original = self.method.replace("bMGP", "BayesBag").replace("MGP", "Bayes")
        return f"{self.engine}: a copy of {original}"

    @property
    def fingerprint(self) -> dict[str, Any] | None:
        """That of the arguments that the model was fitted to."""
        return json.loads(self.inputs) if self.inputs else None

    @property
    def sizes(self) -> Sizes:
        return Sizes(**_values(Sizes, self.stored))

    @property
    def prior_strength(self) -> tuple[float, float]:
        """Of a fit with no jackknife: the largest share of a precision, and pull in SDs."""
        return self.stored.get("prior_share", 0), self.stored.get("prior_shift", 0)

    @property
    def expected_ratio(self) -> float:
        """Of such a fit: the least sampling over model variance that a right model could have."""
        if self.stored.get("num_strata", 1) > 1:
            return 0.0
        share, shift = self.prior_strength
        rate = min(self.stored.get("learning_rate", 1), 1)
        return float(np.clip(1 - share - shift**2, 0, 1) * rate)

    def only(self, *names: str) -> Attrs:
        """Those of these attributes that the fit has, for a result that is made from it."""
        return {name: self.stored[name] for name in names if name in self.stored}

    def as_tightened(self, kept: str) -> Attrs:
        return {**self.stored, "method": f"tightened {self.method}", "tightened": 1, "kept": kept}

    def joined(self, later: "Attributes") -> Attrs:
        """For an extended fit: the worse audit, and the prior's pull as the first bags show it."""
        attrs = {name: x for name, x in self.stored.items() if name.startswith("prior_")}
        for name, value in later.stored.items():
            if name.startswith("audit_") or name in ("burn_in", "thinning"):
                worse = min if name == "audit_passed" else max
                attrs[name] = worse(self.stored.get(name, value), value)
        names = (x.stored["sampler"].split(", ") for x in (self, later) if "sampler" in x.stored)
        if samplers := ", ".join(dict.fromkeys(chain(*names))):
            attrs |= {**self.only("sampler_reason"), "sampler": samplers}
        return attrs


@dataclass(frozen=True)
class VariableAttributes:
    """What a fit records of one variable. A functional or an engine's estimate has no role."""

    stored: Attrs = field(repr=False)  # with any bounds of the support
    role: str | None = None  # "latent", "deterministic" or "local"
    support: str | None = None
    corrected: int = 0  # an effect whose spread is the sampling spread, bagged or not
    kept: np.ndarray | int = 0  # by entry, whether `tighten` left it as it was

    @classmethod
    def of(cls, variable: xr.DataArray) -> "VariableAttributes":
        return cls(**_values(cls, {**variable.attrs, "stored": variable.attrs}))


def roles(posterior: xr.Dataset) -> dict[str, str | None]:
    return {str(name): VariableAttributes.of(x).role for name, x in posterior.data_vars.items()}


def _values(kind: type[Record], stored: Mapping[str, Any]) -> dict[str, Any]:
    """netCDF gives NumPy's scalars back for Python's."""
    found = {f.name: stored[f.name] for f in fields(kind) if f.name in stored}
    return {name: x.item() if isinstance(x, np.generic) else x for name, x in found.items()}


def _record(kind: type[Record], stored: Attrs) -> Record | None:
    is_whole = all(f.name in stored for f in fields(kind) if f.default is MISSING)
    return kind(**_values(kind, stored)) if is_whole else None
