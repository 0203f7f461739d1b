"""The analysis of a program, against changing each of its inputs in turn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.scipy.linalg import solve_triangular

from numpyro_mgp.compute.tracing import Program, set_table
from numpyro_mgp.compute.tracing.dependence import NOBODY, SEVERAL, Dependence

INDEX = np.array([0, 0, 5, 2, -1, 3, 2])
DUMMIES = np.eye(6)[INDEX]


def by_counter(x):
    return lax.scan(lambda i, _: (i + 1, 2 * x[i]), 0, None, 6)[1]


def by_stride(x):
    return lax.scan(lambda i, _: (i + 2, x[i]), 0, None, 3)[1]


def halved(x):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] / 2), (0, x))[1]


EXACT = {
    "index": lambda x: x[INDEX] * x[1],
    "dummies": lambda x: DUMMIES @ x,
    "scaled dummies": lambda x: (DUMMIES * x[0]) @ x,
    "summed dummies": lambda x: (DUMMIES * x).sum(1),
    "diagonal": lambda x: jnp.diag(x[:2]) @ x[2:].reshape(2, 2),
    "batched product": lambda x: jnp.einsum("gi,gi->g", x.reshape(3, 2), np.eye(3, 2)),
    "two indices": lambda x: x.reshape(2, 3)[INDEX % 2, INDEX % 3],
    "rows": lambda x: x.reshape(3, 2).T[:, INDEX % 3],
    "along": lambda x: jnp.take_along_axis(x.reshape(3, 2), np.array([[1], [0], [1]]), 1),
    "fill": lambda x: x.at[INDEX + 2].get(mode="fill", fill_value=0),
    "mask": lambda x: jnp.where(INDEX > 0, x[0], x[1]),
    "no derivative": lambda x: jnp.floor(1000 * x[INDEX]) + lax.stop_gradient(x[1]),
    "set": lambda x: x.at[np.array([1, 3])].set(x[4:]),
    "segments": lambda x: jax.ops.segment_sum(x, np.array([0, 0, 1, 3, 3, 7]), 4),
    "moves": lambda x: jnp.concatenate([jnp.pad(x[::2], 1), jnp.roll(x, 2), jnp.tile(x[::-3], 2)]),
    "stack": lambda x: jnp.stack(jnp.split(x, 3), 1).sum(1),
    "window": lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice(x, [9], [2]), [1]),
    "custom derivative": lambda x: jax.nn.softplus(jax.checkpoint(lambda x: x[INDEX])(x)),
    "map": lambda x: lax.map(lambda i: x[i] ** 2, INDEX),
    "counter": by_counter,
    "while": lambda x: jax.vmap(halved)(x),
    "known branch": lambda x: lax.cond(True, lambda: x[:3], lambda: x[3:]),
}
BOUNDED = {
    "cumsum": lambda x: jnp.cumsum(x.reshape(2, 3), 1),
    "sort": lambda x: jnp.sort(x.reshape(2, 3), 0),
    "chosen": lambda x: jax.vmap(lambda v: v[jnp.argmax(v)])(x.reshape(2, 3)),
    "solve": lambda x: solve_triangular(np.tril(np.ones((2, 2))), x.reshape(2, 3), lower=True),
    "recursion": lambda x: lax.scan(lambda c, v: (c * v, c), x[:2], x[2:].reshape(2, 2))[1],
    "stride": lambda x: jnp.append(by_stride(x), x[0]),
    "branch": lambda x: lax.cond(x[0] > 1, lambda: x[2:4], lambda: x[4:]),
}


def analysed(fn):
    found = Dependence.of(Program.trace(fn, np.zeros(6, np.float32)).fold())
    return found.matrix.toarray()[found.pattern]


def observed(fn):
    points = np.random.default_rng(0).uniform(0.5, 1.5, (2, 30, 6)).astype(np.float32)

    def changes(x, other):
        return jax.vmap(lambda j: fn(x.at[j].set(other[j])).ravel())(jnp.arange(7))

    values = jax.jit(jax.vmap(changes))(*points)  # the seventh changes nothing
    return np.any(np.asarray(values[:, :6] != values[:, 6:]), 0).T


@pytest.mark.parametrize("name", EXACT)
def test_dependence_is_exact(name):
    np.testing.assert_array_equal(analysed(EXACT[name]), observed(EXACT[name]))


@pytest.mark.parametrize("name", BOUNDED)
def test_no_dependence_is_missed_and_batches_stay_apart(name):
    found = analysed(BOUNDED[name])
    assert (found >= observed(BOUNDED[name])).all() and not found.all()


@given(st.integers(0, 10**6))
def test_sparse_products_compose(seed):
    rng = np.random.default_rng(seed)
    a, b = (rng.random((2, 6, 6)) < 0.3).astype(np.float32)
    index = rng.integers(6, size=6)
    found = analysed(lambda x: a @ jnp.exp(b @ x)[index])
    np.testing.assert_array_equal(found, a @ b[index] > 0)


def test_many_inputs_keep_their_numbers_through_every_move():
    def moved(x):
        return jnp.where(np.arange(304) > 1, jnp.concatenate([jnp.pad(x, 1), np.zeros(2)]), 0)

    found = Dependence.of(Program.trace(moved, np.zeros(300, np.float32)).fold())
    assert found.output_owners(np.arange(300)).tolist() == [-1, -1, *range(1, 300), -1, -1, -1]


def test_owners():
    found = Dependence.of(Program.trace(lambda x: x[INDEX], np.zeros(6, np.float32)).fold())
    owners = found.input_owners(np.array([4, 4, 1, 2, 1, NOBODY, 3]))
    assert owners.tolist() == [4, NOBODY, SEVERAL, NOBODY, NOBODY, 1]
    assert found.output_owners(owners).tolist() == [4, 4, 1, SEVERAL, 1, NOBODY, SEVERAL]


def test_sets_too_large_to_keep_apart_are_joined(monkeypatch):
    monkeypatch.setattr(set_table, "MAX_MEMBERS", 10)
    assert analysed(lambda x: x - x[:4].mean()).all()
