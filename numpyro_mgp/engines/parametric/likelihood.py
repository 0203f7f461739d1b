"""The likelihood row by row: simulation, scores and expected information."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.flatten_util import ravel_pytree

from numpyro_mgp.compute.precision import PrecisionError
from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import KEY, as_key
from numpyro_mgp.compute.tracing import Program, run, splits_by_row, take_row
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.engines.parametric.cells import cell, parameters, splittable
from numpyro_mgp.errors import ModelError
from numpyro_mgp.model import families
from numpyro_mgp.model.sites import Site, constrain, read_site, trace_model, uncensored
from numpyro_mgp.model.traced import TracedModel
from numpyro_mgp.structure.owners import Structure
from numpyro_mgp.structure.rows import RowSite
from numpyro_mgp.structure.simulable import check_simulable, rows_first

BATCH = 16  # outcomes in one round of simulated information

_BLOCK_VALUES, _MIN_BLOCKS = 2**15, 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SiteLikelihood:
    """One data site, as a table of cells: one row of them for each row of data.

    A cell is the distribution of one outcome. Its *free* parameters are those that
    depend on the position and enter the density.
    """

    table: Program  # position -> parameters by (row, cell), and which cells count
    draw: Program  # key, parameters -> outcome
    score: Program  # parameters, outcome -> gradient by the free parameters
    moments: Program  # key, parameters -> mean and second moment of the score
    free: tuple[str, ...] = field(metadata={"static": True})
    simulated: bool = field(metadata={"static": True})
    rows: RowSite = field(metadata={"static": True})

    @property
    def block_length(self) -> int:
        """The rows to take at a time, so that their Jacobian stays in the cache."""
        num_parameters = self.table.graph.avals[self.table.graph.inputs[0]].size
        size = max(_BLOCK_VALUES // (num_parameters * self.row_values), 2 * num_parameters)
        length = self.rows.length
        return size if _MIN_BLOCKS * size < length and splits_by_row(self.table) else length

    @property
    def block_values(self) -> int:
        """The free parameters of all the cells in a block."""
        return self.block_length * self.row_values

    @property
    def row_values(self) -> int:
        return self.table.shapes[1].shape[1] * self.score.shapes.size

    def cells(self, position: jax.Array, row: jax.Array | None = None) -> Tree:
        """The parameters and the mask of one row's cells, or of every row's."""
        if row is None:
            return self.table(position)
        index = row - self.rows.offset
        values, mask = take_row(self.table, jnp.clip(index, 0, self.rows.length - 1), position)
        return values, mask & (index >= 0) & (index < self.rows.length)

    def linearise(self, position: jax.Array, directions: jax.Array, row: Tree = None) -> Tree:
        """``cells``, and derivatives by (column of directions, free parameter, *cell)."""

        def free(position: jax.Array) -> Tree:
            values, mask = self.cells(position, row)
            flat = [values[name].reshape(*mask.shape, -1) for name in self.free]
            return jnp.concatenate([jnp.moveaxis(x, -1, 0) for x in flat]), (values, mask)

        def along(direction: jax.Array) -> Tree:
            return jax.jvp(free, (position,), (direction,), has_aux=True)[1:]

        jacobian, (values, mask) = jax.vmap(along, 1, (0, None))(directions)
        return values, mask, jacobian

    def information(self, rng_key: jax.Array, values: Tree, rounds: Tree) -> Tree:
        """The score's mean, which is zero but for noise, and its covariance in one cell."""
        if not self.simulated:
            return self.moments(jax.random.key_data(rng_key), values)

        def add(i: jax.Array, totals: Tree) -> Tree:
            key = jax.random.key_data(jax.random.fold_in(rng_key, i))
            return jax.tree.map(lambda t, x: t + x / rounds, totals, self.moments(key, values))

        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), self.moments.shapes)
        mean, second = lax.fori_loop(0, rounds, add, zeros)
        count = rounds * BATCH
        return mean, (second - jnp.outer(mean, mean)) * count / (count - 1)


def data_sites_at(model: TracedModel, names: Iterable[str], position: jax.Array) -> dict[str, Site]:
    """As future rows have them: neither censored nor weighted."""
    trace = trace_model(model.call, constrain(model.unravel(position)))
    return {name: uncensored(read_site(trace[name]))._replace(scale=None) for name in names}


def read_outcomes(structure: Structure, remedy: str) -> dict[str, SiteLikelihood]:
    model, rows = structure.probe.model, structure.rows.sites
    check_simulable(structure, remedy, as_observed=False)
    templates: dict[str, dist.Distribution] = {}

    def tables(position: jax.Array) -> Tree:
        result = {}
        for name, site in data_sites_at(model, rows, position).items():
            templates[name] = base = splittable(site.base)

            def arrange(array: Tree, site: Site = site, at: RowSite = rows[name]) -> Tree:
                own = array.shape[len(site.shape) :]
                return rows_first(array, at).reshape(at.length, -1, *own)

            values = jax.tree.map(arrange, parameters(base, site.shape))
            observed = jnp.broadcast_to(site.value, site.shape + site.base.event_shape)
            result[name] = values, *map(arrange, (model.mask(name), observed, site.log_prob()))
        return result

    for name in rows:
        if any(bound is None for bound in model.known["bounds"][name]):
            raise ModelError(
                f"The support of site '{name}' depends on the parameters, so its score "
                f"has no mean of zero and resampling would drift. {remedy}"
            )
    outcomes = {}
    try:
        program = model.trace(tables)
        for name in rows:
            table = program.select(itemgetter(name))
            outcomes[name] = _outcome(table, templates[name], rows[name])
            if outcomes[name].simulated:
                _check_cells(table, templates[name], structure.probe.position)
    except PrecisionError:
        raise
    except Exception as error:  # a distribution's own code, which may even need another package
        raise ModelError(
            f"The distribution of site '{name}' cannot be simulated one row at a time "
            f"({type(error).__name__}: {str(error).partition(chr(10))[0]}). {remedy}"
        ) from error
    return {name: outcome for name, outcome in outcomes.items() if outcome.free}


def _outcome(program: Program, template: dist.Distribution, rows: RowSite) -> SiteLikelihood:
    def one(aval: Tree) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(aval.shape[2:], aval.dtype)

    build = partial(cell, template)
    values = jax.tree.map(one, program.shapes[0])
    draw = Program.trace(lambda key, v: families.sample(build(v), as_key(key)), KEY, values)
    density = Program.trace(lambda v, y: build(v).log_prob(y), values, draw.shapes)
    used = density.graph.ancestors(density.graph.outputs)
    varying = program.select(lambda table: table[0]).constants
    free = tuple(
        name
        for name, variable in zip(values, density.graph.inputs, strict=False)
        if variable in used and varying[name] is None
    )

    def score(values: Tree, outcome: jax.Array) -> jax.Array:
        def log_prob(part: Tree) -> jax.Array:
            return build(values | dict(zip(free, part, strict=True))).log_prob(outcome)

        return ravel_pytree(jax.grad(log_prob)([values[name] for name in free]))[0]

    return SiteLikelihood(
        program.select(lambda table: table[:2]),
        draw,
        Program.trace(score, values, draw.shapes),
        Program.trace(partial(_moments, build, score, free), KEY, values),
        free,
        not (families.has_nodes(template) or type(template) in families.MULTINOMIALS),
        rows,
    )


def _moments(
    build: Callable[..., Tree],
    score: Callable[..., Tree],
    free: tuple[str, ...],
    key: jax.Array,
    values: Mapping[str, Tree],
) -> tuple[jax.Array, jax.Array]:
    d = build(values)
    if type(d) in families.INFORMATION:
        entries = families.INFORMATION[type(d)](d)
        matrix = [[entries.get((min(a, b), max(a, b)), 0.0) for b in free] for a in free]
        return jnp.zeros(len(free)), jnp.array(matrix)
    if type(d) in families.MULTINOMIALS:
        return families.multinomial_moments(d)
    if families.has_nodes(d):
        outcomes, weights = families.nodes(d, jnp.array(0.5))
    else:
        outcomes, weights = (families.sample(d, as_key(key), (BATCH,)), jnp.full(BATCH, 1 / BATCH))
    scores = jax.vmap(partial(score, values))(outcomes)
    # Weighting first keeps the huge scores of far nodes from overflowing.
    roots = jnp.sqrt(weights)[:, None]
    scaled = jnp.where(jnp.isfinite(scores), scores * roots, 0)
    mean = jnp.sum(scaled * roots, 0)
    if families.has_nodes(d):  # the mean is exactly zero, or is off a simplex
        scaled -= mean * roots
    return mean, jnp.sum(scaled[:, :, None] * scaled[:, None, :], 0)


def _check_cells(table: Program, template: dist.Distribution, position: np.ndarray) -> None:
    """An unfamiliar distribution, once taken apart, must still give the same density."""

    def agrees(position: jax.Array) -> jax.Array:
        values, mask, observed, terms = table(position)
        rebuilt = jax.vmap(jax.vmap(lambda v, y: cell(template, v).log_prob(y)))
        return jnp.all(~mask | jnp.isclose(rebuilt(values, observed), terms, 1e-3, 1e-3))

    position = position.astype(float_dtype())
    if not run(Program.trace(agrees, position), position):
        raise ValueError("its parameters do not split by row")
