"""A `param` has one value for the whole run."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from numpyro_mgp.data.call import Call
from numpyro_mgp.model.sites import run_model
from numpyro_mgp.model.start import read_model

X, Y = np.random.default_rng(0).normal(size=(2, 20))


def model(x, y=None):
    b = numpyro.sample("b", dist.Normal(0, 1))
    w = numpyro.param("w", jax.random.normal)
    layers = numpyro.param("layers", {k: jax.random.normal(numpyro.prng_key()) for k in "za"})
    first, second = layers.values()
    centre = numpyro.param("centre", x.mean())
    mean = numpyro.deterministic("mean", w * (x - centre) + first - 2 * second)
    numpyro.sample("y", dist.Normal(mean + b, 1), obs=y)


def test_params_hold_under_other_keys_draws_and_rows():
    traced = read_model(Call(model, (X, Y), {})).model
    w, layers, centre = traced.params.values()
    assert len({float(x) for x in (w, *layers.values())}) == 3
    for key, x in enumerate([X, X + 5]):
        trace = run_model(traced.call.changed({"x": x, "y": None}), lambda _: None, key)
        expected = w * (x - X.mean()) + layers["z"] - 2 * layers["a"]
        np.testing.assert_allclose(trace["mean"]["value"], expected, atol=1e-5)
    assert centre == X.mean()


def test_a_models_own_seed_chooses_its_params():
    def seeded(y):
        with handlers.seed(rng_seed=7):
            w = numpyro.param("w", jax.random.normal)
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal(w, 1)), 1), obs=y)

    expected = handlers.trace(handlers.seed(seeded, 0)).get_trace(Y)["w"]["value"]
    assert jnp.allclose(read_model(Call(seeded, (Y,), {})).model.params["w"], expected)
