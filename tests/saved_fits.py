"""The models and data of the fits in `fits/saved/`, and the script that made them under 0.2.0."""

from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_mgp as mgp

FOLDER = Path(__file__).parent / "fits" / "saved"
# No generator, whose stream a later NumPy might change.
X, GROUP = np.sin(np.arange(60.0)), np.arange(60) // 2
Y = 1 + 2 * X + np.cos(np.arange(60.0) ** 2) + np.sin(GROUP**2.0)


def plain(x, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(beta[0] + beta[1] * x, sigma), obs=y)


def hierarchical(group, x, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]).to_event(1))
    tau = numpyro.sample("tau", dist.HalfNormal(10))
    with numpyro.plate("group", 30):
        z = numpyro.sample("z", dist.Normal())
    numpyro.sample("y", dist.Normal(beta[0] + beta[1] * x + tau * z[group], 0.7), obs=y)


CASES = {"plain": (plain, (X,)), "hierarchical": (hierarchical, (GROUP, X))}


def method(name, num_bags=40):
    return mgp.bag(CASES[name][0], num_bags, 4, log_likelihood=name == "plain")


if __name__ == "__main__":
    for name, (_, args) in CASES.items():
        fit = method(name).run(jax.random.key(0), *args, y=Y)
        fit.to_netcdf(FOLDER / f"{name}-{fit.posterior.attrs['inference_library_version']}.nc")
