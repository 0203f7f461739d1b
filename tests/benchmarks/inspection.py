"""How long it takes to find a model's units, beside a first call, and as the rows grow."""

import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_mgp as mgp
from numpyro_mgp.data.call import Call
from numpyro_mgp.model.start import read_model
from numpyro_mgp.resampling.design import Design
from numpyro_mgp.structure.data_sites import ObservedSites
from numpyro_mgp.structure.owners import find_structure


def regression(X, group, y, level=0.0):
    beta = numpyro.sample("beta", dist.Normal(0, 1).expand([X.shape[1]]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    numpyro.sample("y", dist.Normal(level + X @ beta, sigma), obs=y)


def mixed(X, group, y):
    z = numpyro.sample("z", dist.Normal(0, 1).expand([group.max() + 1]))
    regression(X, group, y, numpyro.sample("tau", dist.HalfNormal(1)) * z[group])


def data(n):
    rng, group = np.random.default_rng(0), np.arange(n) // 20
    return rng.normal(size=(n, 10)), group, rng.normal(size=n) + rng.normal(size=n)[group]


def inspection_seconds(model, n):
    probe, start = read_model(Call(model, data(n), {})), time.perf_counter()
    structure = find_structure(ObservedSites(probe), Design(), ())
    assert not (structure.series or structure.feedback)
    return time.perf_counter() - start


if __name__ == "__main__":
    print("| Model | First call of BayesBag, 1000 rows | 1000 rows | 10⁴ | 10⁵ | 10⁶ |")
    for model in regression, mixed:
        start = time.perf_counter()
        mgp.bag(model).run(jax.random.key(0), *data(1000))
        times = [time.perf_counter() - start]
        jax.clear_caches()
        times += [inspection_seconds(model, 10**k) for k in range(3, 7)]
        print(f"| {model.__name__} | " + " | ".join(f"{x:.2g}" for x in times) + " |")
