"""Run an `Engine`, the library's or the user's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import KEY, Seed, as_key, key_data
from numpyro_mgp.compute.tracing import Program, run
from numpyro_mgp.data.call import Call, as_arrays
from numpyro_mgp.engines.engine_population import EnginePopulation
from numpyro_mgp.engines.paths import Inputs, Paths, check_length, path, record, recorded_steps
from numpyro_mgp.engines.protocol import Engine, Future, Plan, defines
from numpyro_mgp.errors import DataError, ModelError, check_memory, warn
from numpyro_mgp.functionals.population import apply_functionals, check_functionals
from numpyro_mgp.jobs import Job, by_draw
from numpyro_mgp.jobs.draws import Draws
from numpyro_mgp.jobs.identity import split_programs
from numpyro_mgp.jobs.sampler import Identity, Request
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.starvation import starved_column
from numpyro_mgp.resampling.units import Design, Units, make_units


@dataclass(frozen=True)
class EngineSampler:
    plan: Plan
    request: Request
    call: Call
    data: Any
    units: Units
    start: Any = None  # the first state of an unbagged run, where plain Python makes it

    @classmethod
    def create(cls, engine: Engine, request: Request, args: Any, kwargs: Any) -> "EngineSampler":
        name = type(engine).__name__
        if request.log_likelihood:
            raise ModelError(f"{name} has no model, so leave out `log_likelihood`.")
        if request.tail and request.horizon is not None and not defines(engine, "tail"):
            raise ModelError(
                f"{name} has no `tail`, so draws would stop at the horizon and be too "
                "narrow. Pass `tail=False` to accept that, or leave out `horizon`."
            )
        arguments = Call(engine.prepare, args, kwargs).arguments
        call = Call(engine.prepare, tuple(map(as_arrays, args)), as_arrays(dict(kwargs)))
        with _precision(engine):
            data = jax.tree.map(np.asarray, engine.prepare(*call.args, **call.kwargs))
            num_rows = _count_rows(name, jax.tree.leaves(data))
            design = (request.design or Design()).resolve(arguments)
            units = make_units(design, np.ones(num_rows, bool))
            return cls(engine.plan(data, arguments), request, call, jax.device_put(data), units)

    @property
    def sizes(self) -> dict[str, Any]:
        covariates = self.plan.covariates
        return {
            **self.units.attrs,
            "num_parameters": 1 if covariates is None else covariates.shape[1],
        }

    @property
    def copied_sites(self) -> tuple[str, ...]:
        return ()

    def starved(self, bags: Bags) -> str | None:
        covariates = self.plan.covariates
        if covariates is None or starved_column(covariates, self.units.of_row, bags) is None:
            return None
        return "a coefficient"

    @property
    def identity(self) -> Identity:
        with _precision(engine := self.plan.engine):
            code, arrays = split_programs(self._one_path, *filter(None, [self._init]))
        # Plain Python cannot be traced, so it is known by its options and its bytecode.
        options = (vars(engine), getattr(engine.init, "__code__", None)) if engine.host_init else ()
        model = type(engine).__name__, code, jax.tree.structure(self._one_path.shapes)
        return Identity(model, (self.data, arrays), options)

    def sample(self, job: Job) -> Draws:
        with _precision(self.plan.engine):
            sampler = self
            if job.bags is None and self.plan.engine.host_init:
                sampler = replace(self, start=self._first_state(job.seed, 0))
            size = sum(x.size for x in jax.tree.leaves(sampler._one_path.shapes))
            check_memory(16 * job.total * size, "The draws", "Ask for fewer.")
            results = job.map("Bags", _simulate, sampler, None, sampler._paths(job).batch_size)
        results = jax.tree.map(by_draw, results)
        self._check(results, job)
        data, leaves = self.data, jax.tree.leaves(self.data)
        named = data if isinstance(data, dict) else {f"data_{i}": x for i, x in enumerate(leaves)}
        steps = {"step": recorded_steps(self.horizon)} if self.request.record_paths else {}
        return Draws(
            {**results["estimate"], **results["functionals"]},
            results["stats"],
            observed_data={name: np.asarray(column) for name, column in named.items()},
            plates={name: dict(enumerate(dims)) for name, dims in self.plan.dims.items()},
            attrs={"horizon": self.horizon, **_prior_attrs(results)},
            paths=results["paths"],
            coords={**self.plan.coords, **steps},
        )

    @property
    def horizon(self) -> int:
        horizon = self.request.horizon
        if horizon is None and not self.request.tail and defines(self.plan.engine, "tail"):
            raise DataError("`tail=False` stops at the horizon. Pass `horizon` too.")
        num_rows = len(self.units.of_row)
        return self.plan.engine.default_horizon(num_rows) if horizon is None else horizon

    @property
    def steps(self) -> tuple[int, float]:
        """How many steps are simulated one by one, and how many the tail stands for."""
        engine, request, single = self.plan.engine, self.request, self.horizon
        every_step = request.record_paths or (request.functionals and not request.tail)
        if engine.exact_steps is not None and not every_step:
            single = min(single, engine.exact_steps)
        return single, np.inf if request.tail and defines(engine, "tail") else self.horizon - single

    @cached_property
    def _init(self) -> Program | None:
        """Key and weights -> a first state, unless that is made in plain Python."""
        engine = self.plan.engine
        if engine.host_init:
            return None
        init = Program.trace(lambda k, w: engine.init(as_key(k), self.data, w), KEY, self._weights)
        check_memory(32 * init.size, f"The start of {type(engine).__name__}", "Use less data.")
        return init

    @property
    def _weights(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(self.units.of_row),), float_dtype())

    def _first_state(self, seed: Seed, bag: int, weights: Any = None) -> Any:
        if self.start is not None:
            return self.start
        key: Any = key_data(seed["init", bag].generator())
        weights = np.ones(self._weights.shape, float_dtype()) if weights is None else weights
        if self._init is not None:
            return run(self._init, key, weights, hot=True)
        data = jax.tree.map(np.asarray, self.data)
        return jax.tree.map(np.asarray, self.plan.engine.init(key, data, weights))

    @cached_property
    def _one_path(self) -> Program:
        """Traced on every run, so that an engine's attributes are never stale."""
        check_length(self.steps[0])
        first = self._first_state(Seed((0,)), 0) if self._init is None else self._init.shapes
        inputs = Inputs(KEY, jax.ShapeDtypeStruct(self.steps[:1], np.int32), self._weights)
        return Program.trace(self._path, (first, self._weights), inputs)

    def _paths(self, job: Job) -> Paths:
        graph, (single, rest) = self._one_path.graph, self.steps
        width = max(graph.avals[v].size for v in graph.descendants(graph.inputs[-3:]))
        reads_shares = graph.inputs[-1] in graph.ancestors(graph.outputs)
        return Paths(job, self.units, single, width, (rest or np.inf) if reads_shares else 0)

    def _path(self, start: Any, inputs: Inputs) -> dict[str, Any]:
        engine, request, data, rest = self.plan.engine, self.request, self.data, self.steps[1]
        (first, weights), (key, rows, shares) = start, inputs
        future = Future(weights.sum() + len(rows), rest, data, shares) if rest else None
        state, outcomes = path(engine, data, first, key, rows, future)
        estimate, finite = dict(engine.estimate(state)), None
        if not request.tail:
            finite, shares = (weights, rows, outcomes), weights.at[rows].add(1)
            shares /= shares.sum()
        rng_key = jax.random.split(jax.random.fold_in(as_key(key), len(rows) + 1))[1]
        population = EnginePopulation(self.call, rng_key, shares, finite, engine, data, state)
        functionals = apply_functionals(request.functionals, population, estimate)
        if not (estimate or functionals) or (request.record_paths and not estimate):
            raise DataError(
                f"{type(engine).__name__} has no parameters to report or record. Pass a "
                "`functional`, such as `mgp.functionals.mean()`, and no `record_paths`."
            )
        return {
            "estimate": estimate,
            "functionals": functionals,
            "stats": dict(engine.sample_stats(first)),
            "paths": record(engine, data, first, key, rows) if request.record_paths else {},
        }

    def _check(self, results: Mapping[str, Any], job: Job) -> None:
        engine = type(self.plan.engine).__name__

        def first_bags(bad: np.ndarray) -> list[int]:
            return np.unique(np.nonzero(bad)[0] // job.num_draws + job.indices.start)[:5].tolist()

        for name, draws in results["estimate"].items():
            if bad := first_bags(~np.isfinite(draws)):
                raise ModelError(
                    f"{engine} gave NaN or infinite draws of '{name}' in bags {bad}. A resample "
                    'may have too few distinct rows for it: use `weights="dirichlet"`.'
                )
        check_functionals(results["functionals"])
        if bad := first_bags(~results["stats"].get("converged", np.ones(1, bool))):
            warn(
                f"The start of {engine} had not settled in bags {bad}, so its draws may be "
                "off centre. `sample_stats` shows where."
            )


def _simulate(sampler: EngineSampler, job: Job, _: None) -> Callable[[list[int]], Any]:
    engine, bags = sampler.plan.engine, job.bags_of(sampler.units)
    with _precision(engine):
        paths, dtype = sampler._paths(job), float_dtype()

    def start(bag: int, weights: np.ndarray) -> Any:
        weights = weights.astype(dtype, copy=False)
        return sampler._first_state(job.seed, bag, weights), weights

    def advance(states: Any, inputs: Inputs) -> Any:
        return run(sampler._one_path, states, inputs, how=_by_bag_and_path, hot=True)

    def simulate(members: list[int]) -> Any:
        weights = {bag: bags.rows(bag) for bag in members}
        with _precision(engine):
            return paths.run(weights, list(map(start, members, weights.values())), advance)

    return simulate


def _prior_attrs(results: Mapping[str, Any]) -> dict[str, Any]:
    """For `tighten`, from an engine that reports how strong its prior is."""
    found = {k: np.median(x) for k, x in results["stats"].items() if k.startswith("prior_")}
    return found and {**found, "prior_site": ", ".join(results["estimate"])}


def _precision(engine: Engine) -> Any:
    return jax.enable_x64(engine.float64 or float_dtype() == np.float64)


def _count_rows(name: str, columns: list[np.ndarray]) -> int:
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
    return len(columns[0])


def _by_bag_and_path(program: Program, starts: Any, inputs: Inputs) -> Any:
    """Work that depends on the start alone is done once for all of a bag's paths."""
    if inputs.shares is None:  # the program does not read them
        inputs = inputs._replace(shares=inputs.key)
    return jax.vmap(jax.vmap(program, (None, 0)))(starts, inputs)
