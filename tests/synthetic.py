"""Models and bagged fits whose two variances are known."""

from functools import cache

import numpy as np
import numpyro
import numpyro.distributions as dist
from helpers import KEY, regression, regression_data

import numpyro_mgp as mgp
from numpyro_mgp.fits.comparison import Fits
from numpyro_mgp.fits.inference_data import from_groups, group_of, to_inference_data
from numpyro_mgp.jobs.draws import Draws

NAMES = ["intercept", "$ per $1k"]


def with_deterministic(X, y=None):
    with numpyro.handlers.trace() as trace:
        regression(X, y)
    with numpyro.handlers.scope(prefix="derived"):
        numpyro.deterministic("variance", trace["sigma"]["value"] ** 2)


@cache
def compared():
    """One comparison for the tests that only read it."""
    X, y = regression_data()
    method = mgp.compare(with_deterministic, log_likelihood=True, coords={"coefficient": NAMES})
    return method.run(KEY, X, y=y)


def fallen_back(reason="Parametric cannot fit site 'u'."):
    """The same, as `compare` leaves it when its first engine refuses."""
    fits = Fits(compared())
    for copy, original in ("MGP", "Bayes"), ("bMGP", "BayesBag"):
        attrs = {"method": copy, "engine": "PosteriorPredictive", "engine_reason": reason}
        fits[copy] = from_groups({"posterior": group_of(fits[original]).assign_attrs(attrs)})
    return fits


def location(y):
    """Half the squared distance as a loss, under a flat prior."""
    flat = dist.ImproperUniform(dist.constraints.real, (), y.shape[1:])
    theta = numpyro.sample("theta", flat)
    numpyro.factor("loss", -0.5 * ((y - theta) ** 2).reshape(len(y), -1).sum(1))


def random_intercepts(group, x, y):
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    slope = numpyro.sample("slope", dist.Normal(0, 10))
    with numpyro.plate("groups", group.max() + 1):
        z = numpyro.sample("z", dist.Normal(0, 1))
        level = numpyro.deterministic("level", mu + numpyro.param("tau", 1.0) * z)
    numpyro.sample("y", dist.Normal(level[group] + slope * x, 1), obs=y)


def grouped_data(num_groups=60, size=4):
    """Slopes vary between groups, which `random_intercepts` denies."""
    rng = np.random.default_rng(0)
    group, x = np.repeat(np.arange(num_groups), size), rng.normal(size=num_groups * size)
    level, slope = rng.normal(size=(2, num_groups))[:, group]
    return group, x, level + slope * x + rng.normal(size=len(x))


def bagged_fit(model, sampling, num_bags, draws_per_bag, rho=0.0):
    """Each bag is a stationary Gaussian AR(1) chain of this covariance, about its own centre."""
    rng, zero = np.random.default_rng(0), np.zeros(len(model))
    steps = rng.multivariate_normal(zero, model, (draws_per_bag, num_bags))
    for t in range(1, draws_per_bag):
        steps[t] = rho * steps[t - 1] + np.sqrt(1 - rho**2) * steps[t]
    values = (steps + rng.multivariate_normal(zero, sampling, num_bags)).swapaxes(0, 1)
    n = 10**6
    attrs = {"method": "BayesBag", "num_bags": num_bags, "draws_per_bag": draws_per_bag}
    attrs |= {"thinning": 1, "unit": "rows", "num_strata": 1, "num_parameters": len(model)}
    draws = Draws(
        {"theta": values.reshape(-1, len(model))},
        {"bag": np.repeat(np.arange(num_bags), draws_per_bag)},
        attrs=attrs | {"size": n, "num_units": n, "num_rows": n},
    )
    return to_inference_data(draws, 4, None, None)


def linear(X, y=None):
    """Unit noise and unit prior variance, so that `conjugate_fit` is its posterior."""
    beta = numpyro.sample("beta", dist.Normal(0, 1).expand([X.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("mu", X @ beta), 1), obs=y)


def conjugate(X, y):
    covariance = np.linalg.inv(X.T @ X + np.eye(X.shape[1]))
    return covariance @ X.T @ y, covariance


def conjugate_fit(X, y, count=2000):
    beta = np.random.default_rng(0).multivariate_normal(*conjugate(X, y), count)
    return fit_of({"beta": beta}, y)


def fit_of(posterior, y=(0.0, 0.0, 0.0), **others):
    """A fit with these draws, as another library might make it."""
    posterior = {name: np.asarray(x, float) for name, x in posterior.items()}
    observed = {name: np.resize(x, max(np.size(x), 3)) for name, x in {"y": y, **others}.items()}
    return to_inference_data(Draws(posterior, observed_data=observed), 1, None, None)
