"""Indices that JAX would clamp, wrap round or drop."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.contrib.control_flow import scan

import numpyro_mgp as mgp
from numpyro_mgp.data.call import Call
from numpyro_mgp.model.start import read_model

N, K = 60, 20
CODES, Y = np.arange(N) % K, np.random.default_rng(0).normal(size=N)
MISSING = np.where(np.arange(N) == 7, -1, CODES)


def read(effect, codes, mask=True):
    def model(g, y):
        u = numpyro.sample("u", dist.Normal(0, 1).expand([K]))
        numpyro.sample("y", dist.Normal(effect(u, g), 1).mask(mask), obs=y)

    return read_model(Call(model, (codes, Y), {}))


LOOKUPS = {
    "plain": lambda u, g: u[g],
    "traced": lambda u, g: u[jnp.asarray(g)],
    "matrix": lambda u, g: jnp.outer(u, u[:2])[g, 1],
    "rows": lambda u, g: jnp.outer(u, u[:2])[g].sum(1),
    "take": jnp.take,
    "vmap": lambda u, g: jax.vmap(lambda i: u[i])(g),
    "data": lambda u, g: u[0] * jnp.arange(K)[g],
}


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize(
    ("codes", "message"),
    [(CODES + 1, r"length 20 with 20 \(3 of 60"), (CODES + 101, "101 to 120"), (MISSING, "-1 .*7")],
)
def test_bad_codes_are_refused(name, codes, message):
    with pytest.raises(mgp.DataError, match=message):
        read(LOOKUPS[name], codes)


@pytest.mark.parametrize(
    "effect",
    [
        lambda u, g: jnp.stack([u[i] for i in g]),
        lambda u, g: jax.lax.map(lambda i: u[i], g),
        lambda u, g: u[0] * jax.ops.segment_sum(Y, g, K).sum(),
    ],
    ids=["Python loop", "JAX loop", "sum by group"],
)
def test_codes_from_one_are_refused_in_loops_and_sums(effect):
    with pytest.raises(mgp.DataError, match="from 0"):
        read(effect, CODES + 1)
    assert np.isfinite(read(effect, CODES).values).all()


BAD = CODES + 1
LEGAL = {
    "last": (lambda u, g: u[g] - u[-1] + u[np.array([0, -1])].sum(), CODES),
    "last column": (lambda u, g: jnp.outer(u, u[:2])[g, -1], CODES),
    "rotation": (lambda u, g: u[g][jnp.arange(N) - 1], CODES),
    "modulo": (lambda u, g: u[(jnp.asarray(g) - 3) % K], CODES),
    "fill": (lambda u, g: u.at[g].get(mode="fill", fill_value=0), BAD),
    "fill with NaN": (lambda u, g: jnp.nan_to_num(u.at[g].get(mode="fill")), BAD),
    "clip": (lambda u, g: u.at[g].get(mode="clip"), BAD),
    "where": (lambda u, g: jnp.where(g < K, u[g], 0), BAD),
    "where missing": (lambda u, g: jnp.where(g >= 0, u[g], 0), MISSING),
    "times zero": (lambda u, g: (g >= 0) * u[g], MISSING),
    "appended zero": (lambda u, g: jnp.append(u, 0)[g], MISSING),
    "int8": (lambda u, g: jnp.tile(u, 6)[g], CODES.astype(np.int8)),
    "interpolation": (lambda u, g: jnp.interp(2.0 * g, jnp.arange(K) * 1.0, u), CODES),
}


@pytest.mark.parametrize("name", LEGAL)
def test_deliberate_or_hidden_indices_are_legal(name):
    assert np.isfinite(read(*LEGAL[name]).values).all()


def test_latents_in_a_scan_are_legal():
    def model(y):
        def step(level, y):
            level = numpyro.sample("level", dist.Normal(level, 1))
            numpyro.sample("y", dist.Normal(level, numpyro.sample("s", dist.HalfNormal(1))), obs=y)
            return level, None

        scan(step, 0.0, y)

    assert read_model(Call(model, (Y,), {})).model.size == 2 * N


@settings(max_examples=12)
@given(
    st.integers(0, N - 1),
    st.sampled_from([-25, -2, -1, K, 99]),
    st.integers(0, N - 1),
    st.booleans(),
)
def test_a_bad_code_is_refused_exactly_if_its_row_counts(row, code, other, hide):
    codes, mask = CODES.copy(), np.arange(N) != (row if hide else other)
    codes[row] = code
    if mask[row]:
        with pytest.raises(mgp.DataError, match=f"position {row}"):
            read(LOOKUPS["plain"], codes, mask)
    else:
        np.testing.assert_allclose(
            *(read(LOOKUPS["plain"], g, mask).values for g in (codes, CODES))
        )
