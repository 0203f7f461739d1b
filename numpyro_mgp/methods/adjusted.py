"""What the methods share that fit a posterior's spread to the sampling variance."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from numpyro_mgp.errors import DataError, warn
from numpyro_mgp.methods.bayes import Bayes
from numpyro_mgp.resampling import small_sample
from numpyro_mgp.resampling.units import Design


@dataclass(frozen=True, eq=False)
class Adjusted(Bayes):
    _: KW_ONLY
    groups: Any = None
    strata: Any = None
    block_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        Design(self.groups, self.strata, self.block_size)
        if self.log_likelihood:
            raise DataError("LOO needs an ordinary posterior, so leave out `log_likelihood`.")

    @property
    def design(self) -> Design:
        return Design(self.groups, self.strata, self.block_size)

    def checked_sampler(self, args: Any, kwargs: Any) -> Any:
        sampler = self.bind(replace(self.request(), design=self.design), args, kwargs)
        if cause := small_sample.too_small(sampler.sizes):
            raise DataError(f"{cause} Use `bag`, whose margin allows for that.")
        return sampler


def check_prior(attrs: Any) -> None:
    if cause := small_sample.too_informed(attrs):
        warn(f"{cause} Widen that prior, or use `bag`.")
