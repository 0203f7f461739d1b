import arviz as az
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, Z, assert_moments, batches
from scipy import stats
from synthetic import location

import numpyro_mgp as mgp

N, BAGS = 200, 1000
# A bootstrap's 95% point of χ² errs by this share; less with more degrees of freedom.
ERROR = Z * 1.9 / BAGS**0.5
WHITE = np.random.default_rng(0).normal(size=(N, 2))
WHITE = np.linalg.qr(WHITE - WHITE.mean(0))[0] * N**0.5


def rate(fit):
    return fit.posterior.attrs["learning_rate"]


def test_a_learning_rate_scales_the_loss_and_not_the_prior():
    def model(y):
        theta = numpyro.sample("theta", dist.Normal(0, 1))
        numpyro.factor("penalty", -2 * theta**2)
        numpyro.factor("loss", -0.5 * (y - theta) ** 2)

    y = 3 + WHITE[:, 0]
    fit = mgp.Gibbs(model, 0.025, num_samples=8000).run(KEY, y)
    assert_moments(batches(fit, "theta"), 1.5, 0.1)
    assert_moments(batches(mgp.bag(mgp.Gibbs(model, 0.025)).run(KEY, y), "theta"), 1.5, 0.10125)


@pytest.mark.slow
def test_one_mean_is_calibrated_at_its_inverse_variance(compilations, tmp_path):
    fit = mgp.GPC(location, num_bags=BAGS).run(KEY, 2 * WHITE[:, 0])
    assert rate(fit) == pytest.approx(0.25, rel=ERROR)
    assert fit.posterior.attrs["converged"]
    assert_moments(batches(fit, "theta"), 0, 1 / (N * rate(fit)))
    fit.to_netcdf(tmp_path / "fit.nc")
    assert len(mgp.plot_calibration(az.from_netcdf(tmp_path / "fit.nc")).axes) == 2
    plt.close("all")
    compilations.clear()
    for scale in (0.01, 1000):
        fit = mgp.GPC(location, num_bags=100).run(KEY, scale * WHITE[:, 0])
        assert abs(np.log(rate(fit) * scale**2)) < ERROR * 10**0.5
    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "root"),
    [
        ({}, 0.168),
        ({"prob": 0.5}, 0.261),
        ({"var_names": "theta[1]"}, 1 / 9),
        ({"joint": False}, 0.158),
    ],
)
@pytest.mark.filterwarnings("ignore:One learning rate")
def test_unequal_variances_have_a_root_for_each_set(options, root):
    fit = mgp.GPC(location, num_bags=BAGS, **options).run(KEY, WHITE * [1, 3])
    assert rate(fit) == pytest.approx(root, rel=ERROR)
    if not options:
        eigenvalues = mgp.joint_calibration(fit).eigenvalues
        np.testing.assert_allclose(eigenvalues / rate(fit), [9, 1], Z * np.sqrt(2 / BAGS))


def test_the_pinball_loss():
    def model(y):
        gap = y - numpyro.sample("q", dist.Normal(0, 10))
        numpyro.factor("loss", -jnp.maximum(0.75 * gap, -0.25 * gap))

    y = stats.expon.ppf((np.arange(1000) + 0.5) / 1000)
    assert rate(mgp.GPC(model, num_bags=BAGS).run(KEY, y)) == pytest.approx(4 / 3, rel=ERROR)


def test_groups_and_strata_set_the_sampling_variance():
    pairs, arm = np.arange(N) // 2, np.arange(N) % 2
    y = np.repeat(WHITE[:100, 0], 2)
    fit = mgp.GPC(location, num_bags=BAGS, groups=pairs).run(KEY, y)
    assert rate(fit) == pytest.approx(1 / (2 * y.var()), rel=ERROR)
    fit = mgp.GPC(location, num_bags=BAGS, strata=arm).run(KEY, WHITE[:, 0] + 5 * arm)
    assert rate(fit) == pytest.approx(1, rel=ERROR)


def test_failures_are_reported():
    with pytest.warns(mgp.ReliabilityWarning, match="max_rounds"):
        fit = mgp.GPC(location, max_rounds=1).run(KEY, 30 * WHITE[:, 0])
    assert not fit.posterior.attrs["converged"]
    with pytest.warns(mgp.ReliabilityWarning, match=r"One learning rate.*theta\[1\]"):
        mgp.GPC(location, prob=0.5, num_bags=100).run(KEY, WHITE * [1, 10])
    with pytest.raises(mgp.DataError, match="3 groups"):
        mgp.GPC(location, groups=np.arange(N) % 3).run(KEY, WHITE[:, 0])
    with pytest.raises(mgp.DataError, match="already"):
        mgp.bag(mgp.GPC(location))
