"""Each unit's local latents, integrated out and drawn again."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_moments, structure_of
from numpyro import sample
from scipy import special, stats

from numpyro_mgp.compute.quadrature import MAX_STEPS, Cubature, find_peaks
from numpyro_mgp.structure.integral import GAUSSIAN, Integral
from numpyro_mgp.structure.marginal import UNITS, Marginal

GRID = np.linspace(-25, 25, 20_001)


def test_skewed_integrals_and_draws_from_far_starts(rng):
    """The log of a Gamma variable, whose integral and moments are known."""
    shapes = np.tile(rng.uniform(2, 2000, 5), 2000).astype(np.float32)
    shapes[::5] = 2

    def integrand(u):
        return shapes * (u[0] - np.log(shapes)) - (jnp.exp(u[0]) - shapes)

    @jax.jit
    def compute(start):
        peaks = find_peaks(integrand, start, MAX_STEPS)
        rule = jax.tree.map(jnp.asarray, Cubature.gauss_hermite(13, 1))
        return peaks.log_integrals(integrand, rule), peaks.draw(KEY, integrand, 12)

    logs, drawn = compute(rng.uniform(-8, 12, (1, len(shapes))))
    a = shapes[:5].astype(float)
    exact = special.gammaln(a) - a * np.log(a) + a
    np.testing.assert_allclose(logs, np.tile(exact, 2000), atol=2e-3)
    assert_moments(np.reshape(drawn, (2000, 1, 5)), special.digamma(a), special.polygamma(1, a))


def test_ragged_gaussian_units_and_an_empty_level_have_their_closed_form(rng):
    """Classes within schools. No row has the last school."""
    school = np.array([0, 0, 1, 2, 2, 2, 3, 4, 4, 5])
    room = np.repeat(np.arange(10), rng.integers(1, 4, 10))
    y = rng.normal(0, 2, len(room))

    def model(y):
        a = sample("a", dist.Normal(sample("mu", dist.Normal(0, 10)), 2).expand([7]))
        sample("y", dist.Normal(sample("b", dist.Normal(a[school], 0.5))[room], 1), obs=y)

    integral = Integral(structure_of(model, y))
    assert (integral.obstacle, integral.first_order) == (None, GAUSSIAN)
    probe = Marginal(integral, GAUSSIAN).structure.probe
    terms, slopes = (probe.split(x) for x in (probe.values, probe.slopes(np.ones(1))))
    (mu,) = probe.position
    for unit in range(6):
        rows = school[room] == unit
        covariance = 4 + 0.25 * np.equal.outer(room[rows], room[rows]) + np.eye(rows.sum())
        exact = stats.multivariate_normal.logpdf(y[rows] - mu, cov=covariance)
        slope = np.linalg.solve(covariance, y[rows] - mu).sum()
        np.testing.assert_allclose([terms[UNITS][unit], slopes[UNITS][unit]], [exact, slope], 1e-3)
    rest = probe.values.sum() - terms[UNITS].sum()
    np.testing.assert_allclose(rest, stats.norm.logpdf(mu, 0, 10), 1e-4)


@pytest.mark.parametrize("is_bimodal", [False, True])
def test_groups_of_three_binary_outcomes(is_bimodal, rng):
    group, y = np.arange(30) // 3, rng.integers(2, size=30)

    def model(y):
        z = sample("z", dist.Normal(0, sample("tau", dist.LogNormal())).expand([10]))
        sample("y", dist.Bernoulli(logits=(z**2 - 4 if is_bimodal else z)[group]), obs=y)

    integral, theta = Integral(structure_of(model, y)), np.log([2.0])
    assert integral.first_order > GAUSSIAN
    assert integral.has_second_mode(theta, 9) == is_bimodal
    if not is_bimodal:
        ones = np.bincount(group, y)[:, None]
        mass = special.expit(GRID) ** ones * special.expit(-GRID) ** (3 - ones)
        exact = np.log(np.trapezoid(mass * stats.norm.pdf(GRID, 0, 2), GRID)).sum()
        errors = [abs(integral.totals(theta[None], order)[0] - exact) for order in (1, 19)]
        assert errors[1] < 1e-3 < 0.1 < errors[0]  # where Laplace's approximation would not do
