"""Settle `bag`'s ``weights`` option, in one way for every sampler."""

from collections.abc import Callable, Sequence

from numpyro_mgp.errors import DataError, ModelError, warn
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.starvation import is_crowded
from numpyro_mgp.resampling.units import Units
from numpyro_mgp.resampling.weights import (
    WEIGHTINGS,
    Bootknife,
    Dirichlet,
    Multinomial,
    Padded,
    Weighting,
)

# From this many units in a stratum, the bootstrap's SD is within 1% of the bootknife's.
_MANY = 50
_MIN_FREEDOM = 3
_PADDING = 0.1  # outcomes


def choose_weighting(
    weights: str,
    trial: Bags,
    copied: Sequence[str],
    starved: Callable[[Bags], str | None],
    num_parameters: int,
    num_outcomes: int,
) -> tuple[Weighting, str]:
    """The scheme, and why it was chosen.

    Args:
        trial: multinomial bags, from a fixed seed, so that the key does not move the choice.
        copied: the latent sites of which every copy of a unit needs its own.
        starved: names a parameter that the data inform but some of the trial bags would not.
    """
    units = trial.units
    if weights != "auto":
        if copied and not WEIGHTINGS[weights].whole:
            raise ModelError(
                f"Sites {list(copied)} have values for each of the {units.kind}, and a "
                'fractional weight cannot copy them. Use `weights="multinomial"`.'
            )
        return WEIGHTINGS[weights], "chosen by the user"
    check_enough(units)
    # Blocks have no one unit to leave out, and two ways already count each row's noise twice.
    is_simple = (units.block_size or 1) == 1 and units.second is None
    is_few = is_simple and units.stratum_sizes.min() < _MANY
    whole, reason = Multinomial(), "every resample informs every parameter"
    if is_few:
        whole, reason = Bootknife(), "the sample, or a stratum, is small"
    if (parameter := starved(trial)) is None:
        return whole, reason
    if copied:
        warn(
            f"So few {units.kind} inform {parameter} that some bags have none of them, and draw "
            "it from its prior. Pass `strata=` to keep some in every bag."
        )
        return whole, f"sites {list(copied)} need whole copies"
    reason = f"resamples would leave {parameter} short of data"
    size = num_outcomes / units.sample_size
    # Among many single outcomes, the model's own variance is a margin for the few.
    if is_crowded(num_parameters, num_outcomes, trial) or (size <= 1 and not is_few):
        return Dirichlet(), reason
    return Padded(_PADDING / max(size, 1)), reason


def check_enough(units: Units) -> None:
    if units.freedom < _MIN_FREEDOM:
        strata = len(units.stratum_sizes) if units.second is None else 1
        count = units.sample_size // (units.block_size or 1)
        raise DataError(
            f"The data have {count} {units.label}{f' in {strata} strata' * (strata > 1)}, too few "
            "for any resampling to show how an estimate varies between them. Use `Bayes`, with a "
            "prior for that variation, or choose a finer unit if those are independent."
        )
