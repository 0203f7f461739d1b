"""Posterior predictive draws."""

from collections.abc import Mapping

import jax
import numpy as np

from numpyro_mgp.compute.precision import precise
from numpyro_mgp.compute.seeds import Seed, key_data
from numpyro_mgp.compute.tracing import Program, map_in_batches
from numpyro_mgp.compute.trees import Array, Tree
from numpyro_mgp.data.call import Argument
from numpyro_mgp.errors import check_memory
from numpyro_mgp.fits.attributes import Attributes
from numpyro_mgp.fits.inference_data import Coords, Dims, Fit, as_fit, group_of, to_inference_data
from numpyro_mgp.fitting.preprocessing import ModelTrace
from numpyro_mgp.jobs.draws import Draws, saved_name
from numpyro_mgp.model.kernels import ModelOrKernel
from numpyro_mgp.model.sites import read_site, simulate
from numpyro_mgp.prediction.given_rows import GivenRows
from numpyro_mgp.prediction.replay import Replay


@precise
def predict(
    rng_key: jax.Array, model: ModelOrKernel, fit: Fit, /, *args: Argument, **kwargs: Argument
) -> Fit:
    """Simulate the model's outcomes once for each of the fit's draws.

    Args:
        rng_key: a JAX key.
        model: the model that made the fit, or its kernel.
        fit: InferenceData from any method of this library or ``az.from_numpyro``, or an ``MCMC``.
        *args, **kwargs: the model's arguments, for the rows to predict. Leave the outcomes
            out, or pass None or NaN. Any that you pass are simulated anew. If the model
            centres, scales or codes its arguments, these rows get the fitted statistics.

    Returns:
        InferenceData. For the fitted rows, or rows with outcomes, it has the groups
        ``posterior_predictive`` and ``observed_data``. For other rows it has
        ``predictions``, with the deterministic sites too.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     numpyro.sample("y", dist.Normal(slope * x, 1), obs=y)
        >>> key, rng = jax.random.key(0), np.random.default_rng(0)
        >>> x = rng.normal(size=(3, 200))
        >>> y = 2 * x + rng.normal(size=(3, 200))
        >>> fit = mgp.Bayes(model).run(key, x[0], y[0])
        >>> drawn = mgp.predict(key, model, fit, np.array([1.0, 2.0]))["predictions"]["y"]
        >>> drawn.mean(["chain", "draw"]).values.round()
        array([2., 4.]...)
    """
    fit = as_fit(fit)
    seed, rows = Seed.from_key(rng_key), GivenRows.read(model, fit, args, kwargs)
    replay = rows.replay
    observed = {k: x.value for k, x in rows.observed.items() if not np.isnan(x.value).all()}
    dims, coords = {}, {}
    if rows.are_fitted:
        data = group_of(fit, "observed_data")
        own = {k: data[saved_name(k)] for k in replay.outcomes if saved_name(k) in data}
        own = {k: x for k, x in own.items() if x.shape == rows.observed[k].value.shape}
        observed |= {name: x.values for name, x in own.items()}
        dims = {name: list(map(str, x.dims)) for name, x in own.items()}
        coords = {str(dim): labels.values for dim, labels in data.coords.items()}

    def values(trace: ModelTrace, key: jax.Array) -> dict[str, Array]:
        return outcomes(replay, trace, key) | ({} if observed else deterministic(trace))

    drawn = for_each_draw(replay, replay.program(values), seed)
    group = "posterior_predictive" if observed else "predictions"
    return labelled(fit, rows, group, drawn, Draws({}, observed_data=observed), coords, dims)


def outcomes(replay: Replay, trace: ModelTrace, key: jax.Array) -> dict[str, Array]:
    keys = jax.random.split(key, len(replay.outcomes))
    return {
        # An outcome that was not given has been drawn, and later sites may depend on it.
        name: simulate(read_site(trace[name]), own) if x.is_given else trace[name]["value"]
        for (name, x), own in zip(replay.outcomes.items(), keys, strict=True)
    }


def deterministic(trace: ModelTrace) -> dict[str, Array]:
    values = {k: msg["value"] for k, msg in trace.items() if msg["type"] == "deterministic"}
    return {name: x for name, x in values.items() if isinstance(x, jax.Array)}


def for_each_draw(
    replay: Replay, program: Program, seed: Seed, index: np.ndarray | None = None
) -> Tree:
    """Run a replay's program on the indexed draws, or on all."""
    index = np.arange(replay.num_draws) if index is None else index
    size = sum(x.size for x in jax.tree.leaves(program.shapes))
    check_memory(8 * len(index) * size, "The predictions", "Pass fewer rows at a time.")
    keys = key_data(seed.generator(), len(index))
    return map_in_batches(program, len(index), lambda i: (replay.take(index[i]), keys[i]))


def labelled(
    fit: Fit,
    rows: GivenRows,
    group: str,
    drawn: Mapping[str, np.ndarray],
    rest: Draws,
    coords: Coords | None = None,
    dims: Dims | None = None,
) -> Fit:
    """InferenceData in the fit's chains. A masked row with no distribution gets NaN."""
    drawn = dict(drawn)
    for name, site in rows.observed.items():
        if not site.is_defined.all():
            usable = site.is_defined.reshape(
                site.is_defined.shape + (1,) * (site.value.ndim - site.mask.ndim)
            )
            drawn[name] = np.where(usable, drawn[name], np.nan)
    plates = {name: outcome.plates for name, outcome in rows.replay.outcomes.items()}
    attrs = {**Attributes.of(fit).only("method"), **rest.attrs}
    draws = Draws(
        drawn,
        observed_data=rest.observed_data,
        plates=plates | dict(rest.plates),
        attrs=attrs,
        tables=rest.tables,
    )
    return to_inference_data(draws, group_of(fit).sizes["chain"], coords, dims, group)
