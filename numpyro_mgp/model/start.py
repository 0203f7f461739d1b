"""Check a model against its data, and find positions to start from."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from numpyro_mgp.compute.runtime import float_dtype, parallel_map
from numpyro_mgp.compute.seeds import as_key, key_data
from numpyro_mgp.compute.sharing import shared
from numpyro_mgp.data.call import Call, as_arrays, columns_in
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.model.indices import check_indices
from numpyro_mgp.model.overflow import check_overflow
from numpyro_mgp.model.probe import Probe, evaluate
from numpyro_mgp.model.rounding import check_density, check_finite, check_integers, check_precision
from numpyro_mgp.model.sites import LatentFn
from numpyro_mgp.model.traced import TracedModel, trace_call
from numpyro_mgp.resampling.starvation import spectrum

__all__ = ["check_precision", "find_start", "read_model", "start_by"]

_NUM_TRIES = 100  # of an initial strategy, as in NumPyro
_RADII = (2.0, 0.5, 0.1, 1e-2, 1e-3, 1e-4)
# For a support that depends on the parameters, which must first cover the data.
_LAST_RESORT = (5.0, 10.0, 20.0) * 20


def read_model(call: Call) -> Probe:
    """Trace a model, and refuse input for which no method could be right."""
    return shared("model", lambda: _read(call), call.model, call.args, call.kwargs, call.params)


def _read(call: Call) -> Probe:
    model = trace_call(call)
    check_integers(model)
    _check_outcomes(model)
    try:
        probe = Probe(model, _first_start(model))
    except (ModelError, DataError):
        _check_arithmetic(Probe(model, model.prior_mean + 0.1))
        check_finite(model, model.prior_mean + 0.1)
        raise
    _check_arithmetic(probe)
    _check_missing_covariates(probe)
    check_density(probe)
    _check_forgotten_outcome(probe)
    _check_identified(probe)
    return probe


def _first_start(model: TracedModel) -> np.ndarray:
    """Another core compiles NumPyro's density meanwhile."""
    steps: list[Callable[[], Any]] = [
        lambda: find_start(model, np.random.default_rng(0), slack=1),
        lambda: model.reference and model.reference.at(model.prior_mean[None]),
    ]
    return parallel_map(lambda step: step(), steps)[0]


def find_start(model: TracedModel, rng: np.random.Generator, slack: float = 30) -> np.ndarray:
    """A random position, as dispersed as the units of the data allow.

    The search narrows, about zero and about the prior mean, until the log density
    is within a factor of ``slack`` of the best that it found.
    """
    for radii in (_RADII, _LAST_RESORT):
        positions = [
            centre + radius * rng.uniform(-1, 1, model.size)
            for radius in radii
            for centre in (model.prior_mean, 0)
        ]
        terms = (evaluate(model.terms, position) for position in positions)
        density = np.array([t.sum(dtype=float) if _finite(t, d) else -np.inf for t, d in terms])
        if np.isfinite(best := density.max()):
            return positions[np.argmax(density >= best - slack * (abs(best) + model.size))]
    probe = Probe(model, model.prior_mean + 0.1)
    finite = np.isfinite(probe.values) & np.isfinite(probe.slopes(np.ones(model.size)))
    name = probe.site_at(int(np.argmin(finite)))
    raise _bad_values(model, name) or ModelError(
        f"Site '{name}' has no finite log density at any start that was tried. Check "
        "that the data lie in its support and that its scale or rate is positive."
    )


def start_by(strategy: LatentFn, model: TracedModel, rng: np.random.Generator) -> np.ndarray:
    """The first position with a finite density and gradient that an ``init_strategy`` gives."""
    last, cause = None, ""
    for _ in range(_NUM_TRIES):
        try:
            position = model.initial_position(strategy, as_key(key_data(rng)))
        except ValueError as error:  # a distribution's own check, or a value of another shape
            position, cause = np.full(model.size, np.nan), f" ({error})"
        if _finite(position, *evaluate(model.terms, position)):
            return position
        if last is not None and np.array_equal(position, last):
            break
        last = position
    raise ModelError(
        f"The kernel's `init_strategy` gives no start with a finite log density{cause}. Pass "
        "values inside each site's support, or leave the strategy out."
    )


def _check_arithmetic(probe: Probe) -> None:
    """Refuse what JAX passes in silence: integers that wrap, and indices out of range."""
    model, position = probe.model, probe.position.astype(float_dtype())
    program = model.source.select(lambda tables: (tables["terms"], tables["values"]))
    check_overflow(program, position)
    rows = {n for name in model.names("observed", "factor") for n in model.sites[name].shape}
    check_indices(program, position, rows=rows)


def _finite(*arrays: np.ndarray) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def _check_outcomes(model: TracedModel) -> None:
    observed = model.names("observed", "factor")
    shapes = {model.sites[name].shape for name in observed}
    if observed and all(0 in shape for shape in shapes):
        raise DataError(f"Sites {observed} have no rows. Pass at least two rows of data.")
    for name, value in model.outcomes.items():
        mask = model.mask(name)
        event_axes = tuple(range(mask.ndim, value.ndim))
        is_open = model.sites[name].family is dist.IntervalCensoredDistribution
        finite = (~np.isnan(value) if is_open else np.isfinite(value)).all(event_axes)
        supported = model.known["supported"][name]
        if (bad := mask & ~finite).any():
            raise DataError(
                f"Site '{name}' has NaN or infinite values {_where(bad)}. Remove those "
                "rows, or hide them with `numpyro.handlers.mask`."
            )
        if supported is not None and (bad := mask & ~supported).any():
            family = getattr(model.sites[name].family, "__name__", "")
            raise DataError(
                f"Site '{name}' has values outside the support of {family} "
                f"{_where(bad)}. Recode them, or choose a distribution that allows them."
            )


def _where(bad: np.ndarray) -> str:
    first = np.argwhere(np.atleast_1d(bad))[0].tolist()
    return f"({bad.sum()} of {bad.size}, the first at index {first})"


def _check_missing_covariates(probe: Probe) -> None:
    """Refuse a NaN that reaches the density, where ``without_nan`` would hide it."""
    model = probe.model
    terms = model.program.select(lambda tables: tables["terms"])
    if all(a is b for a, b in zip(terms.data, model.terms.data, strict=True)):
        return
    differs = evaluate(terms, probe.position)[0] != probe.values
    if differs.any():
        name = probe.site_at(int(np.argmax(differs)))
        raise _bad_values(model, name) or ModelError(f"Site '{name}' depends on NaN values.")


def _bad_values(model: TracedModel, name: str) -> DataError | None:
    """The error for a site whose density is computed from non-finite data."""
    data = model.program.select(lambda tables: tables["terms"][name]).data
    if all(x.ndim == 0 and not np.isnan(x) or _finite(x) for x in data):  # noqa: RUF021
        return None
    culprits = [
        f"`{key}` {_where(~np.isfinite(np.asarray(leaf)))}"
        for key, value in model.call.arguments.items()
        for leaf in jax.tree.leaves(as_arrays(value, lambda x: as_arrays(columns_in(x))))
        if isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype.kind == "f"
        if not _finite(np.asarray(leaf))
    ]
    return DataError(
        f"Site '{name}' depends on NaN or infinite values in "
        f"{', '.join(culprits) or 'the data, or in what the model computes from them'}. "
        "Remove those rows, or hide them with `numpyro.handlers.mask`."
    )


def _check_forgotten_outcome(probe: Probe) -> None:
    """An outcome left as None turns its site into a latent that nothing depends on."""
    model = probe.model
    unset = [name for name, value in model.call.arguments.items() if value is None]
    latents, observed = model.names("latent"), model.names("observed", "factor")
    if unset and not observed:
        raise DataError(
            f"The model has no observed site; its last site is '{latents[-1]}'. The arguments "
            f"{unset} are None. Pass the outcome to `run`."
        )
    shapes = {model.sites[name].shape for name in observed} - {()}
    for name in latents:
        if unset and model.sites[name].shape in shapes | {model.sites[latents[-1]].shape}:
            own = model.mask_of([name])
            like_data = name in unset or model.sites[name].shape in shapes
            unused = not (model.dependence.moved_by(own) & ~probe.select([name])).any()
            if like_data and unused and not name.endswith("_unobserved"):
                raise DataError(
                    f"Site '{name}' looks like an outcome but is not observed, and the "
                    f"arguments {unset} are None. Pass that outcome to `run`, or "
                    "remove the site."
                )


def _check_identified(probe: Probe) -> None:
    """Refuse a direction in which neither the data nor a prior changes the density."""
    model = probe.model
    names = [name for name in model.names("latent") if model.sites[name].flat]
    if not names:
        return
    flat = np.flatnonzero(model.mask_of(names))
    others = ~probe.select(names)
    unused = ~model.dependence.moving(others)[flat]
    # A factor may sum many terms, which hides their rank.
    testable = not model.names("factor") and len(flat) * others.sum() < 2**24
    if testable and not unused.any():
        values, vectors = spectrum(probe.jacobian(flat, others))
        unused = np.abs(vectors[:, values == 0]).sum(1) > 1e-2
    if unused.any():
        culprits = sorted({model.latent_at(j) for j in flat[unused]})
        raise ModelError(
            f"Sites {culprits} have improper priors and the data do not identify them, "
            "so there is no posterior. Remove the redundant parameter or column, or "
            "give it a proper prior."
        )
