"""A model with one sensible reading gets it. One with several is refused, with a line for each."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.experimental.sparse import BCOO
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan

import numpyro_mgp as mgp

G, M = 20, 6
N = G * M
GROUP, TIME = np.divmod(np.arange(N), M)
X, Y = np.random.default_rng(0).normal(size=(2, N))
COUNTS = 1 + np.random.default_rng(1).poisson(3, N)
SPARSE = BCOO((np.ones(N), np.column_stack([np.arange(N), GROUP])), shape=(N, G))
FIRST, SECOND = np.triu_indices(12, 1)


def real(name, *shape):
    return sample(name, dist.Normal().expand(shape))


def positive(name, *shape):
    return sample(name, dist.HalfNormal().expand(shape))


def pooled(name, *shape):
    return positive(f"{name}_scale") * real(name, *shape)


def observe(mean, y=Y, name="y"):
    sample(name, dist.Normal(mean, positive(f"{name}_sd")), obs=y)


def in_plates(mean, y):
    sd = positive("sd")
    with plate("person", y.shape[1]), plate("month", y.shape[0]):
        sample("y", dist.Normal(mean, sd), obs=y)


def two_plates():
    for name, y in zip("ab", np.sort([X, Y]), strict=True):
        mu = real(f"mu_{name}")
        with plate(f"in_{name}", N):
            sample(name, dist.Normal(mu), obs=y)


def one_plate():
    mu = real("mu", 2)
    with plate("people", N):
        sample("before", dist.Normal(mu[0]), obs=X)
        sample("after", dist.Normal(mu[1]), obs=Y)


def two_outcomes(first=X, second=Y):
    observe(real("a"), first, "first")
    observe(real("b"), second, "second")


def unequal_loop(effect=True):
    u = pooled("u", 10) if effect else jnp.full(10, real("mu"))
    for g, y in enumerate(np.split(Y, np.arange(1, 10) ** 2)):
        sample(f"y{g}", dist.Normal(u[g]), obs=y)


def table(weights=COUNTS, as_factor=False):
    fn = dist.Normal(real("mu"))
    if as_factor:
        return numpyro.factor("y", weights * fn.log_prob(Y))
    with handlers.scale(scale=weights):
        sample("y", fn, obs=Y)


def binomial(logits, rows):
    sample("y", dist.Binomial(20, logits=logits), obs=COUNTS[:rows])


def autoregression_in_a_loop():
    rho = real("rho")
    for t in range(1, 20):
        sample(f"y{t}", dist.Normal(rho * Y[t - 1]), obs=Y[t])


def panel_in_scan():
    phi = real("phi")
    with handlers.condition(data={"y": jax.device_put(Y.reshape(G, M))}):
        scan(lambda y, _: (sample("y", dist.Normal(phi * y)), None), np.zeros(M), None, G)


def censored_in_one_number():
    rate = positive("rate")
    sample("time", dist.Exponential(rate), obs=np.abs(Y))
    numpyro.factor("c", -240 * rate * 0.22)


def walks_within_groups():
    u = sample("u", dist.GaussianRandomWalk(positive("step"), M + 2).expand([G]))
    observe(u[GROUP, TIME])


def correlated_prior():
    root = positive("sd", 2)[:, None] * sample("corr", dist.LKJCholesky(2))
    fn = dist.MultivariateNormal(real("mu", 2), scale_tril=root)
    with plate("groups", G):
        u = sample("u", fn)
    observe(u[GROUP, TIME % 2])


def covariate_with_error(by_row=False):
    true, index = real("true", G), np.arange(G) if by_row else GROUP
    sample("w", dist.Normal(true), obs=np.sort(X[:G]))
    u = sample("u", dist.Normal(real("b") * true, positive("tau")))
    observe(u[index], np.sort(Y[: len(index)]))


def named_by_a_tracer():
    mu = real("mu")
    scan(
        lambda _, t: (None, sample(f"y_{t}", dist.Normal(mu), obs=jnp.asarray(Y)[t])),
        None,
        jnp.arange(N),
    )


def conjugate(levels):
    sd = positive("sd")
    sample("y", dist.Normal(levels(sd)[GROUP], sd), obs=Y)


def padded():
    seen = np.arange(M) < 2 + np.arange(G)[:, None] % 5
    fn = dist.Normal(pooled("u", G, 1), positive("sd")).mask(seen)
    sample("y", fn, obs=np.where(seen, Y.reshape(G, M), np.nan))


def beta_outcome():
    p, size = sample("p", dist.Beta(2, 2).expand([G]))[GROUP], positive("size")
    sample("y", dist.Beta(p * size, (1 - p) * size), obs=jax.nn.sigmoid(Y))


def monotonic():
    steps = sample("steps", dist.Dirichlet(np.ones(M - 1)))
    observe(real("b") * jnp.cumsum(jnp.append(0, steps))[TIME])


def centred_at_zero():
    u = pooled("u", G)
    observe((u - u.mean())[GROUP])


def pairs():
    u = pooled("u", 12)
    observe(u[FIRST] + u[SECOND], Y[:66])


def with_sum(fn):
    return lambda: fn(real("a", G)[GROUP])


ONE_READING = {
    "change point": (lambda: observe(real("b") * (real("c") + pooled("z", G)[GROUP] < TIME)), G),
    "slope only": (lambda: observe(X * real("z", G)[GROUP] * positive("tau")), G),
    "scaled design": (lambda: observe((np.eye(G)[GROUP] * positive("tau")) @ real("z", G)), G),
    "scale by covariate": (lambda: observe((real("z", G) * jnp.exp(real("g") * X[:G]))[GROUP]), G),
    "the same by row": (lambda: observe(real("z", G)[GROUP] * jnp.exp(real("g") * X[GROUP])), G),
    "known scale": (lambda: observe(real("b") * X[GROUP] + 0.5 * real("z", G)[GROUP]), G),
    "fixed dummies": (lambda: observe(real("b") * X + np.eye(G)[GROUP] @ real("a", G)), N),
    "nested": (lambda: observe(pooled("a", 10)[GROUP // 2] + pooled("b", G)[GROUP]), 10),
    "fixed times": (lambda: observe(pooled("u", G)[GROUP] + real("t", M)[TIME]), G),
    "item response": (
        lambda: observe(positive("a", M)[TIME] * (real("ability", G)[GROUP] - real("b", M)[TIME])),
        G,
    ),
    "factor model": (lambda: observe(real("z", G, 2) @ real("w", 2, M), Y.reshape(G, M)), G),
    "unequal loop": (unequal_loop, 10),
    "walks within groups": (walks_within_groups, G),
    "correlated prior": (correlated_prior, G),
    "group covariate with error": (covariate_with_error, G),
    "both with error": (lambda: covariate_with_error(True), G),
    "slope on a dummy": (lambda: observe((real("b") + pooled("u", G)[GROUP]) * (TIME == 1)), G),
    "slope by where": (lambda: observe(jnp.where(TIME > 2, pooled("u", G)[GROUP], 0)), G),
    "unclustered arm": (
        lambda: observe(pooled("u", 10)[GROUP.clip(10) - 10] * (GROUP >= 10)),
        10 + N // 2,
    ),
    "two outcomes of the same subjects": (
        lambda: [
            observe(pooled(k, G)[GROUP[::s]], Y[::s], f"y{k}") for s, k in ((1, "a"), (2, "b"))
        ],
        G,
    ),
    "conjugate": (
        lambda: conjugate(lambda sd: sample("a", dist.Normal(0, 10 * sd).expand([G]))),
        N,
    ),
    "conjugate, scaled": (lambda: conjugate(lambda sd: 10 * sd * real("a", G)), N),
    "penalty": (lambda: (observe((b := real("b")) * X), numpyro.factor("f", -2 * b**2)), N),
    "padded": (padded, G),
    "summed by group": (
        lambda: numpyro.factor("y", -jax.ops.segment_sum((Y - real("a")) ** 2, GROUP, G)),
        G,
    ),
    "two plates": (two_plates, 2 * N),
    "equal lengths": (two_outcomes, N),
    "one plate": (one_plate, N),
    "shared covariate": (
        lambda: [observe(real(k) * X, Y + i, f"y{k}") for i, k in enumerate("ab")],
        N,
    ),
    "panel in scan": (panel_in_scan, M),
    "wide lags": (lambda: observe(real("b") * Y.reshape(M, G)[:, :-1], Y.reshape(M, G)[:, 1:]), M),
    "outcomes": (lambda: observe(X[:G, None] * real("b", M), Y.reshape(G, M)), G),
    "intercept and levels": (lambda: observe(real("mu") + real("a", G)[GROUP]), N),
    "dispersion": (
        with_sum(
            lambda a: sample("y", dist.NegativeBinomial2(jnp.exp(a), positive("k")), obs=COUNTS)
        ),
        N,
    ),
    "beta": (beta_outcome, N),
    "asymptotes": (lambda: observe(positive("a", G)[GROUP] * X**2 / (positive("k") + X**2)), N),
    "monotonic": (monotonic, N),
    "ridge": (lambda: observe(np.column_stack([X, np.eye(M)[TIME]]) @ pooled("b", M + 1)), N),
    "alternating": (lambda: observe(real("b") * (TIME % 2), Y / 4 - 2 * (TIME % 2)), N),
    "trend": (lambda: observe(real("b") * np.arange(N), np.cumsum(np.abs(Y))), N),
    "polynomial": (
        lambda: observe(np.vander(np.linspace(-1, 1, 25), 4) @ real("b", 4), np.arange(25.0)),
        25,
    ),
    "survey weights": (lambda: table(np.abs(X)), N),
    "many binomials": (lambda: binomial(real("a"), 30), 30),
    "two binomials": (lambda: binomial(real("a") + real("b") * np.arange(2), 2), 40),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_READING)
def test_one_reading(name):
    model, count = ONE_READING[name]
    found = mgp.describe(model)
    assert found.n == count
    assert not any("block_size" in note for note in found.notes)


# With the number of units that each line of the message must give, in turn.
SEVERAL_READINGS = {
    "two plates on one site": (lambda: in_plates(real("b") * X[:G], Y.reshape(M, G)), [M, G, N, M]),
    "subjects and trials": (lambda: in_plates(real("a", M, 1), Y.reshape(M, G)), [M, G, N, M]),
    "fixed firms": (lambda: observe(real("a", G, 1), Y.reshape(G, M)), [G, M, N, M]),
    "Rasch": (lambda: observe(real("a", G)[GROUP] - pooled("b", M)[TIME]), [M, G, M, N]),
    "wide Rasch": (lambda: in_plates(real("a", G) - pooled("b", M, 1), Y.reshape(M, G)), [M, G, M]),
    "crossed": (lambda: observe(pooled("a", G)[GROUP] + pooled("b", M)[TIME]), [M, M, G, N]),
    "few levels": (lambda: observe(pooled("a", 3)[GROUP % 3]), [N, 3]),
    "equal lengths, sorted": (lambda: two_outcomes(*np.sort([X, Y])), [N, 2 * N]),
    "loop with no effect": (lambda: unequal_loop(False), [10, N]),
    "table": (table, [COUNTS.sum(), N]),
    "table as a factor": (lambda: table(as_factor=True), [COUNTS.sum(), N]),
    "four binomials": (lambda: binomial(real("a"), 4), [80]),
    "unrelated binomials": (lambda: binomial(real("a", 12), 12), [240]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SEVERAL_READINGS)
def test_each_line_of_a_refusal_chooses_its_reading(name):
    model, counts = SEVERAL_READINGS[name]
    with pytest.raises(mgp.ModelError) as refusal:
        mgp.describe(model)
    lines = [line.partition("  #")[0] for line in str(refusal.value).splitlines()[1:]]
    options = [eval(f"dict({line})", {"np": np}) for line in lines]
    assert [mgp.describe(mgp.bag(model, **x)).n for x in options[: len(counts)]] == counts


NO_SCHEME = {
    "sum to zero": (centred_at_zero, "'u' links"),
    "mean of the rows": (lambda: observe((u := pooled("u", G))[GROUP] - u.mean()), "'u' links"),
    "walk over groups": (lambda: observe(jnp.cumsum(pooled("u", G))[GROUP]), "'u' links"),
    "unseen steps": (lambda: observe(jnp.cumsum(pooled("u", 2 * G))[2 * GROUP]), "'u' links"),
    "zero-sum prior": (
        lambda: observe(sample("u", dist.ZeroSumNormal(positive("tau"), (G,)))[GROUP]),
        "'u' links",
    ),
    "sparse product": (lambda: observe(SPARSE @ pooled("u", G)), "hides which"),
    "packed": (lambda: observe(jnp.exp((x := real("x", G + 1))[0]) * x[1:][GROUP]), "holds both"),
    "pairs": (pairs, "several values of site 'u'"),
    "censored in one number": (censored_in_one_number, "one term for each row"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NO_SCHEME)
def test_a_model_with_no_scheme_is_refused_with_a_remedy_that_works(name):
    model, message = NO_SCHEME[name]
    with pytest.raises(mgp.ModelError, match=message) as refusal:
        mgp.describe(model)
    option = re.findall(r"`(\w+_sites=.+?)`", str(refusal.value))[-1]
    assert mgp.describe(mgp.bag(model, **eval(f"dict({option})"))).unit == "rows"


@pytest.mark.parametrize("model", [autoregression_in_a_loop, named_by_a_tracer])
def test_a_series_in_a_loop_is_a_series(model):
    assert "block_size" in mgp.describe(model).notes[-1]


def test_censored_rows_in_a_site_of_their_own_are_no_stratum():
    def model():
        fn = dist.Exponential(positive("rate"))
        sample("events", fn, obs=np.abs(Y[:50]))
        sample("censored", dist.RightCensoredDistribution(fn, np.ones(70)), obs=np.abs(Y[50:]))

    found = mgp.describe(model)
    assert (found.n, found.num_strata) == (N, 1)


def test_a_series_may_start_with_its_newest_row():
    assert "block_size" in mgp.describe(lambda: observe(real("b") * Y[1:], Y[:-1])).notes[-1]


def test_columns_of_one_table_share_their_rows():
    def model(frame):
        two_outcomes(frame["x"].values, frame["y"].values)

    assert (
        mgp.describe(model, pd.DataFrame({"x": np.sort(X), "y": np.sort(Y), "name": "text"})).n == N
    )


TREATED = (GROUP == 0) & (TIME > 2)
ONE_STATE = {
    "scalar": lambda: observe(real("a", G)[GROUP] + real("effect") * TREATED),
    "random states": lambda: observe(pooled("a", G)[GROUP] + real("effect") * TREATED),
    "column": lambda: observe(np.column_stack([X, TREATED]) @ real("effect", 2)),
    "with dummies": lambda: observe(
        np.column_stack([X, TREATED, np.eye(G)[GROUP]]) @ real("effect", G + 2)
    ),
}


@pytest.mark.parametrize("name", ONE_STATE)
def test_one_treated_clusters_effect_is_not_that_clusters_latent(name):
    assert "effect" in mgp.describe(mgp.bag(ONE_STATE[name], groups=GROUP)).global_sites


def test_labels_are_read_as_the_user_gave_them():
    def model(frame):
        observe(real("a"), jnp.asarray(frame)[:, 2])

    frame = pd.DataFrame({"id": 20230001.0 + GROUP, "arm": GROUP % 2, "y": Y})
    found = mgp.describe(mgp.bag(model, groups="id", strata="arm"), frame)
    assert (found.n, found.num_strata) == (G, 2)
