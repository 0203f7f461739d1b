"""Check our density against NumPyro's in float64, at the start and in the posterior."""

import numpy as np

from numpyro_mgp.compute.precision import PrecisionError
from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.errors import ModelError
from numpyro_mgp.model.probe import Probe
from numpyro_mgp.model.traced import TracedModel

_PRIORS = "the latent sites"
_NUM_POINTS = 6
# In the log density. Noise of this SD moves 4% of the mass, and only between close neighbours.
_MAX_NOISE = 0.1


def _is_coarser(model: TracedModel) -> bool:
    return model.reference is not None and model.reference.dtype != float_dtype()


def check_integers(model: TracedModel) -> None:
    """JAX wraps a NumPy integer that it cuts to 32 bits, and in float64 it cuts none."""
    largest = model.reference.largest_integer if model.reference else 0
    if float_dtype() != np.float64 and largest > np.iinfo(np.int32).max:
        raise PrecisionError("The model uses integers beyond 32 bits.")


def check_finite(model: TracedModel, position: np.ndarray) -> None:
    """For a density that is finite nowhere, perhaps only because 32 bits overflow."""
    if model.reference and _is_coarser(model):
        (densities,) = model.reference.at(position[None])
        if np.isfinite(sum(densities.values())):
            raise PrecisionError("The log density is finite only in float64.")


def check_density(probe: Probe) -> None:
    """Never go on with a density that is not NumPyro's."""
    tolerance = 1e-5 if float_dtype() == np.float64 else 1e-3
    for name, (gap, size) in _gaps(probe, probe.position[None])[0].items():
        if abs(gap) <= tolerance * size:
            continue
        if float_dtype() != np.float64:
            raise PrecisionError(f"The log density of {name} differs between 32 and 64 bits.")
        raise ModelError(
            f"The log density of {name} differs by {gap:.3g} from NumPyro's own, so a fit would "
            "be of another model. Pass large integers as floats, and keep random numbers and "
            "state that changes between calls out of the model."
        )


def _gaps(probe: Probe, positions: np.ndarray) -> list[dict[str, tuple[float, float]]]:
    """Our log density less NumPyro's, and the size of its terms, for each part of the model."""
    model, positions = probe.model, positions.astype(float_dtype())
    assert model.reference is not None
    gaps = []
    for position, theirs in zip(positions, model.reference.at(positions), strict=True):
        ours = probe.split(probe.at(position).values)
        # A name that is made from a traced value, as in a `scan`, changes with the precision.
        named = [name for name in model.names("observed", "factor") if name in theirs]
        parts = {f"site '{name}'": (ours[name], theirs.pop(name)) for name in named}
        # The unused entries of `obs_mask` have a density here, and none in NumPyro.
        priors = [
            ours[name][model.mask(name)] if name.endswith("_unobserved") else ours[name].ravel()
            for name in ours
            if name not in named
        ]
        parts[_PRIORS] = np.concatenate(priors), np.sum([*theirs.values()], dtype=float)
        gaps.append(
            {
                name: (terms.sum(dtype=float) - total, np.abs(terms).sum(dtype=float) + terms.size)
                for name, (terms, total) in parts.items()
            }
        )
    return gaps


def check_precision(model: TracedModel, position: np.ndarray, slopes: np.ndarray) -> None:
    """Raise `PrecisionError` if rounding would distort the posterior around a position.

    ``slopes`` are the typical sizes of the gradient there, which are about 1 / SD.
    """
    check_resolution(model, position, slopes)
    check_rounding(model, position, slopes)


def check_resolution(model: TracedModel, position: np.ndarray, slopes: np.ndarray) -> None:
    """For a posterior so narrow that rounding a parameter changes its density."""
    coarse = np.abs(position) * np.finfo(float_dtype()).eps * slopes > 0.25
    if coarse.any():
        raise PrecisionError(
            f"The posterior of site '{model.latent_at(int(coarse.argmax()))}' is too narrow "
            f"for {float_dtype()} at its size, as it is for a perfect fit or a huge offset."
        )


def check_rounding(
    model: TracedModel, position: np.ndarray, slopes: np.ndarray, weight: float = 1.0
) -> None:
    """For a density whose error varies over the posterior. ``weight`` multiplies its data."""
    if not _is_coarser(model):
        return
    # Far out along a flat direction, the precisions clip probabilities differently.
    steps = 1 / np.maximum(slopes, 1 / (0.1 + 1e-4 * np.abs(position)))
    points = position + steps * np.random.default_rng(0).normal(size=(_NUM_POINTS, model.size))
    with np.errstate(invalid="ignore"):
        errors = [
            sum(gap * (1 if name == _PRIORS else weight) for name, (gap, _) in parts.items())
            for parts in _gaps(Probe(model, position), points)
        ]
    finite = [error for error in errors if np.isfinite(error)]
    if len(finite) > 1 and (noise := np.std(finite, ddof=1)) > _MAX_NOISE:
        raise PrecisionError(f"Rounding in float32 moves the log density by about {noise:.2g}.")
