"""Whatever NumPyro's NUTS can fit: either mode of differentiation, and every initial strategy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, batches
from jax.experimental.ode import odeint
from numpyro import infer
from numpyro.infer import NUTS

import numpyro_mgp as mgp
from numpyro_mgp.data.call import Call
from numpyro_mgp.model.start import read_model, start_by

X = np.linspace(0.1, 2, 60)
Y = 2 * X + 1.5 * np.random.default_rng(0).normal(size=60)


@jax.custom_vjp
def reverse_only(b, x):
    return b * x


reverse_only.defvjp(lambda b, x: (b * x, x), lambda x, g: (g @ x, None))


def forward_only(b, x):
    return jax.lax.while_loop(
        lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + b * x / 2), (0, 0 * x)
    )[1]


def ode(b, x):
    return odeint(lambda _, t, b: b, 0.0, jnp.append(0.0, x), b)[1:]


def ref(b, x):
    mean = jax.new_ref(jnp.zeros(len(x)))
    mean[...] += b * x
    return mean[...]


def line_by(product):
    def model(x, y):
        b = numpyro.sample("b", dist.Normal(0, 100))
        numpyro.sample("y", dist.Normal(product(b, x), 1), obs=y)

    return model


def moments():
    """The slope, its variance under the model, and its sampling variance."""
    slope = X @ Y / (X @ X)
    return slope, 1 / (X @ X), np.sum((X * (Y - slope * X)) ** 2) / (X @ X) ** 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "product", [reverse_only, forward_only, ref, pytest.param(ode, marks=pytest.mark.slow)]
)
def test_bayesbag_needs_one_mode_only(product):
    kernel = NUTS(line_by(product), forward_mode_differentiation=product is forward_only)
    slope, model, sampling = moments()
    assert_moments(batches(mgp.bag(kernel).run(KEY, X, Y), "b"), slope, model + sampling, 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("product", [reverse_only, forward_only, ode])
def test_the_other_methods_need_one_mode_only(product):
    model, (slope, variance, sampling) = line_by(product), moments()
    assert mgp.describe(model, X, Y).n == 60
    for name, fit in mgp.compare(model).run(KEY, X, Y).items():
        expected = variance + sampling * (name in ("BayesBag", "bMGP"))
        assert_moments(batches(fit, "b"), slope, expected, 0.03)
    assert_moments(batches(mgp.Sandwich(model).run(KEY, X, Y), "b"), slope, sampling, 0.05)


def two_priors(y):
    a = numpyro.sample("a", dist.Normal(30, 0.1))
    sd = numpyro.sample("sd", dist.LogNormal(3, 0.1))
    numpyro.sample("y", dist.Normal(a, sd), obs=y)


@pytest.mark.parametrize(
    ("strategy", "centre", "radius"),
    [
        (infer.init_to_median, [30, 3], [0.2, 0.2]),
        (infer.init_to_median(num_samples=3), [30, 3], [0.5, 0.5]),
        (infer.init_to_sample, [30, 3], [0.5, 0.5]),
        (infer.init_to_mean, [30, 3.005], [1e-5, 1e-5]),
        (infer.init_to_feasible, [0, 0], [1e-5, 1e-5]),
        (infer.init_to_uniform(radius=0.1), [0, 0], [0.1, 0.1]),
        (infer.init_to_value(values={"a": 7}), [7, 0], [1e-5, 2]),
    ],
)
def test_initial_strategies_are_honoured(strategy, centre, radius):
    model = read_model(Call(two_priors, (Y,), {})).model
    starts = np.array([start_by(strategy, model, np.random.default_rng(i)) for i in range(4)])
    np.testing.assert_array_less(np.abs(starts - centre).max(0), radius)
    np.testing.assert_array_equal(np.ptp(starts, 0) > 0, np.greater(radius, 1e-5))


def test_a_run_starts_from_its_strategy_or_says_why_not():
    kernel = NUTS(line_by(reverse_only), init_strategy=infer.init_to_median)
    assert_moments(batches(mgp.Bayes(kernel).run(KEY, X, Y), "b"), *moments()[:2])
    with pytest.raises(mgp.ModelError, match="init_strategy"):
        strategy = infer.init_to_value(values={"a": 0.0, "sd": -1.0})
        mgp.Bayes(NUTS(two_priors, init_strategy=strategy)).run(KEY, Y)
