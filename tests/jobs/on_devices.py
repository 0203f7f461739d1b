"""Run by test_executors.py, since a process chooses its number of devices only once."""

import jax
import numpy as np
from helpers import KEY, assert_same_fit, draws, regression, regression_data
from numpyro.infer import NUTS

import numpyro_mgp as mgp
from numpyro_mgp.compute import runtime
from numpyro_mgp.engines import GaussianMean, Parametric

X, Y = regression_data(200)
used = set()


class Watched(GaussianMean):
    def init(self, rng_key, data, weights):
        if weights.max() > 1:
            used.add(runtime.current_device())
        return super().init(rng_key, data, weights)


mean = mgp.MGP(Watched())
assert_same_fit(*(mgp.bag(mean, 16, devices=x).run(KEY, Y) for x in (None, jax.devices())))
assert len(used) == 2

bagged = [mgp.bag(x, 16) for x in (Parametric(regression), NUTS(regression), regression)]
expected = [method.run(KEY, X, Y) for method in bagged]

# The code that a GPU takes: every local device, and bags side by side in one call.
runtime.on_accelerator = lambda: True
jax.clear_caches()
for method, before in zip(bagged, expected, strict=True):
    fit = method.run(KEY, X, Y)
    assert fit.posterior.attrs["identity"] == before.posterior.attrs["identity"]
    gaps = np.abs(draws(fit, "beta") - draws(before, "beta")) / draws(before, "beta").std(0)
    assert gaps.max() < 0.01, gaps.max()
