"""Refuse rows for which a replay would be plausible and wrong."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from numpyro_mgp.compute.tracing import Program, run
from numpyro_mgp.data.fingerprint import digest, digests, is_numeric
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.prediction.replay import (
    NO_KEY,
    ModelTrace,
    Replay,
    Saved,
    given_outcome,
    log_density,
)


class Observed(NamedTuple):
    value: Any  # NaN if none was given
    mask: Any
    density: Any  # at the value, or at a point of the support in its place

    @property
    def is_defined(self) -> np.ndarray:
        """Whether the distribution is, which a NaN covariate prevents."""
        return ~np.isnan(self.density)


def read_rows(replay: Replay) -> dict[str, Observed]:
    """Each outcome's values and mask, once its distribution is known to be sound."""
    error, found = run(_reader(replay), replay.take(0), NO_KEY, how=_with_checked_indices)
    if message := error.get():
        raise DataError(
            f"These arguments index past the end of an array ({message.strip()}). Use the "
            "fit's codes for groups and levels, or `NewGroups` for groups that it has not seen."
        )
    for name, site in found.items():
        if (bad := site.mask & ~site.is_defined).any():
            raise DataError(
                f"Site '{name}' has no valid distribution at {bad.sum()} rows, the first at "
                f"{np.argwhere(np.atleast_1d(bad))[0].tolist()}. Check the covariates for NaN."
            )
    return found


def _reader(replay: Replay) -> Program:
    def read(trace: ModelTrace, _: Any) -> dict[str, Observed]:
        found = {}
        for name, outcome in replay.outcomes.items():
            site, value, point = given_outcome(trace[name], outcome)
            density = log_density(site, jnp.where(jnp.isnan(value), point, value))
            found[name] = Observed(value, jnp.broadcast_to(site.mask, site.shape), density)
        return found

    return replay.program(read)


def _with_checked_indices(program: Program, *args: Any) -> Any:
    """JAX would clamp an unknown group's code to the last group's."""
    return checkify.checkify(program.__call__, checkify.index_checks)(*args)


def check_new(replay: Replay, saved: Saved, found: dict[str, Observed]) -> None:
    """Refuse new rows if each has latents of its own, or if they affect one another."""
    fitted = {x.shape[0] for x in saved.observed.values() if x.ndim and len(x) > 1}
    lengths = {outcome.shape[0] for outcome in replay.outcomes.values() if outcome.shape}
    for name, draws in replay.draws.items():
        if draws.ndim > 1 and draws.shape[1] in fitted & lengths:
            raise ModelError(
                f"Site '{name}' has a value for each fitted row, which new rows cannot share. "
                f'Use `NewGroups(model, fit, ["{name}"])`.'
            )
    unchanged = digests(saved.inputs or {})

    def for_rows(change: Callable[[np.ndarray], np.ndarray]) -> Callable[[Any], Any]:
        def apply(x: Any) -> Any:
            if not is_numeric(x) or len(x) not in lengths or digest(x) in unchanged:
                return x
            new = change(np.asarray(x) if len(x) > 1 else np.concatenate([x, x]))
            return jax.device_put(new) if isinstance(x, jax.Array) else new

        return apply

    kinds = {x.dtype.kind == "f" for x in jax.tree.leaves(replay.call.arguments) if is_numeric(x)}
    for change in (_shift_floats if is_float else _raise_integers for is_float in kinds):
        # A model that fails on the changed rows has shown nothing.
        changed = {}
        with suppress(Exception), np.errstate(all="ignore"):
            other = replay.with_arguments(for_rows(change))
            other = Replay.create(other.call, saved, other.local) if 1 in lengths else other
            changed = run(_reader(other), replay.take(0), NO_KEY, how=_with_checked_indices)[1]
        for name, site in changed.items():
            before, after = found[name].density.flat[0], site.density.flat[0]
            if (
                np.isfinite(before)
                and not np.isclose(before, after, 1e-4, 1e-4)
                and not (replay.local and 1 in lengths)
            ):
                raise ModelError(
                    f"At site '{name}', one row's distribution depends on the other rows, as "
                    "it does if the model standardises its arguments. New rows would be scaled "
                    "unlike the fitted ones, so preprocess them outside the model."
                )


def _shift_floats(x: np.ndarray) -> np.ndarray:
    """Move all rows but the first."""
    return np.concatenate([x[:1], 2 * x[1:] + 1]) if x.dtype.kind == "f" else x


def _raise_integers(x: np.ndarray) -> np.ndarray:
    """They may be codes, so the first row and the largest values stay."""
    if x.dtype.kind == "f":
        return x
    extreme = np.where(x[1:] == x.max(0), x.min(0), x.max(0))
    return np.concatenate([x[:1], extreme if (extreme.max(0) == x.max(0)).all() else x[1:]])
