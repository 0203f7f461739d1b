"""Where will a new participant look? A factor model of planar gaze trajectories.

Each participant's two latent scores bend both the horizontal and the vertical curve. The
channels are recorded at different times. The data are simulated.

Usage: python examples/gaze.py [figure.png]
"""

import sys

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from scipy.interpolate import BSpline

import numpyro_mgp as mgp

NOISE = {"x": 0.04, "y": 0.06}
KNOTS = np.array([0, 0, 0, 0, 0.5, 1, 1, 1, 1])  # five cubic B-splines
RNG = np.random.default_rng(1)
TRUTH = {"mean": RNG.normal(size=(2, 5)), "loadings": RNG.normal(0, 0.3, (2, 5, 2))}


def basis(time):
    return BSpline.design_matrix(time, KNOTS, 3, extrapolate=True).toarray()


def model(data, count):
    """``data[channel]`` has each row's participant, time and position, which may be NaN."""
    mean = numpyro.sample("mean", dist.Normal(0, 1).expand([2, 5]).to_event(2))
    # The data fix the loadings only up to a rotation, which no prediction depends on.
    loadings = numpyro.sample("loadings", dist.Normal(0, 0.3).expand([2, 5, 2]).to_event(3))
    with numpyro.plate("participant", count):
        z = numpyro.sample("z", dist.Normal(0, 1).expand([2]).to_event(1))
    for c, (name, noise) in enumerate(NOISE.items()):
        who, time, position = data[name]
        curve = jnp.sum(basis(time) * (mean[c] + z @ loadings[c].T)[who], -1)
        numpyro.sample(name, dist.Normal(curve, noise), obs=position)


def simulate(rng, count, sizes=(14, 10)):
    mean, loadings = TRUTH.values()
    z, data = rng.normal(size=(count, 2)), {}
    for c, (name, size) in enumerate(zip(NOISE, sizes, strict=True)):
        who, time = np.repeat(np.arange(count), size), rng.random(count * size)
        curve = np.sum(basis(time) * (mean[c] + z @ loadings[c].T)[who], -1)
        data[name] = who, time, rng.normal(curve, NOISE[name])
    return data


def until(data, end):
    """The same rows, with the positions after time ``end`` hidden."""
    return {
        k: (who, t, np.where(t < end, position, np.nan)) for k, (who, t, position) in data.items()
    }


def analyse(rng_key, rng, num_held_out=1000):
    mcmc = MCMC(NUTS(model), num_warmup=400, num_samples=1000, progress_bar=False)
    mcmc.run(rng_key, simulate(rng, 60), 60)
    newcomers = mgp.NewGroups(model, az.from_numpyro(mcmc), "participant")
    held_out = simulate(rng, num_held_out)
    truth = {name: rows[2] for name, rows in held_out.items()}
    for label, end in ("none", 0), ("the first third", 1 / 3):
        prediction = newcomers.predict(rng_key, until(held_out, end), num_held_out)
        print(f"\n90% bands, given {label} of a participant's path")
        print(mgp.evaluate_bands(prediction, truth).summary.round(3))
    one = simulate(rng, 1, (40, 30))
    table = mgp.bands(newcomers.predict(rng_key, until(one, 0.15), 1))
    times, positions = ({name: rows[k] for name, rows in one.items()} for k in (1, 2))
    figure = mgp.plot_bands(table, times, positions)
    figure.suptitle("A new participant's gaze against time, given the start of the path")
    return figure


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else "gaze.png"
    analyse(jax.random.key(0), np.random.default_rng(0)).savefig(path, dpi=110)
    print(f"Saved {path}")
