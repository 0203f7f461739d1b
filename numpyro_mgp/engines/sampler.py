"""Run a user's engine."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from numpyro_mgp.bags import Bags
from numpyro_mgp.draws import Draws, Request
from numpyro_mgp.engines.paths import check_paths, path, run_paths
from numpyro_mgp.engines.protocol import Engine
from numpyro_mgp.errors import DataError, ModelError, check_memory
from numpyro_mgp.model.inputs import Call, as_arrays
from numpyro_mgp.runtime import KEY, Seed, as_key, float_dtype, key_data, parallel_map
from numpyro_mgp.tracing import Program, run
from numpyro_mgp.units import Design, Units, make_units


@dataclass(frozen=True)
class EngineSampler:
    engine: Engine
    request: Request
    data: Any
    units: Units

    @classmethod
    def create(cls, engine: Engine, request: Request, args: Any, kwargs: Any) -> "EngineSampler":
        name = type(engine).__name__
        if request.functionals or request.log_likelihood:
            raise ModelError(
                f"{name} has no model, so it supports neither `functional` nor "
                "`log_likelihood`. Return what you need from its `estimate`."
            )
        if request.tail and request.horizon is not None and not engine.has_tail:
            raise ModelError(
                f"{name} has no `tail`, so draws would stop at the horizon and be too "
                "narrow. Pass `tail=False` to accept that, or leave out `horizon`."
            )
        arguments = Call(engine.prepare, args, kwargs).arguments
        data = engine.prepare(*map(as_arrays, args), **as_arrays(dict(kwargs)))
        columns = [np.asarray(column) for column in jax.tree.leaves(data)]
        lengths = {column.shape[:1] for column in columns}
        if len(lengths) != 1 or lengths < {(), (0,), (1,)}:
            raise DataError(
                f"{name} got arrays of shapes {[x.shape for x in columns]}. Pass arrays "
                "of one length, with at least two rows."
            )
        if not all(x.dtype.kind in "biuf" and np.isfinite(x).all() for x in columns):
            raise DataError(
                f"The data for {name} hold text, NaN or infinite values. Remove those rows."
            )
        design = (request.design or Design()).resolve(arguments)
        units = make_units(design, np.ones(len(columns[0]), bool))
        return cls(engine, request, jax.device_put(data), units)

    def choose_weights(self, weights: str, trial: Bags) -> tuple[str, str]:
        if weights == "auto":
            return "multinomial", "the default for an engine without a model"
        return weights, "chosen by the user"

    def sample(self, seed: Seed, bags: Bags | None, num_draws: int) -> Draws:
        engine, request, data = self.engine, self.request, self.data
        bags = bags or Bags(self.units, seed)
        num_rows, tail = len(self.units.of_row), request.tail and engine.has_tail
        horizon = engine.default_horizon(num_rows) if request.horizon is None else request.horizon

        # Tracing on every run means that an engine's attributes are never stale.
        weights = jax.ShapeDtypeStruct((num_rows,), float_dtype())
        init = Program.trace(lambda key, w: engine.init(as_key(key), data, w), KEY, weights)
        check_paths(
            bags, num_draws, horizon, sum(x.size for x in jax.tree.leaves(init.shapes)), False
        )
        rows = jax.ShapeDtypeStruct((horizon,), np.int32)
        one = Program.trace(partial(path, engine, data, tail=tail), init.shapes, KEY, rows)
        one = one.select(lambda result: result[0])
        values = sum(x.size for x in jax.tree.leaves(one.shapes))
        check_memory(8 * bags.count * num_draws * values, "The draws", "Ask for fewer.")

        def start(bag: int) -> Any:
            weights = self.units.to_rows(bags[bag]).astype(float_dtype())
            key = key_data(seed["init", bag].generator())
            return run(init, key, weights, hot=True)

        states = parallel_map(start, range(bags.count), "Bags", request.progress_bar)
        paths = partial(run, one, how=_vectorised, hot=True)
        posterior = run_paths(
            seed["paths"], paths, states, bags, num_draws, horizon, request.progress_bar
        )
        for name, draws in posterior.items():
            if not np.isfinite(draws).all():
                bad = np.unique(np.nonzero(~np.isfinite(draws))[0] // num_draws)
                raise ModelError(
                    f"{type(engine).__name__} gave NaN or infinite draws of '{name}' in "
                    f"bags {bad[:5].tolist()}. Make its `init` cope with rows of zero weight, "
                    'or use `weights="dirichlet"`.'
                )
        leaves = jax.tree.leaves(data)
        named = data if isinstance(data, dict) else {f"data_{i}": x for i, x in enumerate(leaves)}
        observed = {name: np.asarray(column) for name, column in named.items()}
        return Draws(posterior, observed_data=observed, attrs={"horizon": horizon})


def _vectorised(program: Program, *batches: Any) -> Any:
    return jax.vmap(program)(*batches)
