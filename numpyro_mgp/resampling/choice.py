"""Settle `bag`'s ``weights`` option, in one way for every sampler."""

from collections.abc import Callable, Sequence

from numpyro_mgp.errors import ModelError, warn
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.weights import WEIGHTINGS, Dirichlet, Multinomial, Weighting


def choose_weighting(
    weights: str, trial: Bags, copied: Sequence[str], starved: Callable[[Bags], str | None]
) -> tuple[Weighting, str]:
    """The scheme, and why it was chosen.

    Args:
        trial: multinomial bags, from a fixed seed, so that the key does not move the choice.
        copied: the latent sites of which every copy of a unit needs its own.
        starved: names a parameter that the data inform but some of the trial bags would not.
    """
    kind = trial.units.kind
    if weights != "auto":
        if copied and not WEIGHTINGS[weights].whole:
            raise ModelError(
                f"Sites {list(copied)} have values for each of the {kind}, and a "
                'fractional weight cannot copy them. Use `weights="multinomial"`.'
            )
        return WEIGHTINGS[weights], "chosen by the user"
    if (parameter := starved(trial)) is None:
        return Multinomial(), "every resample informs every parameter"
    if not copied:
        return Dirichlet(), f"resamples would leave {parameter} short of data"
    warn(
        f"So few {kind} inform {parameter} that some bags have none of them, and draw it "
        "from its prior. Pass `strata=` to keep some in every bag."
    )
    return Multinomial(), f"sites {list(copied)} need whole copies"
