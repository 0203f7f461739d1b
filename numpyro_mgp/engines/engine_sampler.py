"""An `Engine`, the library's or the user's, bound to its data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import jax
import numpy as np

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import KEY, Seed, as_key, key_data
from numpyro_mgp.compute.tracing import Program, run
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Args, Call, Kwargs, as_arrays
from numpyro_mgp.engines.engine_population import EnginePopulation
from numpyro_mgp.engines.paths import PathInputs, path, record
from numpyro_mgp.engines.protocol import Engine, Future, Plan, defines
from numpyro_mgp.engines.runner import (
    Footprint,
    Starter,
    check_length,
    first_bags,
    run_paths,
    scoped_precision,
)
from numpyro_mgp.engines.schedule import Schedule
from numpyro_mgp.errors import DataError, ModelError, check_memory, warn
from numpyro_mgp.functionals.features import Labelling, Labellings, with_labels
from numpyro_mgp.functionals.population import apply_functionals, check_functionals
from numpyro_mgp.jobs import Job
from numpyro_mgp.jobs.draws import Attrs, Draws
from numpyro_mgp.jobs.identity import split_programs
from numpyro_mgp.jobs.sampler import Identity, Request
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.design import Design
from numpyro_mgp.resampling.starvation import starved_column
from numpyro_mgp.resampling.units import Units, make_units

# The options that name or score a model's sites, and their values when they are not given.
MODEL_OPTIONS = {"log_likelihood": False, "data_sites": None, "global_sites": ()}


@dataclass(frozen=True)
class EngineSampler:
    plan: Plan
    request: Request
    schedule: Schedule
    call: Call
    given: Call  # before its data frames became matrices
    data: Tree
    units: Units
    # First states that are already made, by the job's seed and the bag.
    made: Mapping[tuple[Seed, int], Tree] = field(default_factory=dict)

    @classmethod
    def create(
        cls, engine: Engine, request: Request, args: Args, kwargs: Kwargs
    ) -> "EngineSampler":
        name = type(engine).__name__
        for option in MODEL_OPTIONS:
            if getattr(request, option):
                raise ModelError(f"{name} has no model, and so no sites. Leave out `{option}`.")
        given = Call(engine.prepare, args, kwargs)
        arguments = given.arguments
        call = Call(engine.prepare, tuple(map(as_arrays, args)), as_arrays(dict(kwargs)))
        with scoped_precision(engine.float64):
            data = jax.tree.map(np.asarray, engine.prepare(*call.args, **call.kwargs))
            num_rows = _count_rows(name, jax.tree.leaves(data))
            codes = (request.design or Design()).resolve(arguments)
            if codes.frequencies is not None and codes.frequencies is not False:
                rows, codes = codes.expanded(num_rows)
                take = partial(_take_rows, rows, num_rows)
                data, args, kwargs = jax.tree.map(take, (data, call.args, call.kwargs))
                given = call = Call(engine.prepare, args, kwargs)
                num_rows = len(rows)
            units = make_units(codes, np.ones(num_rows, bool))
            plan = engine.plan(data, arguments)
            tuned, horizon = plan.engine, plan.engine.default_horizon(num_rows)
            has_tail = defines(tuned, "tail")
            schedule = Schedule.settle(request, name, horizon, has_tail, tuned.exact_steps)
            return cls(plan, request, schedule, call, given, jax.device_put(data), units)

    def for_job(self, job: Job) -> "EngineSampler":
        """Make the first bag's start now, if only a real one shows the shapes to trace with."""
        bag = job.indices.start
        if not self.plan.engine.host_init or (job.seed, bag) in self.made:
            return self
        with scoped_precision(self.float64):
            state, _ = self._start(job, bag, job.bags_of(self.units)[bag])
        return replace(self, made={(job.seed, bag): state})

    @property
    def name(self) -> str:
        return type(self.plan.engine).__name__

    @property
    def float64(self) -> bool:
        return self.plan.engine.float64

    @property
    def sizes(self) -> Attrs:
        covariates = self.plan.covariates
        return {
            **self.units.attrs,
            "num_outcomes": len(self.units.of_row),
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
        engine = self.plan.engine
        with scoped_precision(self.float64):
            program = self._one_path
            code, arrays = split_programs(program, *filter(None, [self._init]))
        # Plain Python cannot be traced, so it is known by its options and its bytecode.
        options = (vars(engine), getattr(engine.init, "__code__", None)) if engine.host_init else ()
        model = self.name, code, jax.tree.structure(program.shapes)
        return Identity(model, (self.data, arrays), options)

    def sample(self, job: Job) -> Draws:
        sampler = self.for_job(job)
        results, _ = run_paths(sampler, job)
        check_functionals(results["functionals"], sampler.labels)
        if bags := first_bags(job, ~results["stats"].get("converged", np.ones(1, bool))):
            warn(
                f"The start of {self.name} had not converged in bags {bags}, so its draws may "
                "be off centre. `sample_stats` shows where."
            )
        return replace(
            sampler._labelled({**results["estimate"], **results["functionals"]}),
            sample_stats=results["stats"],
            attrs={"horizon": self.schedule.horizon, **_prior_attrs(results)},
            paths=results["paths"],
        )

    @property
    def outline(self) -> Draws:
        with scoped_precision(self.float64):
            shapes = self._one_path.shapes
        posterior, labels = {**shapes["estimate"], **shapes["functionals"]}, self._labelled({})
        return Draws.outline(posterior, labels.observed_data, labels.plates, labels.coords)

    def _labelled(self, posterior: Mapping[str, np.ndarray]) -> Draws:
        data, leaves = self.data, jax.tree.leaves(self.data)
        named = data if isinstance(data, dict) else {f"data_{i}": x for i, x in enumerate(leaves)}
        draws = Draws(
            posterior,
            observed_data={name: np.asarray(column) for name, column in named.items()},
            plates={name: dict(enumerate(dims)) for name, dims in self.plan.dims.items()},
            coords={**self.plan.coords, **self.schedule.coords},
        )
        return with_labels(draws, self.labels)

    @property
    def footprint(self) -> Footprint:
        program = self._one_path
        graph = program.graph
        return Footprint(
            max(graph.avals[v].size for v in graph.descendants(graph.inputs[-3:])),
            sum(x.size for x in jax.tree.leaves(program.shapes)),
            reads_shares=graph.inputs[-1] in graph.ancestors(graph.outputs),
        )

    def starter(self, job: Job, context: Tree) -> Starter:
        return lambda counts: ([self._start(job, *item) for item in counts.items()], {})

    def advance(self, states: Tree, inputs: PathInputs, room: int) -> dict[str, Tree]:
        return run(self._one_path, states, inputs, how=_by_bag_and_path, hot=True)

    def not_finite(self, estimate: Mapping[str, np.ndarray]) -> str:
        name = next(name for name, draws in estimate.items() if not np.isfinite(draws).all())
        return (
            f"{self.name} could not estimate '{name}'. If a resample has too few distinct "
            'rows for it, use `weights="dirichlet"`.'
        )

    @cached_property
    def _init(self) -> Program | None:
        """Key and weights -> a first state, unless that is made in plain Python."""
        engine = self.plan.engine
        if engine.host_init:
            return None
        init = Program.trace(lambda k, w: engine.init(as_key(k), self.data, w), KEY, self._weights)
        check_memory(32 * init.size, f"The start of {self.name}", "Use less data.")
        return init

    @property
    def _weights(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(self.units.of_row),), float_dtype())

    def _start(self, job: Job, bag: int, counts: np.ndarray) -> tuple[Tree, np.ndarray]:
        """A bag's first state, and its rows' weights."""
        weights: Tree = self.units.to_rows(counts).astype(float_dtype(), copy=False)
        key: Tree = key_data(job.seed["init", bag].generator())
        if (job.seed, bag) in self.made:
            return self.made[job.seed, bag], weights
        if self._init is not None:
            return run(self._init, key, weights, hot=True), weights
        data = jax.tree.map(np.asarray, self.data)
        return jax.tree.map(np.asarray, self.plan.engine.init(key, data, weights)), weights

    @property
    def labels(self) -> Mapping[str, Labelling]:
        """Those of the functionals' values."""
        with scoped_precision(self.float64):
            return self._labelled_path.shapes[1].by_name

    @cached_property
    def _one_path(self) -> Program:
        return self._labelled_path.select(lambda outputs: outputs[0])

    @cached_property
    def _labelled_path(self) -> Program:
        """Traced on every run, so that an engine's attributes are never stale."""
        check_length(self.schedule)
        if self._init is None:
            (first,) = (self.made or self.for_job(Job(Seed((0,)), None, 1)).made).values()
        else:
            first = self._init.shapes
        rows = jax.ShapeDtypeStruct((self.schedule.single,), np.int32)
        inputs = PathInputs(KEY, rows, self._weights)
        return Program.trace(self._path, (first, self._weights), inputs)

    def _path(self, start: Tree, inputs: PathInputs) -> tuple[dict[str, Tree], Labellings]:
        engine, request, data, rest = self.plan.engine, self.request, self.data, self.schedule.rest
        (first, weights), (key, rows, shares) = start, inputs
        future = Future(weights.sum() + len(rows), rest, data, shares) if rest else None
        state, outcomes = path(engine, data, first, key, rows, future)
        estimate, finite = dict(engine.estimate(state)), None
        if not request.tail:
            finite, shares = (weights, rows, outcomes), weights.at[rows].add(1)
            shares /= shares.sum()
        rng_key = jax.random.split(jax.random.fold_in(as_key(key), len(rows) + 1))[1]
        population = EnginePopulation(
            *(self.call, rng_key, shares, finite, engine, data, state),
            _sampling_weights=weights / weights.sum() if request.design else shares,
            _given=self.given,
        )
        functionals, labels = apply_functionals(request.functionals, population, estimate)
        if not (estimate or functionals) or (request.record_paths and not estimate):
            raise DataError(
                f"{self.name} has no parameters to report or record. Pass a "
                "`functional`, such as `mgp.functionals.mean()`, and no `record_paths`."
            )
        return {
            "estimate": estimate,
            "functionals": functionals,
            "stats": dict(engine.sample_stats(first)),
            "paths": record(engine, data, first, key, rows) if request.record_paths else {},
        }, labels


def _prior_attrs(results: Mapping[str, Tree]) -> Attrs:
    """For `tighten`, from an engine that reports how strong its prior is."""
    found = {k: np.median(x) for k, x in results["stats"].items() if k.startswith("prior_")}
    return found and {**found, "prior_site": ", ".join(results["estimate"])}


def _take_rows(rows: np.ndarray, length: int, value: Tree) -> Tree:
    return value[rows] if np.shape(value)[:1] == (length,) else value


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


def _by_bag_and_path(program: Program, starts: Tree, inputs: PathInputs) -> Tree:
    """Work that depends on the start alone is done once for all of a bag's paths."""
    if inputs.shares is None:  # the program does not read them
        inputs = inputs._replace(shares=inputs.key)
    return jax.vmap(jax.vmap(program, (None, 0)))(starts, inputs)
