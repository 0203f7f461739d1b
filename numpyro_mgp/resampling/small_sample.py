"""Small-sample corrections from counts alone, for what no jackknife describes."""

from dataclasses import dataclass

_ROWS_PER_PARAMETER, _UNITS_PER_PARAMETER = 10, 2


@dataclass(frozen=True)
class Sizes:
    """How much data a fit has. The fields are named as its attributes are."""

    unit: str
    num_units: int
    num_rows: int
    num_strata: int
    num_parameters: int
    block_size: int = 1
    weights: str = "multinomial"
    weights_reason: str = ""

    @property
    def freedom(self) -> float:
        return max(self.num_units / self.block_size - self.num_strata, 1)

    @property
    def inflation(self) -> float:
        """Restores the variance that the weights lose, which the bootknife's do not."""
        if "bootknife" in self.weights:
            return 1.0
        lost = self.num_strata * (1 + (self.weights == "dirichlet"))
        return 1 + lost / self.freedom

    @property
    def df(self) -> float:
        """Squared scores have heavy tails: a slope's have a quarter of the usual number."""
        return min(self.freedom, self.freedom / 4 + 3)

    @property
    def is_uneven(self) -> bool:
        """Whether some parameters rest on few units, so that counting them all says little."""
        return (
            "short of data" in self.weights_reason
            or "whole copies" in self.weights_reason
            or max(self.num_rows, self.num_units) < _ROWS_PER_PARAMETER * self.num_parameters
            or self.num_units // self.block_size < _UNITS_PER_PARAMETER * self.num_parameters
        )
