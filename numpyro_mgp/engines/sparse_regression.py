"""Linear regression with a shrinkage prior, for p up to and beyond n."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from numpyro_mgp.compute.seeds import as_key
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data import tables
from numpyro_mgp.data.call import Argument, Kwargs
from numpyro_mgp.engines.parametric.score_steps import ScoreState, rank_one
from numpyro_mgp.engines.priors import Ridge, SpikeSlab
from numpyro_mgp.engines.protocol import Engine, Future, Plan, spaced_normals
from numpyro_mgp.errors import DataError, check_positive
from numpyro_mgp.model import families

_MAX_ITERATIONS = 2000
_TOLERANCE = 1e-8  # for the squared length of an EM step, in conditional posterior SDs


class SparseState(NamedTuple):
    beta: jax.Array
    root: jax.Array  # root @ root.T is the covariance Σ
    key: jax.Array  # for the future covariates that a start's paths share
    iterations: jax.Array
    converged: jax.Array


@dataclass(frozen=True)
class SparseRegression(Engine):
    """Score steps from the posterior mode of y = X β + noise. ``run`` takes ``X, y``.

    No intercept is added, and nothing is standardised. The posterior's variable is ``beta``,
    and ``sample_stats`` has each start's ``em_steps`` and whether it ``converged``.

    Args:
        prior: `Ridge` or `SpikeSlab`.
        df: the degrees of freedom of Student-t noise, or None for Normal noise.
        noise_scale: the noise's scale, which is taken as known.
        future_scale: draw future covariates from N(0, future_scale² I), as Wang, Fong
            and Frazier do, and not from the observed rows.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> X = np.random.default_rng(0).normal(size=(100, 2))
        >>> method = mgp.MGP(SparseRegression(Ridge(10.0)), num_samples=200)
        >>> fit = method.run(jax.random.key(0), X, X @ [3.0, -1.0])
        >>> fit.posterior["beta"].mean(["chain", "draw"]).values.round().tolist()
        [3.0, -1.0]
    """

    prior: Ridge | SpikeSlab
    df: float | None = None
    noise_scale: float = 1.0
    _: KW_ONLY
    future_scale: float | None = None

    float64 = True

    def __post_init__(self) -> None:
        if not isinstance(self.prior, Ridge | SpikeSlab):
            raise DataError(f"`prior` is {self.prior!r}. Pass `Ridge(...)` or `SpikeSlab(...)`.")
        check_positive("noise_scale", self.noise_scale)
        for name in ("df", "future_scale"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))

    @property
    def exact_steps(self) -> int | None:  # type: ignore[override]
        return 0 if self.df is None else None

    def default_horizon(self, num_rows: int) -> int:
        return 20  # scores are bounded and symmetric, so their sum is soon Gaussian

    def prepare(self, X: Argument, y: Argument) -> dict[str, np.ndarray]:
        return tables.regression(X, y)

    def plan(self, data: Tree, arguments: Kwargs) -> Plan:
        names = tables.column_names(arguments["X"])
        coords = {"coefficient": names} if names else {}
        # A spike leaves few coefficients free, and there the ordinary bootstrap covers better.
        dense = data["X"] if isinstance(self.prior, Ridge) else None
        return Plan(self, dense, {"beta": ["coefficient"], "X": ["row", "coefficient"]}, coords)

    def init(self, rng_key: jax.Array, data: Tree, weights: jax.Array) -> SparseState:
        scale = jnp.sqrt(weights) / self.noise_scale
        X, y = data["X"] * scale[:, None], data["y"] * scale
        gram = X.T @ X
        beta, iterations = self._mode(X, y, weights, gram)

        def factor(curvature: jax.Array) -> jax.Array:
            return jnp.linalg.cholesky(self._information * gram + jnp.diag(curvature))

        # Between spike and slab the curvature is negative; EM's own is always positive.
        lower = factor(self.prior.curvature(beta))
        safe = self.prior.precision(beta, jnp.asarray(self.prior.ladder[-1]))
        lower = lax.cond(jnp.isfinite(lower).all(), lambda: lower, lambda: factor(safe))
        root = solve_triangular(lower, jnp.eye(len(beta)), lower=True).T
        converged = iterations[-1] < _MAX_ITERATIONS
        return SparseState(beta, root, jax.random.key_data(rng_key), iterations.sum(), converged)

    def _mode(self, X: jax.Array, y: jax.Array, weights: jax.Array, gram: jax.Array) -> Tree:
        """EM down the prior's ladder. Rows come scaled by the roots of their weights."""
        (n, p), df = X.shape, self.df

        def solve(trust: Tree, precision: jax.Array) -> jax.Array:
            Z, z = (X, y) if trust is None else (X * trust[:, None], y * trust)
            if p > 1.5 * n:  # Woodbury's identity leaves an n × n system
                return _solve((Z / precision) @ Z.T + jnp.eye(n), z) @ Z / precision
            return _solve((gram if trust is None else Z.T @ Z) + jnp.diag(precision), z @ Z)

        def climb(beta: jax.Array, rung: jax.Array) -> Tree:
            def step(carry: Tree) -> Tree:
                beta, _, count = carry
                precision, trust = self.prior.precision(beta, rung), None
                if df is not None:
                    squares = (y - X @ beta) ** 2 / jnp.where(weights > 0, weights, 1)
                    trust = jnp.sqrt((df + 1) / (df + squares))
                new = solve(trust, precision)
                return new, (new - beta) ** 2 @ (jnp.diag(gram) + precision), count + 1

            beta, _, count = lax.while_loop(
                lambda c: (c[1] > _TOLERANCE) & (c[2] < _MAX_ITERATIONS), step, (beta, jnp.inf, 0)
            )
            return beta, count

        ladder, beta = self.prior.ladder, jnp.zeros(p)
        if isinstance(self.prior, Ridge):
            beta = solve(None, self.prior.curvature(beta))
            if df is None:
                return beta, jnp.ones(1, int)
        return lax.scan(climb, beta, jnp.asarray(ladder))

    @property
    def _information(self) -> float:
        return 1.0 if self.df is None else (self.df + 1) / (self.df + 3)

    def expected(self, state: SparseState, row: Tree) -> jax.Array:
        return row["X"] @ state.beta + (np.nan if self.df is not None and self.df <= 1 else 0)

    def draw(self, rng_key: jax.Array, state: SparseState, row: Tree) -> jax.Array:
        if self.df is None:
            noise = jax.random.normal(rng_key)
        else:
            noise = families.sample(dist.StudentT(self.df), rng_key)
        return row["X"] @ state.beta + self.noise_scale * noise

    def replicate(self, rng_key: jax.Array, state: SparseState, data: Tree) -> jax.Array:
        if self.df is not None:
            return super().replicate(rng_key, state, data)
        return data["X"] @ state.beta + self.noise_scale * spaced_normals(rng_key, len(data["y"]))

    def update(self, state: SparseState, row: Tree, outcome: jax.Array) -> SparseState:
        x, error = row["X"], (outcome - row["X"] @ state.beta) / self.noise_scale
        if self.future_scale is not None:
            key, own = jax.random.split(as_key(state.key))
            x = self.future_scale * jax.random.normal(own, x.shape)
            state = state._replace(key=jax.random.key_data(key))
        score = error if self.df is None else (self.df + 1) * error / (self.df + error**2)
        root = self._information**0.5
        piece = x * root / self.noise_scale, score / root
        beta, root = rank_one(ScoreState(state.beta, state.root), piece)[0]
        return state._replace(beta=beta, root=root)

    def tail(self, rng_key: jax.Array, state: SparseState, future: Future) -> SparseState:
        """A Gaussian step whose covariance is the fall in Σ."""
        noise = jax.random.normal(rng_key, state.beta.shape)
        if np.isfinite(future.num_steps):
            # With G = Z @ root for future rows Z, the fall is root (I + GᵀG)⁻¹ GᵀG rootᵀ.
            G = self._future_rows(state, future) @ state.root / self.noise_scale
            turn = jnp.linalg.cholesky(jnp.eye(len(G)) + G @ G.T)
            noise = jax.random.normal(rng_key, (len(G),))
            noise = noise @ solve_triangular(turn, G, lower=True)
        return state._replace(beta=state.beta + state.root @ noise)

    def _future_rows(self, state: SparseState, future: Future) -> jax.Array:
        """At most p rows with the Gram matrix of all the future ones."""
        steps, p = int(future.num_steps), len(state.beta)
        if self.future_scale is None:
            rows = future.data["X"] * jnp.sqrt(steps * future.shares)[:, None]
            return jnp.linalg.qr(rows, mode="r")
        # Bartlett's decomposition of a Wishart matrix.
        (upper, diagonal), rank = jax.random.split(as_key(state.key)), min(steps, p)
        lengths = jnp.sqrt(jax.random.chisquare(diagonal, steps - np.arange(rank)))
        rows = (
            jnp.triu(jax.random.normal(upper, (rank, p)), 1) + jnp.eye(rank, p) * lengths[:, None]
        )
        return self.future_scale * rows

    def estimate(self, state: SparseState) -> dict[str, jax.Array]:
        return {"beta": state.beta}

    def sample_stats(self, state: SparseState) -> dict[str, jax.Array]:
        covariance = state.root @ state.root.T
        precision = self.prior.precision(state.beta, jnp.asarray(self.prior.ladder[-1]))
        variances = jnp.diag(covariance)
        return {
            "em_steps": state.iterations,
            "converged": state.converged,
            "prior_share": jnp.max(covariance**2 @ precision / variances),
            "prior_shift": jnp.max(jnp.abs(covariance @ (precision * state.beta)) / variances**0.5),
        }


def _solve(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    return cho_solve((lax.linalg.cholesky(matrix, symmetrize_input=False), True), vector)
