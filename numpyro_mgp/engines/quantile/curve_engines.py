"""The engines for quantiles and for quantile regression."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import lax
from numpy.typing import ArrayLike

from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data import tables
from numpyro_mgp.data.call import Argument, Kwargs, as_arrays
from numpyro_mgp.engines.protocol import Engine, Future, Plan, spaced_levels
from numpyro_mgp.engines.quantile.curves import GRID, RATE, at_levels, innovation, remainder
from numpyro_mgp.engines.quantile.recursion import MAX_NOISE, Recursion
from numpyro_mgp.engines.quantile.whitening import STARTS, Scaling, starting_curve, whiten
from numpyro_mgp.errors import DataError, check_count, check_memory, check_positive

_TUNING_ORDERINGS = 8


class CurveState(NamedTuple):
    curve: Tree
    num_seen: Tree
    bandwidth: Tree
    units: Scaling
    stats: dict[str, Tree]


@dataclass(frozen=True, eq=False)
class _QuantileEngine(Engine):
    levels: float | Sequence[float]
    _: KW_ONLY
    start: str = "quantiles"
    num_permutations: int | None = None
    bandwidth: float | None = None
    exact_steps: int | None = 100
    frozen_tail: bool = False

    float64 = True
    host_init = True

    def __post_init__(self) -> None:
        levels = tables.numbers("levels", self.levels)
        inside = (np.abs(levels - 0.5) <= 0.495 + 1e-9).all()
        if levels.ndim > 1 or not inside or not 0 < len(np.unique(levels)) == levels.size:
            raise DataError(f"`levels` is {self.levels}. Pass distinct levels in [0.005, 0.995].")
        if self.start not in STARTS:
            raise DataError(f"`start` is {self.start!r}. Pass one of {STARTS}.")
        for name, minimum in (("num_permutations", 1), ("exact_steps", 0)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), minimum)
        if self.bandwidth is not None:
            check_positive("bandwidth", self.bandwidth, below=1)

    @property
    def _levels(self) -> np.ndarray:
        return np.atleast_1d(np.asarray(self.levels, float))

    def _tuned(self, data: Tree) -> "_QuantileEngine":
        """Choose the bandwidth once. Duplicates in a bag would reward too narrow a one."""
        check_memory(8 * len(GRID) * len(data["y"]), "The fit", "Use a sample of the rows.")
        if self.bandwidth is not None or self.num_permutations is not None:
            return self
        recursion = self._recursion(data, np.ones(len(data["y"])))[1]
        # The orderings are a fixed design on the sorted rows, so no key moves the choice.
        rows = recursion.stratified(np.random.default_rng(0), _TUNING_ORDERINGS)
        return replace(self, bandwidth=recursion.tune(rows)[0])

    def _recursion(self, data: Tree, weights: np.ndarray) -> tuple[Scaling, Recursion]:
        try:
            units, whitened = whiten(_covariates(data), data["y"], weights)
        except np.linalg.LinAlgError as error:
            raise DataError(
                "A resample has too few distinct rows to fit every column of `X`. Use "
                '`weights="dirichlet"`, which keeps every row in every bag.'
            ) from error
        start = starting_curve(self.start, units, whitened)
        return units, Recursion(whitened, start, crude=self.start != "quantiles")

    def init(self, rng_key: Tree, data: Tree, weights: Tree) -> CurveState:
        rng, (units, recursion) = np.random.default_rng(rng_key), self._recursion(data, weights)
        bandwidth, count, stats = self.bandwidth, weights.sum(), {}
        if self.num_permutations is None:
            assert bandwidth is not None
            levels, columns = self._levels, units.to_columns
            directions = columns / np.linalg.norm(columns, axis=1, keepdims=True)
            sd = RATE * np.sqrt(levels * (1 - levels) / count)
            curve, used, noise = recursion.average(
                rng, bandwidth, lambda curve: directions @ at_levels(curve, levels) / sd
            )
            stats = {
                "num_permutations": used,
                "order_noise": noise,
                "converged": noise <= MAX_NOISE,
            }
        else:
            rows = recursion.independent(rng, self.num_permutations)
            if bandwidth is None:
                bandwidth, curve = recursion.tune(rows)
            else:
                curve = recursion.run(rows, bandwidth)[0].mean(0)
        return CurveState(curve, count, bandwidth, units, {"bandwidth": bandwidth, **stats})

    def _coefficients(self, state: CurveState, curve: jax.Array) -> jax.Array:
        """A curve in the outcome's units, for whitened covariates."""
        return state.units.line[:, None] + state.units.scale * curve

    def expected(self, state: CurveState, row: Tree) -> jax.Array:
        mean = state.curve @ (1 + 0.5 * np.isin(GRID, GRID[[0, -1]])) / (len(GRID) + 1)
        return state.units.whiten(_covariates(row)) @ self._coefficients(state, mean[:, None])[:, 0]

    def _outcomes(self, state: CurveState, row: Tree, levels: jax.Array) -> jax.Array:
        """A curve's value at a uniform level has the law of the sorted curve's."""
        coefficients = self._coefficients(state, at_levels(state.curve, levels))
        return state.units.whiten(_covariates(row)) @ coefficients

    def draw(self, rng_key: jax.Array, state: CurveState, row: Tree) -> dict[str, jax.Array]:
        level = jax.random.uniform(rng_key, (1,), np.float32, 1e-6, 1 - 1e-6)
        return {"y": self._outcomes(state, row, level)[0], "level": level[0]}

    def replicate(self, rng_key: jax.Array, state: CurveState, data: Tree) -> jax.Array:
        levels = spaced_levels(rng_key, len(data["y"]))
        return jax.vmap(self._outcomes, (None, 0, 1), 1)(state, data, levels)

    def update(self, state: CurveState, row: Tree, outcome: Tree) -> CurveState:
        step, x = state.num_seen + 1, state.units.whiten(_covariates(row))
        move = innovation(lax.erf_inv(2 * outcome["level"] - 1), state.bandwidth, step)
        gain = (RATE / (step + 1) * x).astype(np.float32)
        return state._replace(curve=state.curve + gain[:, None] * move, num_seen=step)

    def tail(self, rng_key: jax.Array, state: CurveState, future: Future) -> CurveState:
        (curve, _, bandwidth, units, _), seen = state, future.num_seen
        move = remainder(rng_key, len(curve), bandwidth, seen, future.num_steps, self.frozen_tail)
        if len(curve) > 1:
            Z = units.whiten(future.data["X"])
            # A path can give a rare level no share at all.
            gram = Z.T * future.shares @ Z + 1e-9 * jnp.eye(len(curve))
            move = jnp.linalg.cholesky(gram).astype(np.float32) @ move
        return state._replace(curve=curve + move, num_seen=seen + future.num_steps)

    def sample_stats(self, state: CurveState) -> dict[str, jax.Array]:
        return state.stats


@dataclass(frozen=True, eq=False)
class Quantile(_QuantileEngine):
    """Quantiles of one outcome, with no model for its law. ``run`` takes ``y``.

    The posterior's variable is ``Q``, by level.

    Args:
        levels: which quantiles to report, from 0.005 to 0.995.
        start: the curve that the fit starts from: the sample's "quantiles", or a line
            through its "quartiles" or its "range".
        num_permutations: tune and fit every bag on this many orderings. By default the
            full data tune, and orderings are added until their noise is negligible.
        bandwidth: the copula's constant c, between 0 and 1; by default it is tuned.
        exact_steps: the most steps to simulate one by one, or None for all of them. The
            rest come from their Gaussian-process limit, as all do with 0.
        frozen_tail: hold the copula's correlation fixed in that limit.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> method = mgp.MGP(Quantile([0.1, 0.5], bandwidth=0.5, exact_steps=0), num_samples=100)
        >>> fit = method.run(jax.random.key(0), np.linspace(0, 10, 200))
        >>> fit.posterior["Q"].mean(["chain", "draw"]).values.round().tolist()
        [1.0, 5.0]
    """

    def prepare(self, y: Argument) -> dict[str, np.ndarray]:
        return {"y": tables.outcome(y)}

    def plan(self, data: Tree, arguments: Kwargs) -> Plan:
        if not np.ptp(data["y"]):
            raise DataError("`y` is constant, so it has no quantile curve to fit. Check it.")
        return Plan(self._tuned(data), None, {"Q": ["level"]}, {"level": self._levels})

    def estimate(self, state: CurveState) -> dict[str, jax.Array]:
        curve = at_levels(jnp.sort(state.curve, stable=False), self._levels)
        return {"Q": self._coefficients(state, curve)[0]}


@dataclass(frozen=True, eq=False)
class QuantileRegression(_QuantileEngine):
    """Linear quantile regression at all levels at once. ``run`` takes ``X, y``.

    The engine adds the intercept, and answers in the data's units. The posterior's variable
    is ``beta``, by level and coefficient, with the intercept first.

    Args:
        levels: which quantiles to report, from 0.005 to 0.995.
        start: the curve that the fit starts from: the sample's "quantiles", or a line
            through its "quartiles" or its "range".
        num_permutations: tune and fit every bag on this many orderings. By default the
            full data tune, and orderings are added until their noise is negligible.
        bandwidth: the copula's constant c, between 0 and 1; by default it is tuned.
        exact_steps: the most steps to simulate one by one, or None for all of them. The
            rest come from their Gaussian-process limit, as all do with 0.
        frozen_tail: hold the copula's correlation fixed in that limit.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=200)
        >>> engine = QuantileRegression(0.5, bandwidth=0.5, exact_steps=0)
        >>> method = mgp.MGP(engine, num_samples=100)
        >>> fit = method.run(jax.random.key(0), x, 1 + 2 * x + rng.normal(size=200))
        >>> fit.posterior["beta"].mean(["chain", "draw"]).values.round().tolist()
        [[1.0, 2.0]]
        >>> engine.predict(fit, [0.0, 1.0]).dims
        ('chain', 'draw', 'row', 'level')
    """

    def prepare(self, X: Argument, y: Argument) -> dict[str, np.ndarray]:
        return tables.regression(X, y)

    def plan(self, data: Tree, arguments: Kwargs) -> Plan:
        X = data["X"]
        names = tables.column_names(arguments["X"]) or [f"x{j}" for j in range(X.shape[1])]
        _check_independent(np.column_stack([X, data["y"]]), names)
        coords: dict[str, ArrayLike] = {"level": self._levels, "coefficient": ["intercept", *names]}
        design = np.column_stack([np.ones(len(X)), X - np.median(X, 0)])
        return Plan(self._tuned(data), design, {"beta": ["level", "coefficient"]}, coords)

    def estimate(self, state: CurveState) -> dict[str, jax.Array]:
        whitened = self._coefficients(state, at_levels(state.curve, self._levels))
        return {"beta": (state.units.to_columns @ whitened).T}

    @staticmethod
    def predict(fit: Tree, X: Argument) -> xr.DataArray:
        """A fit's quantiles at new rows, by (chain, draw, row, level).

        Each draw's are sorted, so they never cross, as straight lines somewhere must.

        Args:
            fit: of this engine, bagged or not.
            X: the new rows, with the fit's columns and no intercept.
        """
        beta = fit["posterior"]["beta"].sortby("level")
        names, given = beta["coefficient"].values[1:].tolist(), tables.column_names(X)
        unnamed = names == [f"x{j}" for j in range(len(names))]
        rows = tables.design(as_arrays(X))
        if given and set(names) <= set(given):
            rows = rows[:, [given.index(name) for name in names]]
        elif rows.shape[1] != len(names) or (given and not unnamed):
            raise DataError(
                f"`X` has columns {given or rows.shape[1]}, but the fit has {names}. "
                "Pass those columns, without an intercept."
            )
        check_memory(16 * beta[..., 0].size * len(rows), "The quantiles", "Pass fewer rows.")
        values = np.insert(rows, 0, 1, 1) @ beta.values.swapaxes(-1, -2)
        coords = {dim: beta[dim].values for dim in ("chain", "draw", "level")}
        return xr.DataArray(np.sort(values), coords, ("chain", "draw", "row", "level"), "Q")


def _covariates(data: Tree) -> Tree:
    return data["X"] if "X" in data else np.zeros((*data["y"].shape, 0))


def _check_independent(table: np.ndarray, names: list[str]) -> None:
    """Refuse a column, or the outcome after them, that the ones before it determine."""
    if len(table) <= table.shape[1]:
        raise DataError(
            f"`X` has {len(table)} rows for {table.shape[1]} coefficients. Pass more rows "
            "than coefficients, or use `SparseRegression`."
        )
    centred = (table - table.mean(0)) * (np.ptp(table, 0) > 0)
    left = np.abs(np.diag(np.linalg.qr(centred, mode="r")))
    redundant = left <= 1e-6 * np.linalg.norm(centred, axis=0)
    if redundant[:-1].any():
        raise DataError(
            f"Column '{names[redundant.argmax()]}' of `X` is constant or a combination of the "
            "columns before it. Remove it; the engine adds the intercept itself."
        )
    if redundant[-1]:
        raise DataError("`X` predicts `y` exactly, so there are no quantiles to fit. Check `y`.")
