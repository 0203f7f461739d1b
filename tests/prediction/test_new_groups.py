import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, Z, assert_moments
from scipy import stats
from synthetic import fit_of

import numpyro_mgp as mgp

TIMES, NOISE = np.linspace(0, 1, 8), 0.1
LOADINGS = np.column_stack([TIMES**0, TIMES])


def lines(group, t, y=None):
    mu = numpyro.sample("mu", dist.Normal(0, 1))
    with numpyro.plate("participant", group.max() + 1):
        z = numpyro.sample("z", dist.Normal(jnp.zeros(2), 1).to_event(1))
    numpyro.sample("y", dist.Normal(mu + z[group, 0] + z[group, 1] * t, NOISE), obs=y)


MU = stats.norm.ppf((np.random.default_rng(0).permutation(4000) + 0.5) / 4000)
FIT = fit_of({"mu": MU, "z": np.full((4000, 2, 2), 50)})  # whose z must never be reused


def design(count):
    return np.repeat(np.arange(count), 8), np.tile(TIMES, count)


def values(prediction, name):
    return prediction["predictions"][name].values.reshape(100, 40, -1)


@pytest.mark.slow
def test_a_groups_rows_share_fresh_latents():
    prediction = mgp.NewGroups(lines, FIT, "participant").predict(KEY, *design(2))
    curve = np.kron(np.eye(2), LOADINGS @ LOADINGS.T) + 1
    white = values(prediction, "y") @ np.linalg.cholesky(
        np.linalg.inv(curve + NOISE**2 * np.eye(16))
    )
    assert_moments(white, 0, 1)
    assert_moments(values(prediction, "y_mean"), 0, np.diag(curve))
    assert_moments(values(prediction, "y") - values(prediction, "y_mean"), 0, NOISE**2)
    np.testing.assert_array_equal(prediction["predictions_constant_data"]["y_group"], design(2)[0])


@pytest.mark.slow
@pytest.mark.parametrize("update", [False, True])
def test_given_some_rows_the_rest_are_conditionally_normal(update):
    y = np.append([1.5, 1.7, 1.6], np.full(13, np.nan))
    prediction = mgp.NewGroups(lines, FIT, ["z"], update=update).predict(KEY, *design(2), y=y)
    own = np.kron(np.eye(2), LOADINGS @ LOADINGS.T)
    prior = own + update
    gain = prior[:, :3] @ np.linalg.inv(prior[:3, :3] + NOISE**2 * np.eye(3))
    variance = np.diag(prior - gain @ prior[:3]) + (not update) * (1 - gain.sum(1)) ** 2
    assert_moments(values(prediction, "y_mean"), gain @ y[:3], variance)
    assert ("ess" in prediction["predictions"].attrs) == update
    assert len(mgp.plot_bands(mgp.bands(prediction), design(2)[1], {"y": y}).axes) == 1
    plt.close("all")


@pytest.mark.slow
def test_a_skewed_latent_has_its_conjugate_posterior():
    def model(group, y=None):
        shape = numpyro.sample("mu", dist.Exponential())
        with numpyro.plate("clinic", 3):
            rate = numpyro.sample("rate", dist.Gamma(shape, 1))
        numpyro.sample("y", dist.Poisson(rate[group]), obs=y)

    new = mgp.NewGroups(model, fit_of({"mu": [2] * 4000}), "clinic")
    prediction = new.predict(KEY, [0, 0, 1, 2], [30, 41, 0, None])
    shape, rate = np.array([73, 2, 2]), np.array([3, 2, 1])
    assert_moments(values(prediction, "rate"), shape / rate, shape / rate**2)


def test_the_simultaneous_multiplier_of_independent_rows():
    def model(group):
        mu = numpyro.sample("mu", dist.Normal())
        with numpyro.plate("unit", 1):
            z = numpyro.sample("z", dist.Normal(mu, 1e-3))
        numpyro.sample("y", dist.Normal(z[group], 1))

    new = mgp.NewGroups(model, fit_of({"mu": np.zeros(40_000)}), "unit")
    table = mgp.bands(new.predict(KEY, np.zeros(8, int)))
    np.testing.assert_allclose(table["upper"], 1.645, atol=Z * 0.0106)
    np.testing.assert_allclose(table["simultaneous_upper"], 2.48, atol=Z * 0.018)


@pytest.mark.slow
def test_held_out_groups_score_and_repair_the_bands():
    count, rng = 1000, np.random.default_rng(0)
    prediction = mgp.NewGroups(lines, fit_of({"mu": np.zeros(1000)}), "z").predict(
        KEY, *design(count)
    )

    def truth(scale):
        return {
            "y": np.ravel(
                scale * rng.normal(size=(count, 2)) @ LOADINGS.T + rng.normal(0, NOISE, (count, 8))
            )
        }

    error = Z * np.sqrt(0.09 / count)
    right, wrong = (mgp.evaluate_bands(prediction, truth(scale)) for scale in (1, 1.5))
    np.testing.assert_allclose(right.summary["coverage"], 0.9, atol=error)
    assert right.summary["se"]["pointwise"] > 2 * np.sqrt(0.09 / (8 * count))
    assert wrong.summary["coverage"]["simultaneous"] < 0.9 - error
    repaired = mgp.evaluate_bands(prediction, truth(1.5), multiplier=wrong.multiplier)
    assert repaired.summary["coverage"]["simultaneous"] == pytest.approx(0.9, abs=2**0.5 * error)


def test_refusals():
    with pytest.raises(mgp.ModelError, match="No latent site"):
        mgp.NewGroups(lines, FIT, "person").predict(KEY, *design(2))
    with pytest.raises(mgp.DataError, match="NewGroups"):
        mgp.predict(KEY, lines, FIT, *design(3))
