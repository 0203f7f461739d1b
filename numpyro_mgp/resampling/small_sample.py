"""When the data can be trusted to estimate a sampling variance, with no margin added."""

from dataclasses import dataclass

from scipy import stats

_MIN_UNITS = 20
_ROWS_PER_PARAMETER, _UNITS_PER_PARAMETER = 10, 2
# At either limit, the bias that a prior leaves costs a 95% interval about two points.
_MAX_PRIOR_SHARE, _MAX_PRIOR_SHIFT = 0.2, 0.5


@dataclass(frozen=True)
class Sizes:
    """How much data a fit has. The fields are named as its attributes are."""

    unit: str
    num_units: int
    num_rows: int
    num_strata: int
    num_parameters: int
    block_size: int = 1

    @property
    def too_small(self) -> str | None:
        """Why that is too little, if it is."""
        kind, units, size = self.unit, self.num_units // self.block_size, self.num_parameters
        if units < _MIN_UNITS:
            return f"The data have {units} {kind}, and a sampling variance needs {_MIN_UNITS}."
        for count, name, each in (
            (max(self.num_rows, self.num_units), "rows", _ROWS_PER_PARAMETER),
            (units, kind, _UNITS_PER_PARAMETER),
        ):
            if count < each * size:
                return (
                    f"The data have {count} {name} for {size} parameters, and a sampling "
                    f"variance needs {each} for each."
                )
        return None

    def inflation(self, cautious: bool = False) -> float:
        """Raises a sampling variance, so that a 95% interval allows for its being estimated.

        Squared scores have heavy tails, so they get half the usual degrees of freedom. The
        ``cautious`` number suits overdispersed counts, where a few rows carry most of the variance.
        """
        count = self.num_units / self.block_size
        free = max(count - self.num_strata, 1)
        df = min(free / 2, 25 + free / 50) if cautious else free / 2
        return count / free * (stats.t.ppf(0.975, df) / stats.norm.ppf(0.975)) ** 2


@dataclass(frozen=True)
class PriorStrength:
    """The prior's largest share of a precision, its largest pull in SDs, and where it is worst."""

    prior_share: float = 0.0
    prior_shift: float = 0.0
    prior_site: str = ""

    @property
    def too_informed(self) -> str | None:
        """Why that is too strong, if it is."""
        share, shift = self.prior_share, self.prior_shift
        if share <= _MAX_PRIOR_SHARE and shift <= _MAX_PRIOR_SHIFT:
            return None
        return (
            f"The prior is strong for '{self.prior_site}': it gives up to {share:.0%} of a "
            f"parameter's precision, and moves one by up to {shift:.1f} SDs. A sampling variance "
            "does not show the bias that this leaves."
        )
