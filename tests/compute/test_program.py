import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_mgp.compute.jax_internals import calls_batched_lapack
from numpyro_mgp.compute.tracing import Program, splits_by_row, take_row
from numpyro_mgp.compute.tracing.derivatives import (
    has_forward_mode,
    has_reverse_mode,
    pull_back,
    push_forward,
)
from numpyro_mgp.errors import ModelError
from numpyro_mgp.jobs.identity import digest, split_programs

X, GROUP = np.random.default_rng(0).normal(size=(7, 3)), np.array([2, 0, 1, 1, 0, 2, 1])
THETA = np.array([0.5, -1, 2], np.float32)


def test_programs_are_equal_when_only_their_data_differ():
    def trace(X, power=2):
        return Program.trace(lambda b: jax.nn.softplus(X @ b) ** power / X.std(), THETA).fold()

    assert trace(X).graph == trace(X + 1).graph
    assert trace(X).graph != trace(X, 3).graph
    assert trace(X).graph != trace(X[1:]).graph
    np.testing.assert_allclose(
        trace(2 * X)(THETA), np.logaddexp(0, 2 * X @ THETA) ** 2 / (2 * X).std(), 1e-5
    )


def test_data_inside_a_loop_or_a_custom_derivative_is_never_stale():
    def loop(c):
        return lambda b: jax.lax.fori_loop(0, 2, lambda _, x: x * c, b)

    def custom(c):
        fn = jax.custom_jvp(lambda b: b * c)
        fn.defjvp(lambda primals, tangents: (fn(*primals), tangents[0] * c))
        return fn

    gradient = jax.jit(lambda program: jax.grad(lambda b: program(b).sum())(THETA))
    for c in (2 * THETA, 3 * THETA, np.float32(1.7), np.float32(2.9)):
        np.testing.assert_allclose(gradient(Program.trace(loop(c), THETA)), c**2, 1e-6)
        np.testing.assert_allclose(gradient(Program.trace(custom(c), THETA)), c, 1e-6)


def test_folding_computes_preprocessing_once():
    program = Program.trace(lambda b: (jnp.log(jnp.abs(X)) @ b, jnp.ones(2)), THETA).fold()
    assert [op.primitive.name for op in program.graph.ops] == ["dot_general"]
    assert program.constants[0] is None
    np.testing.assert_array_equal(program.constants[1], [1, 1])


ROW_WISE = {
    "linear": lambda b: X @ b + b[0],
    "softplus": lambda b: jax.nn.softplus(X @ b),
    "gather": lambda b: jnp.where(GROUP > 0, b[GROUP], 1),
    "softmax": lambda b: jax.nn.log_softmax(X * b),
    "transposed": lambda b: (b[:, None] * X.T).T.sum(1),
    "stacked": lambda b: jnp.stack([X @ b, X[:, 0] * b[1]], -1).reshape(7, 1, 2)[:, 0],
    "einsum": lambda b: jnp.einsum("ni,nj,j->ni", X * b, X, b).cumsum(1),
}
MIXING = {
    "centred": lambda b: X @ b - jnp.mean(X @ b),
    "cumulative": lambda b: jnp.cumsum(X @ b),
    "reversed": lambda b: (X @ b)[::-1] * (X @ b),
    "shifted": lambda b: (X @ b)[1:] - (X @ b)[:-1],
}


@pytest.mark.parametrize("name", ROW_WISE | MIXING)
def test_one_row_equals_that_row_of_the_whole(name):
    fn = (ROW_WISE | MIXING)[name]
    program = Program.trace(fn, THETA).fold()
    one = jax.jit(lambda row: take_row(program, row, THETA))
    for row, expected in enumerate(jax.jit(fn)(THETA)):
        np.testing.assert_allclose(one(row), expected, rtol=1e-5, atol=1e-6)
    assert splits_by_row(program) == (name in ROW_WISE)
    if name in ROW_WISE:
        ops = Program.trace(lambda b: take_row(program, 1, b), THETA).fold().graph
        products = [op for op in ops.ops if op.primitive.name in ("dot_general", "mul", "gather")]
        assert all(7 not in ops.avals[op.outputs[0]].shape for op in products)


def _gradient(program):
    return jax.grad(lambda b: program(b).sum())(THETA)


@pytest.mark.parametrize("kind", ["defjvp", "defjvps", "defvjp", "traced value"])
def test_a_rule_that_alone_closes_over_a_value_is_never_stale(kind):
    def scaled(c):
        def fn(b):
            factor = jnp.exp(jnp.log(c)) if kind == "traced value" else c
            identity = (jax.custom_jvp if "jvp" in kind else jax.custom_vjp)(lambda b: b + 0)
            if kind == "defjvp":
                identity.defjvp(lambda b, t: (identity(*b), factor * t[0]))
            elif kind == "defjvps":
                identity.defjvps(lambda t, *_: factor * t)
            else:
                identity.defvjp(lambda b: (b, None), lambda _, g: (factor * g,))
            return identity(b)

        return Program.trace(fn, THETA)

    gradient = jax.jit(_gradient)
    for c in (1.7, 2.9, np.abs(THETA), 3 * np.abs(THETA)):
        np.testing.assert_allclose(gradient(scaled(c)), c, 1e-6)
    assert scaled(1.7).graph == scaled(1.7).graph
    assert digest(split_programs(scaled(1.7))) != digest(split_programs(scaled(2.9)))


def test_writes_to_a_ref_are_kept():
    def fn(b):
        total = jax.new_ref(jnp.ones(7))
        total[...] += X @ b
        jax.lax.fori_loop(0, 2, lambda i, _: total.__setitem__(i, b[i]), None)
        return total[...]

    expected = np.concatenate([THETA[:2], 1 + X[2:] @ THETA])
    np.testing.assert_allclose(Program.trace(fn, THETA).fold()(THETA), expected, 1e-5)
    outside = jax.new_ref(jnp.ones(3))
    with pytest.raises(ModelError, match="inside the model"):
        Program.trace(lambda b: b * outside[...], THETA)


@jax.custom_vjp
def reverse_only(x):
    return jnp.sin(x)


reverse_only.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))


def forward_only(x):
    return jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, jnp.sin(s[1])), (0, x))[1]


@pytest.mark.parametrize(
    ("sine", "n"), [(reverse_only, 7), (reverse_only, 3000), (forward_only, 7)]
)
def test_either_mode_gives_both_derivatives(sine, n):
    design = np.random.default_rng(0).normal(size=(n, 3))
    program = Program.trace(lambda b: sine(design @ b), THETA)
    assert has_forward_mode(program) == (sine is forward_only) != has_reverse_mode(program)
    jacobian = np.cos(design @ THETA)[:, None] * design
    slopes = jax.jit(lambda: push_forward(program, program, THETA, np.eye(3, dtype="f")))()
    np.testing.assert_allclose(slopes.T, jacobian, atol=1e-5)
    gradient = jax.jit(lambda: pull_back(program, program, THETA, np.ones(n, "f")))()[1]
    np.testing.assert_allclose(gradient, jacobian.sum(0), atol=1e-3)


@pytest.mark.parametrize("solve", [jnp.linalg.cholesky, jnp.linalg.inv, jnp.linalg.eigvalsh])
def test_only_batches_of_linear_algebra_count_as_able_to_deadlock(solve):
    def looped(fn):
        return jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y + fn(y).sum(), x))

    batch = np.tile(np.eye(3, dtype=np.float32), (4, 1, 1))
    assert calls_batched_lapack(looped(jax.vmap(solve)), (batch,), {})
    assert not calls_batched_lapack(looped(solve), (batch[0],), {})
    assert not calls_batched_lapack(looped(jnp.exp), (batch,), {})
