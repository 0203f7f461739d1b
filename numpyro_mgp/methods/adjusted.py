"""What the methods share that fit a posterior's spread to the sampling variance."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property

from numpyro_mgp.data.call import Args, Kwargs
from numpyro_mgp.errors import DataError, warn
from numpyro_mgp.fits.inference_data import check_labels
from numpyro_mgp.fits.scalars import in_brief
from numpyro_mgp.mcmc.nuts import NutsSampler
from numpyro_mgp.methods.bayes import Bayes
from numpyro_mgp.resampling.choice import check_enough
from numpyro_mgp.resampling.design import Design, Labels


@dataclass(frozen=True, eq=False)
class Adjusted(Bayes):
    _: KW_ONLY
    groups: Labels | Sequence[Labels] | None = None
    strata: Labels | None = None
    block_size: int | None = None
    frequencies: Labels | bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.design  # noqa: B018 (which checks the options)
        if self.log_likelihood:
            raise DataError("LOO needs an ordinary posterior, so leave out `log_likelihood`.")

    @cached_property
    def design(self) -> Design:
        return Design(self.groups, self.strata, self.block_size, self.frequencies)

    def checked_sampler(self, args: Args, kwargs: Kwargs) -> NutsSampler:
        sampler = self.bind(replace(self.request(), design=self.design), args, kwargs)
        assert isinstance(sampler, NutsSampler)  # a design never reuses a finished run
        check_enough(sampler.units)
        check_labels(sampler, self.coords, self.dims)
        return sampler


def check_prior(informed: Sequence[str]) -> None:
    if informed:
        warn(
            f"The prior is strong for {in_brief(informed)}, and a sampling variance does not show "
            "the bias that this leaves. Widen that prior, or use `bag`."
        )
