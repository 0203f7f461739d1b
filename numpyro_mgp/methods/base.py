"""The options and the run that the unbagged methods share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd
from typing import Any

from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.errors import DataError, check_count
from numpyro_mgp.fits.inference_data import to_inference_data
from numpyro_mgp.functionals import Functional
from numpyro_mgp.jobs import Job, Tasks
from numpyro_mgp.jobs.draws import Draws
from numpyro_mgp.jobs.sampler import Request, Sampler
from numpyro_mgp.resampling.units import DataSites


@dataclass(frozen=True, kw_only=True, eq=False)
class Method(ABC):
    num_samples: int = 2000
    log_likelihood: bool = False
    data_sites: DataSites = None
    global_sites: Sequence[str] = ()
    coords: Mapping[str, Any] | None = None
    dims: Mapping[str, Sequence[str]] | None = None
    progress_bar: bool | None = None

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples)

    def run(self, rng_key: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Draw from the posterior. All after the key goes to the model."""
        draws = self.sample(Seed.from_key(rng_key), args, kwargs)
        return to_inference_data(draws, gcd(self.num_samples, 4), self.coords, self.dims)

    def sample(self, seed: Seed, args: Any, kwargs: Any) -> Draws:
        sampler = self.bind(self.request(), args, kwargs)
        job = Job(seed, None, self.num_samples, Tasks(self.progress_bar))
        return sampler.sample(job).with_attrs(**self.labels(False))

    def _request(
        self, functional: Functional | Sequence[Functional] | None, **more: Any
    ) -> Request:
        functionals = [functional] if callable(functional) else functional or []
        if not isinstance(functionals, list | tuple) or not all(map(callable, functionals)):
            raise DataError(
                f"`functional` is {functional!r}. Pass a function of the population, such "
                "as `mgp.functionals.mean()`, or a list of them."
            )
        return Request(
            functionals,
            self.log_likelihood,
            data_sites=self.data_sites,
            global_sites=self.global_sites,
            **more,
        )

    @abstractmethod
    def request(self) -> Request: ...

    @abstractmethod
    def bind(self, request: Request, args: Any, kwargs: Any) -> Sampler: ...

    @abstractmethod
    def labels(self, bagged: bool) -> dict[str, Any]:
        """The attributes that say which method made a fit."""
