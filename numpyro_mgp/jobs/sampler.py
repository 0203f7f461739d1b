"""What a method asks of a sampler, and what every sampler offers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpyro_mgp.jobs.draws import Attrs, Draws
from numpyro_mgp.jobs.job import Job
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.design import DataSites, Design
from numpyro_mgp.resampling.units import Units


@dataclass(frozen=True, eq=False)
class Request:
    """What a method asks of a sampler."""

    functionals: Sequence[Callable[..., Any]] = ()
    log_likelihood: bool = False
    horizon: int | None = None
    tail: bool = True
    record_paths: bool = False
    learning_rate: float = 1.0
    integrated: bool = False  # whether that rate applies with the local latents integrated out
    design: Design | None = None  # None unless the data will be resampled
    reading: Design | None = None  # that of a bagged twin, so that both find the same rows
    data_sites: DataSites = None
    global_sites: Sequence[str] = ()

    @property
    def settings(self) -> tuple[float | None, ...]:
        """The options that change the draws but leave no mark on the model or its units."""
        return self.log_likelihood, self.horizon, self.tail, self.record_paths, self.learning_rate


class Identity(NamedTuple):
    """All that a sampler's draws depend on, in parts that `digest` takes."""

    model: object
    data: object
    settings: object


class Sampler(Protocol):
    """A method bound to its data. This is all that `bag` knows of what it wraps."""

    @property
    def units(self) -> Units: ...

    @property
    def sizes(self) -> Attrs:
        """The attributes that count the units, the rows and the global parameters."""

    @property
    def copied_sites(self) -> Sequence[str]:
        """The latent sites of which every copy of a unit needs its own."""

    def starved(self, bags: Bags) -> str | None:
        """A parameter that the data inform but some of these bags would not."""

    def for_job(self, job: Job) -> "Sampler":
        """Itself, with any of this job's work done that `outline` and `identity` need."""

    @property
    def outline(self) -> Draws:
        """No draws yet, so that their labels can be checked before sampling."""

    @property
    def identity(self) -> Identity: ...

    def sample(self, job: Job) -> Draws: ...
