"""The log densities of some bags at many points. These are the shortcut's only two programs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_mgp.compute import runtime
from numpyro_mgp.compute.batching import chunk_size, chunks, concatenate, padded
from numpyro_mgp.compute.runtime import call_compiled, float_dtype, jit, parallel_map
from numpyro_mgp.compute.tracing.derivatives import forward_value_and_grad, has_reverse_mode
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.structure.density import Densities, Density

_MAX_BAGS = 50
_BLOCK = 8  # the points of one bag that share a pass over the data


def num_rows(densities: Densities) -> int:
    """The bags in one `Surface`."""
    return min(chunk_size(4 * len(densities.counted.owners[0])), _MAX_BAGS)


@dataclass(frozen=True)
class Surface:
    """Both methods take points by (item, point, parameter), and each item's row of the table."""

    density: Density  # whose weights are a table, with a row for each bag
    offsets: np.ndarray  # what the baseline takes off each row's log density

    @classmethod
    def of(cls, densities: Densities, counts: Sequence[np.ndarray] | None = None) -> "Surface":
        """For these counts of the units, or for the data as they are in every row."""
        size = num_rows(densities)
        density = densities(None if counts is None else np.stack(padded(list(counts), size)))
        assert isinstance(density, Density)
        weights, offsets = {}, np.zeros(size)
        for name, baseline in density.baseline.items():
            weights[name] = np.broadcast_to(density.weights[name], (size, *baseline.shape))
            offsets += (weights[name] * baseline).reshape(size, -1).sum(1, float)
        return cls(jax.device_put(replace(density, weights=weights)), offsets)

    def values(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Log densities less their offsets, with −∞ for those that are not finite."""
        width = min(chunk_size(self.density.terms.size // 4), _BLOCK)
        places = np.array(chunks(points.shape[1], width))
        blocks = points[:, places].reshape(-1, width, points.shape[2])
        (values,) = self._evaluate(_values, rows.repeat(len(places)), blocks, width)
        return _finite(values).reshape(len(rows), -1)[:, : points.shape[1]]

    def slopes(self, rows: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same, and their gradients."""
        flat = points.reshape(-1, points.shape[2])
        values, gradients = self._evaluate(_slopes, rows.repeat(points.shape[1]), flat, 1)
        values = np.where(np.isfinite(gradients).all(1), _finite(values), -np.inf)
        return values.reshape(points.shape[:2]), gradients.astype(float).reshape(points.shape)

    def _evaluate(self, how: Tree, rows: np.ndarray, points: np.ndarray, width: int) -> Tree:
        size = chunk_size(width * self.density.terms.size // 2)
        rows, points = rows.astype(np.int32), points.astype(float_dtype())

        def call(index: np.ndarray) -> Tree:
            count = np.int32(index[-1] - index[0] + 1)
            return call_compiled(_each, how, self.density, rows[index], points[index], count)

        return [x[: len(rows)] for x in concatenate(parallel_map(call, chunks(len(rows), size)))]


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values.astype(float), -np.inf)


def _values(density: Density, points: jax.Array) -> Tree:
    return (jax.vmap(density)(points),)


def _slopes(density: Density, point: jax.Array) -> Tree:
    is_reversible = has_reverse_mode(density.terms)
    return (jax.value_and_grad if is_reversible else forward_value_and_grad)(density)(point)


@partial(jit, static_argnames="how")
def _each(how: Tree, table: Density, rows: jax.Array, points: jax.Array, count: jax.Array) -> Tree:
    """On a CPU, the items beyond ``count`` cost nothing."""

    @jax.jit  # so that it is traced once, for its shapes and for the loop
    def one(row: jax.Array, own: jax.Array) -> Tree:
        return how(replace(table, weights={k: x[row] for k, x in table.weights.items()}), own)

    if runtime.on_accelerator():
        return jax.vmap(one)(rows, points)

    def add(i: jax.Array, results: Tree) -> Tree:
        return jax.tree.map(lambda all_, x: all_.at[i].set(x), results, one(rows[i], points[i]))

    shapes = jax.eval_shape(one, rows[0], points[0])
    blank = jax.tree.map(lambda x: jnp.zeros((len(rows), *x.shape), x.dtype), shapes)
    return lax.fori_loop(0, count, add, blank)
