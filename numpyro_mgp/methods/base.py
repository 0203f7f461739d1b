"""The options and the run that the unbagged methods share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Any

import jax

from numpyro_mgp.compute.precision import precise
from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.data.call import Args, Argument, Kwargs
from numpyro_mgp.errors import DataError, check_count
from numpyro_mgp.fits.inference_data import Coords, Dims, Fit, check_labels, to_inference_data
from numpyro_mgp.functionals import Functional
from numpyro_mgp.jobs import Job, Tasks
from numpyro_mgp.jobs.draws import Attrs, Draws
from numpyro_mgp.jobs.sampler import Request, Sampler
from numpyro_mgp.resampling.design import DataSites, Design


@dataclass(frozen=True, kw_only=True, eq=False)
class Method(ABC):
    num_samples: int = 2000
    log_likelihood: bool = False
    data_sites: DataSites = None
    global_sites: Sequence[str] = ()
    coords: Coords | None = None
    dims: Dims | None = None
    progress_bar: bool | None = None

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples)

    @precise
    def run(self, rng_key: jax.Array, /, *args: Argument, **kwargs: Argument) -> Fit:
        """Draw from the posterior.

        Args:
            rng_key: one JAX random key. The same key and data give the same draws.
            *args, **kwargs: the model's arguments, as for ``MCMC.run``, or an engine's data.
                Lists, series and data frames also serve where the model expects arrays.

        Returns:
            ArviZ's InferenceData, with ``num_samples`` draws in up to four chains. A run
            for which float32 is too coarse is done in float64, and the posterior's
            ``precision_reason`` attribute says why.

        Raises:
            DataError: if the data cannot be used as given.
            ModelError: if the method cannot be right for this model.

        Example:
            >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
            >>> import numpyro_mgp as mgp
            >>> def model(y):
            ...     mu = numpyro.sample("mu", dist.Normal(0, 100))
            ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
            >>> method = mgp.Bayes(model, num_samples=400)
            >>> method.run(jax.random.key(0), y=np.linspace(1, 3, 100)).posterior["mu"].shape
            (4, 100)
        """
        draws = self.sample(Seed.from_key(rng_key), args, kwargs)
        return to_inference_data(draws, gcd(self.num_samples, 4), self.coords, self.dims)

    def sample(self, seed: Seed, args: Args, kwargs: Kwargs) -> Draws:
        return self.sample_as(None, seed, args, kwargs)

    @precise
    def sample_as(self, reading: Design | None, seed: Seed, args: Args, kwargs: Kwargs) -> Draws:
        """With the rows and the local latents that this design gives."""
        sampler = self.bind(replace(self.request(), reading=reading), args, kwargs)
        job = Job(seed, None, self.num_samples, Tasks(self.progress_bar))
        sampler = sampler.for_job(job)
        check_labels(sampler, self.coords, self.dims)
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
    def bind(self, request: Request, args: Args, kwargs: Kwargs) -> Sampler: ...

    @abstractmethod
    def labels(self, bagged: bool) -> Attrs:
        """The attributes that say which method made a fit."""
