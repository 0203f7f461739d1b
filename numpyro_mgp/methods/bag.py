"""Bagging: run any method on bootstrap resamples, and pool the draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Any

import numpy as np

from numpyro_mgp.bags import Bags
from numpyro_mgp.draws import Draws
from numpyro_mgp.errors import DataError, check_count, check_memory
from numpyro_mgp.methods.adjusted import Adjusted
from numpyro_mgp.methods.base import Method
from numpyro_mgp.methods.bayes import Bayes
from numpyro_mgp.model.rows import DataSites
from numpyro_mgp.output.inference_data import to_inference_data
from numpyro_mgp.runtime import Seed
from numpyro_mgp.units import Design

_WEIGHTS = ("auto", "multinomial", "dirichlet")


@dataclass(frozen=True, eq=False)
class Bagged:
    """What `bag` returns."""

    method: Method
    num_bags: int
    draws_per_bag: int
    weights: str
    size: int | None
    design: Design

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

    def run(self, rng_key: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Draw from the bagged posterior. All after the key goes to the model."""
        draws = self.sample(Seed.from_key(rng_key), args, kwargs)
        return to_inference_data(draws, self.num_chains, self.method.coords, self.method.dims)

    def sample(self, seed: Seed, args: Any, kwargs: Any) -> Draws:
        request = replace(self.method.request(), design=self.design)
        sampler = self.method.bind(request, args, kwargs)
        units = sampler.units
        # The choice of weights depends on the data alone, not on the key.
        trial = Bags(units, Seed((0,)), self.num_bags, "multinomial", self.size)
        if trial.quotas.min() < 1:
            raise DataError(f"`size` is {self.size}, which leaves a stratum empty. Raise it.")
        weights, reason = sampler.choose_weights(self.weights, trial)
        bags = replace(trial, seed=seed["weights"], weights=weights)
        draws = sampler.sample(seed["bagged"], bags, self.draws_per_bag)
        index = np.repeat(np.arange(self.num_bags), self.draws_per_bag)
        return replace(draws, sample_stats={"bag": index, **draws.sample_stats}).with_attrs(
            **self.method.labels(True),
            num_bags=self.num_bags,
            draws_per_bag=self.draws_per_bag,
            weights=weights,
            weights_reason=reason,
            size=self.size or units.count,
            **sampler.sizes,
        )


def bag(
    method: Any,
    num_bags: int = 400,
    draws_per_bag: int = 5,
    weights: str = "auto",
    size: int | None = None,
    groups: Any = None,
    strata: Any = None,
    block_size: int | None = None,
    *,
    log_likelihood: bool | None = None,
    data_sites: DataSites = None,
    global_sites: Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    progress_bar: bool | None = None,
) -> Bagged:
    """Turn a method into its bagged version: BayesBag, or the bagged MGP.

    Args:
        method: `Bayes`, `MGP`, or a NumPyro NUTS or HMC kernel.
        num_bags, draws_per_bag: for a given total, more bags are more accurate.
        weights: "multinomial" is the bootstrap, and "dirichlet" keeps every row in
            every bag. "auto" is the first unless it would leave a parameter without data.
        size: the units in a resample; by default, as many as the data have.
        groups: resample these clusters whole. Labels, or the name of a model argument.
        strata: resample within these, such as the arms of a trial.
        block_size: resample runs of this many rows of a time series.
        log_likelihood: score each unit by the bags that leave it out, for `oob_score`.

    The other options are those of `Bayes`, and replace the method's own.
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
    method = method if isinstance(method, Method) else Bayes(method)
    method = replace(method, **{k: v for k, v in options.items() if v is not None})
    design = Design(groups, strata, block_size)
    return Bagged(method, num_bags, draws_per_bag, weights, size, design)
