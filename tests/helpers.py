"""Independent references, and comparisons whose tolerance is their Monte Carlo error."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

from numpyro_mgp.data.call import Call
from numpyro_mgp.model.start import read_model
from numpyro_mgp.resampling.design import Design
from numpyro_mgp.structure.data_sites import ObservedSites
from numpyro_mgp.structure.owners import find_structure

KEY = jax.random.key(0)
# The suite makes about a thousand comparisons, so a false alarm has a chance near 1%.
Z = 4.4


def regression(X, y=None):
    with numpyro.plate("coefficient", X.shape[1]):
        beta = numpyro.sample("beta", dist.Normal(0, 10))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    with numpyro.plate("row", X.shape[0]):
        numpyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def regression_data(n=400, seed=0):
    """Heteroskedastic, so that the model's and the sandwich's errors differ."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=n)])
    return X, X @ [1.0, 2.0] + rng.normal(size=n) * (0.3 + np.abs(X[:, 1]))


def least_squares(X, y, groups=None):
    """The estimate, its classical covariance and its (cluster) sandwich covariance."""
    bread = np.linalg.inv(X.T @ X)
    beta = bread @ X.T @ y
    residuals = y - X @ beta
    scores = X * residuals[:, None]
    if groups is not None:
        scores = np.stack([scores[groups == g].sum(0) for g in np.unique(groups)])
    return beta, bread * residuals.var(), bread @ scores.T @ scores @ bread


def draws(fit, name):
    values = fit.posterior[name].values
    return values.reshape(-1, *values.shape[2:]).astype(float)


def batches(fit, name):
    """Draws as (batch, draw, value), in batches that are independent or nearly so."""
    values = draws(fit, name)
    count = fit.posterior.attrs.get("num_bags", 100)
    return values.reshape(count, len(values) // count, -1)


def _estimate(per_draw):
    means = per_draw.mean(1)
    return means.mean(0), means.std(0, ddof=1) / np.sqrt(len(means))


def assert_moments(values, mean=None, variance=None, slack=0.0):
    """``slack`` is the reference's own error, as a share of the SD or the variance."""
    estimate, error = _estimate(values)
    if mean is not None:
        bound = Z * error + slack * values.std((0, 1))
        np.testing.assert_array_less(np.abs(estimate - np.ravel(mean)), bound)
    if variance is not None:
        estimate, error = _estimate((values - estimate) ** 2)
        bound = Z * error + slack * np.ravel(variance)
        np.testing.assert_array_less(np.abs(estimate - np.ravel(variance)), bound)


def assert_same_law(ours, reference):
    """Compare two batched samples by the mass below and between pooled quantiles."""
    pooled = np.concatenate([x.reshape(-1, x.shape[-1]) for x in (ours, reference)])
    q = np.quantile(pooled, [0.05, 0.2, 0.5, 0.8, 0.95], axis=0)
    events = [lambda x, cut=cut: x < cut for cut in q]
    events += [lambda x, i=i: (q[i] < x) & (x < q[-1 - i]) for i in (0, 1)]
    for event in events:
        (a, a_error), (b, b_error) = _estimate(event(ours)), _estimate(event(reference))
        np.testing.assert_array_less(np.abs(a - b), Z * np.hypot(a_error, b_error))


def refit(model, resample, num_bags=200, num_warmup=300, **nuts_options):
    """BayesBag by brute force: NumPyro's own NUTS, adapted anew on each resampled copy."""

    @jax.jit
    def fit(rng_key, args):
        kernel = NUTS(model, **nuts_options)
        mcmc = MCMC(kernel, num_warmup=num_warmup, num_samples=100, thinning=5, progress_bar=False)
        mcmc.run(rng_key, *args)
        return mcmc.get_samples()

    rng = np.random.default_rng(1)
    fits = [fit(jax.random.key(i), resample(rng)) for i in range(num_bags)]
    return {name: np.stack([f[name] for f in fits]).reshape(num_bags, 20, -1) for name in fits[0]}


def by_rows(*arrays):
    def resample(rng):
        rows = rng.integers(len(arrays[0]), size=len(arrays[0]))
        return tuple(array[rows] for array in arrays)

    return resample


def assert_same_fit(a, b):
    """Equal but for rounding, which is far below any posterior's SD."""
    for group in "posterior", "sample_stats":
        assert list(a[group].data_vars) == list(b[group].data_vars)
        for name, values in a[group].data_vars.items():
            np.testing.assert_allclose(1.0 * values, 1.0 * b[group][name], 1e-4, 1e-4, err_msg=name)


def structure_of(model, *args, **options):
    observed = ObservedSites(read_model(Call(model, args, {})))
    return find_structure(observed, Design(**options), ())


def partition(structure):
    """The outcomes of each unit."""
    probe, found = structure.probe, {}
    for name, values in probe.model.outcomes.items():
        for unit, y in zip(structure.term_owners[probe.slices[name]], values.flat, strict=True):
            found.setdefault(unit, set()).add(y)
    return set(map(frozenset, found.values()))
