"""Bagging: run any method on bootstrap resamples, and pool the draws."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import gcd
from typing import Any

import jax
import numpy as np

from numpyro_mgp.compute.precision import precise
from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.data.call import Args, Argument, Kwargs
from numpyro_mgp.errors import DataError, check_count, check_memory
from numpyro_mgp.fits.inference_data import Coords, Dims, Fit, check_labels, to_inference_data
from numpyro_mgp.jobs import Job, Placement
from numpyro_mgp.jobs.draws import Attrs, Draws
from numpyro_mgp.jobs.identity import check_same, digest
from numpyro_mgp.jobs.remote import AnyExecutor
from numpyro_mgp.jobs.sampler import Sampler
from numpyro_mgp.methods.adjusted import Adjusted
from numpyro_mgp.methods.base import Method
from numpyro_mgp.methods.bayes import Bayes
from numpyro_mgp.methods.extension import Earlier
from numpyro_mgp.methods.mgp import MGP, AnyEngine
from numpyro_mgp.methods.withholding import withhold
from numpyro_mgp.model.kernels import ModelOrKernel
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.choice import choose_weighting
from numpyro_mgp.resampling.design import DataSites, Design, Labels
from numpyro_mgp.resampling.weights import WEIGHTINGS, Multinomial

_WEIGHTS = ("auto", *WEIGHTINGS)


@dataclass(frozen=True, eq=False)
class Bagged:
    """What `bag` returns."""

    method: Method
    num_bags: int
    draws_per_bag: int
    weights: str
    size: int | None
    design: Design
    placement: Placement = field(default_factory=Placement)

    def __post_init__(self) -> None:
        check_count("num_bags", self.num_bags)
        check_count("draws_per_bag", self.draws_per_bag)
        if self.size is not None:
            check_count("size", self.size, minimum=2)
            check_memory(40 * self.size, f"A resample of {self.size:,}", "Lower `size`.")
        if not isinstance(self.weights, str) or self.weights not in _WEIGHTS:
            raise DataError(f"`weights` is {self.weights!r}. Pass one of {_WEIGHTS}.")

    @property
    def num_chains(self) -> int:
        """Chains hold whole bags, which keeps ArviZ's effective sample size honest."""
        return gcd(self.num_bags, 4)

    def run(self, rng_key: jax.Array, /, *args: Argument, **kwargs: Argument) -> Fit:
        """Draw from the bagged posterior.

        Args:
            rng_key: one JAX random key. The same key and data give the same draws.
            *args, **kwargs: the model's arguments, as for ``MCMC.run``, or an engine's data.

        Returns:
            InferenceData with ``draws_per_bag`` draws from each bag; see `bag` for an example.
        """
        return self._labelled(self.sample(Seed.from_key(rng_key), args, kwargs))

    def extend(self, fit: Fit, /, *args: Argument, **kwargs: Argument) -> Fit:
        """Add bags to a fit until it has ``num_bags``, under the fit's own key.

        Args:
            fit: one that this method made with fewer bags, in memory or read from netCDF.
            *args, **kwargs: the arguments that made it.

        Returns:
            A new fit, which holds the old one's draws and then the new bags'.

        Example:
            >>> import jax, numpy as np, numpyro_mgp as mgp
            >>> method, y = mgp.MGP(mgp.engines.GaussianMean()), np.arange(30.0)
            >>> fit = mgp.bag(method, 8).run(jax.random.key(0), y)
            >>> mgp.bag(method, 20).extend(fit, y).posterior["mean"].size
            100
        """
        earlier = Earlier.of(fit, self.num_bags)
        return self._labelled(earlier.join(self.sample(earlier.seed, args, kwargs, earlier)))

    @precise
    def sample(
        self, seed: Seed, args: Args, kwargs: Kwargs, earlier: Earlier | None = None
    ) -> Draws:
        first = earlier.num_bags if earlier else 0
        sampler, job, identity, attrs = self._bind(seed, first, args, kwargs)
        check_labels(sampler, self.method.coords, self.method.dims)
        if earlier:
            earlier.check(identity)
        portable = replace(self, placement=Placement())
        recipe = partial(portable._bind_again, identity, seed, first, args, kwargs)
        with self.placement.open(recipe, identity, self.method.progress_bar) as tasks:
            draws = sampler.sample(replace(job, tasks=tasks))
        index = np.repeat(job.indices, self.draws_per_bag)
        draws = replace(draws, sample_stats={"bag": index, **draws.sample_stats}).with_attrs(
            **self.method.labels(True),
            num_bags=self.num_bags,
            draws_per_bag=self.draws_per_bag,
            **attrs,
            identity=json.dumps(identity),
        )
        return draws if self.weights == "multinomial" else withhold(draws)

    def _bind(
        self, seed: Seed, first: int, args: Args, kwargs: Kwargs
    ) -> tuple[Sampler, Job, dict[str, str], Attrs]:
        """The sampler, its job, the digests that tell them from any other, and attributes."""
        request = replace(self.method.request(), design=self.design)
        sampler = self.method.bind(request, args, kwargs)
        units = sampler.units
        trial = Bags(units, Seed((0,)), self.num_bags - first, Multinomial(), self.size, first)
        if self.size and units.second is not None:
            raise DataError("Two-way clusters have no one `size`. Leave it out.")
        if trial.quotas.min() < 1:
            raise DataError(f"`size` is {self.size}, which leaves a stratum empty. Raise it.")
        sizes = sampler.sizes
        weighting, reason = choose_weighting(
            self.weights,
            trial,
            sampler.copied_sites,
            sampler.starved,
            sizes["num_parameters"],
            sizes["num_outcomes"],
        )
        bags = replace(trial, seed=seed["weights"], weighting=weighting)
        job = Job(seed["bagged"], bags, self.draws_per_bag)
        sampler = sampler.for_job(job)
        weights, size, parts = weighting.name, self.size or units.sample_size, sampler.identity
        settings = self.method.labels(True), self.draws_per_bag, weights, size, float_dtype()
        identity = {
            "precision": float_dtype().name,
            "key": json.dumps(seed.path),
            "model": digest(parts.model),
            "data": digest(parts.data),
            "units": digest(
                (units.of_row, units.strata, units.block_size, units.second, units.table)
            ),
            "settings": digest((settings, request.settings, parts.settings)),
        }
        attrs = {"weights": weights, "weights_reason": reason, "size": size, **sizes}
        return sampler, job, identity, attrs

    def _bind_again(self, expected: Mapping[str, str], *arguments: Any) -> tuple[Sampler, Job]:
        sampler, job, identity, _ = self._bind(*arguments)
        remedy = "Restart the workers with the same code and package versions."
        check_same(identity, expected, "What a worker traced", remedy)
        return sampler, replace(job, tasks=replace(job.tasks, progress_bar=False))

    def _labelled(self, draws: Draws) -> Fit:
        return to_inference_data(draws, self.num_chains, self.method.coords, self.method.dims)


def bag(
    method: ModelOrKernel | Method | AnyEngine,
    num_bags: int = 400,
    draws_per_bag: int = 5,
    weights: str = "auto",
    size: int | None = None,
    groups: Labels | Sequence[Labels] | None = None,
    strata: Labels | None = None,
    block_size: int | None = None,
    executor: AnyExecutor | None = None,
    *,
    frequencies: Labels | bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    chunk_size: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    log_likelihood: bool | None = None,
    data_sites: DataSites = None,
    global_sites: Sequence[str] | None = None,
    coords: Coords | None = None,
    dims: Dims | None = None,
    progress_bar: bool | None = None,
) -> Bagged:
    """Turn a method into its bagged version: BayesBag, or the bagged MGP.

    Args:
        method: a NumPyro model, a NUTS or HMC kernel, `Bayes`, `Gibbs`, `MGP` or an engine.
        num_bags, draws_per_bag: for a given total, more bags are more accurate.
        weights: "multinomial" is the bootstrap, "bootknife" restores the variance that it loses
            with few units, and "dirichlet" keeps every row in every bag. "auto" chooses by the
            design, and refuses where no scheme could cover.
        size: the units in a resample; by default, as many as the data have.
        groups: resample these clusters whole. A label for each row, or the name of an
            argument, a column, a latent site or a plate. A list of two gives two-way clusters.
        strata: resample within these, such as the arms of a trial. Labels, or a name. The
            labels of ``groups`` may restart in each.
        block_size: resample runs of this many rows of a time series.
        executor: run the bags on this `concurrent.futures` executor or Dask client.
        frequencies: how many independent units each row stands for, in a table of counts or as
            a Binomial's trials. Counts, or a name; True for those that the model states;
            False if whole-number weights are not counts.
        checkpoint: a folder in which finished bags are saved, and from which a run resumes.
        chunk_size: the bags in one task, and in one file of a checkpoint.
        devices: the JAX devices to spread bags over; by default, all local accelerators.
        log_likelihood: score each unit by the bags that leave it out, for `oob_score`.
        data_sites, global_sites, coords, dims, progress_bar: as for `Bayes`. They replace
            the method's own.

    Returns:
        A method. Its ``run(rng_key, *args, **kwargs)`` gives InferenceData, whose posterior
        attributes say what was resampled, and its ``extend`` adds bags to such a fit.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(y):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 100))
        ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
        >>> y = np.tile([-3.0, 3.0], 50)  # three times the noise that the model claims
        >>> fit = mgp.bag(model).run(jax.random.key(0), y)
        >>> round(float(fit.posterior["mu"].std()), 1)  # the posterior's is 0.1
        0.3
        >>> fit.posterior.attrs["unit"], fit.posterior.attrs["num_units"]
        ('rows', 100)
    """
    if isinstance(method, Bagged | Adjusted):
        raise DataError("`method` already allows for sampling variance. Pass `Bayes` or `MGP`.")
    options: dict[str, Any] = {
        "log_likelihood": log_likelihood,
        "data_sites": data_sites,
        "global_sites": global_sites,
        "coords": coords,
        "dims": dims,
        "progress_bar": progress_bar,
    }
    if not isinstance(method, Method):
        method = MGP(method) if isinstance(method, AnyEngine) else Bayes(method)
    method = replace(method, **{k: v for k, v in options.items() if v is not None})
    design = Design(groups, strata, block_size, frequencies)
    placement = Placement(executor, checkpoint, chunk_size, devices)
    return Bagged(method, num_bags, draws_per_bag, weights, size, design, placement)
