"""Ordinary models with independent rows, in the many styles that people write them.

Each takes its row-wise data last, so that a test can resample it physically.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro import handlers, sample
from numpyro.infer.reparam import LocScaleReparam

N = 120
RNG = np.random.default_rng(0)
X = RNG.normal(size=N)
Y = 1 + X + RNG.normal(size=N) * (0.5 + np.abs(X))
PAIR = np.column_stack([Y, 0.5 * Y + RNG.normal(size=N)])
SEEN = RNG.random(N) < 0.8
TIME = RNG.exponential(np.exp(0.5 * X))
EVENT = TIME < 1.5
PRIOR = dist.Normal(0, 5)


def line(x):
    return sample("a", PRIOR) + sample("b", PRIOR) * x


def scale():
    return sample("sigma", dist.HalfNormal(5))


def no_plate(x, y=None):
    sample("y", dist.Normal(line(x), scale()), obs=y)


def to_event(x, y):
    sample("y", dist.Normal(line(x), scale()).to_event(1), obs=y)


def column(x, y):
    fn = dist.Normal(line(x)[:, None], scale())
    with numpyro.plate("rows", len(x), dim=-2):
        sample("y", fn, obs=y[:, None])


def matrix(x, y):
    mean = line(x)[:, None] * sample("loading", dist.Normal(1, 0.1).expand([2]))
    fn = dist.Normal(mean, scale())
    with numpyro.plate("rows", len(x), dim=-2), numpyro.plate("outcomes", 2):
        sample("y", fn, obs=y)


def rows_last(x, y):
    sample("y", dist.Normal(line(x) * np.array([[1], [0.5]]), scale()), obs=y.T)


def multivariate(x, y):
    sd = sample("sd", dist.HalfNormal(5).expand([2]))
    root = sd[:, None] * sample("corr", dist.LKJCholesky(2))
    mean = line(x)[:, None] * np.array([1, 0.5])
    with numpyro.plate("rows", len(x)):
        sample("y", dist.MultivariateNormal(mean, scale_tril=root), obs=y)


def two_sites(x, y):
    mean = line(x)
    sample("first", dist.Normal(mean, scale()), obs=y[:, 0])
    sample("second", dist.Bernoulli(logits=mean * sample("c", PRIOR)), obs=y[:, 1] > 0)


def in_a_dict(x, y):
    def model(data):
        no_plate(data["x"], data["y"])

    return model, {"x": list(x), "y": pd.Series(y)}


def in_a_frame(x, y):
    def model(frame):
        no_plate(frame["x"].values, frame.y.values)

    return model, pd.DataFrame({"x": x, "y": y, "note": "text"})


def in_series(x, y):
    def model(frame):
        no_plate(frame["x"], frame["y"])

    return model, pd.DataFrame({"x": x, "y": y})


def conditioned(x, y):
    return handlers.condition(no_plate, {"y": y}), x


class Callable:
    def __init__(self, degree):
        self.degree = degree

    def __call__(self, link, x, y):
        basis = jnp.stack([x**k for k in range(1, self.degree + 1)], -1)
        mean = sample("a", PRIOR) + basis @ sample("b", PRIOR.expand([self.degree]))
        sample("y", dist.Normal(getattr(jax.nn, link)(mean), scale()), obs=y)


def improper(x, y):
    b = sample("b", dist.ImproperUniform(dist.constraints.real_vector, (), (2,)))
    sigma = sample("sigma", dist.ImproperUniform(dist.constraints.positive, (), ()))
    mean = numpyro.deterministic("mean", b[0] + b[1] * x + numpyro.param("shift", 0.5))
    sample("y", dist.Normal(mean, sigma), obs=y)


def priors_as_sites(x, y):
    b = sample("b", dist.ImproperUniform(dist.constraints.real, (3,), ()))
    numpyro.factor("ridge", -20 * jnp.sum(b**2))
    numpyro.factor("centres", dist.Normal(np.array([0.1, 0.2, 0.3]), 0.2).log_prob(b))
    sample("soft", dist.Normal(b.sum(), 0.3), obs=0)
    sample("pseudo", dist.Normal(b, 0.3), obs=np.array([1.0, 0.5, 0]))
    sample("again", dist.Normal(0, 0.3), obs=b)
    sample("y", dist.Normal(b[0] + b[1] * x + b[2] * x**2, scale()), obs=y)


def masked(x, y):
    fn = dist.Normal(line(x), scale())
    with handlers.mask(mask=~jnp.isnan(y)):
        sample("y", fn, obs=y)


def mixture(y):
    means = sample(
        "means",
        dist.TransformedDistribution(
            PRIOR.expand([2]).to_event(1), dist.transforms.OrderedTransform()
        ),
    )
    weights = sample("weights", dist.Dirichlet(5 * np.ones(2)))
    sample(
        "y", dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, scale())), obs=y
    )


def ordinal(x, y):
    cuts = sample("cuts", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
    sample("y", dist.OrderedLogistic(sample("b", PRIOR) * x, cuts), obs=y)


def zero_inflated(x, y):
    sample("y", dist.ZeroInflatedPoisson(sample("gate", dist.Beta(2, 2)), jnp.exp(line(x))), obs=y)


def binomial(x, trials, y):
    sample("y", dist.Binomial(trials, logits=line(x)), obs=y)


def log_normal(x, y):
    sample("y", dist.LogNormal(line(x), scale()), obs=y)


def weighted(x, w, y):
    fn = dist.Normal(line(x), scale())
    with handlers.scale(scale=w):
        sample("y", fn, obs=y)


def censored(x, event, time):
    rate = jnp.exp(-line(x))
    sample("time", dist.Exponential(rate).mask(event), obs=time)
    numpyro.factor("survival", jnp.where(event, 0, -rate * time))


def censored_distribution(x, event, time):
    fn = dist.RightCensoredDistribution(dist.Exponential(jnp.exp(-line(x))), ~event)
    sample("time", fn, obs=time)


def per_row_factor(x, y):
    numpyro.factor("loss", -jnp.abs(y - line(x)))


def direct(model):
    return lambda *data: (model, *data)


# Each entry turns row-wise data into a model and its arguments.
SIMULABLE = {
    "no plate": (direct(no_plate), X, Y),
    "to_event": (direct(to_event), X, Y),
    "column": (direct(column), X, Y),
    "matrix": (direct(matrix), X, PAIR),
    "rows last": (direct(rows_last), X, PAIR),
    "multivariate": (direct(multivariate), X, PAIR),
    "two sites": (direct(two_sites), X, PAIR),
    "closure": (lambda x, y: (lambda: no_plate(x, y),), X, Y),
    "dict": (in_a_dict, X, Y),
    "frame": (in_a_frame, X, Y),
    "frame of series": (in_series, X, Y),
    "condition": (conditioned, X, Y),
    "callable object": (direct(partial(Callable(2), "softplus")), X, Y),
    "scope": (direct(handlers.scope(no_plate, "inner")), X, Y),
    "reparam": (direct(handlers.reparam(no_plate, {"b": LocScaleReparam(0)})), X, Y),
    "improper": (direct(improper), X, Y),
    "priors as sites": (direct(priors_as_sites), X, Y),
    "mask": (direct(masked), np.where(SEEN, X, np.nan), np.where(SEEN, Y, np.nan)),
    "mixture": (direct(mixture), np.where(X > 0.3, 3, -3) + RNG.normal(size=N)),
    "ordinal": (direct(ordinal), X, np.digitize(Y, [0, 2])),
    "zero-inflated": (direct(zero_inflated), X, RNG.poisson(np.exp(1 + X / 2)) * SEEN),
    "binomial": (direct(binomial), X, np.arange(N) + 5, RNG.binomial(np.arange(N) + 5, 0.3)),
    "log-normal": (direct(log_normal), X, TIME),
}
NOT_SIMULABLE = {
    "scale": (direct(weighted), X, RNG.uniform(0.5, 2, N), Y),
    "censored": (direct(censored), X, EVENT, np.minimum(TIME, 1.5)),
    "censored distribution": (direct(censored_distribution), X, EVENT, np.minimum(TIME, 1.5)),
    "factor": (direct(per_row_factor), X, Y),
}
MODELS = SIMULABLE | NOT_SIMULABLE
