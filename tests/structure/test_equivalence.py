"""Programs that define one model get one answer, however they are written."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import partition, structure_of
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers, sample
from numpyro.infer.reparam import LocScaleReparam

G, M = 7, 6


def vector(name, fn, looped):
    if looped:
        return jnp.stack([sample(f"{name}{g}", fn) for g in range(G)])
    with numpyro.plate("groups", G):
        return sample(name, fn)


def with_factor(mu, tau, looped):
    u = vector("u", dist.ImproperUniform(dist.constraints.real, (), ()), False)
    numpyro.factor("prior", dist.Normal(mu, tau).log_prob(u))
    return u


def reparameterised(mu, tau, looped, scale=None):
    with handlers.reparam(config={"u": LocScaleReparam(0)}):
        return vector("u", dist.Normal(mu, scale or tau), False)


def share(mu, tau, looped):
    return tau * jnp.sqrt(sample("rho", dist.Beta(2, 2))) * vector("z", dist.Normal(), looped)


def correlated(mu, tau, looped):
    root = tau * sample("corr", dist.LKJCholesky(2))
    return (root @ sample("z", dist.Normal().expand([2, G])))[1]


EFFECTS = {
    "centred": lambda mu, tau, looped: vector("u", dist.Normal(mu, tau), looped),
    "standard": lambda mu, tau, looped: mu + tau * vector("z", dist.Normal(), looped),
    "rescaled": lambda mu, tau, looped: 2 * tau * vector("z", dist.Normal(0, 0.5), looped),
    "precision": lambda mu, tau, looped: vector("z", dist.Logistic(), looped) / jnp.sqrt(tau),
    "positive": lambda mu, tau, looped: tau * vector("z", dist.HalfNormal(), looped),
    "power": lambda mu, tau, looped: jnp.log(vector("z", dist.LogNormal(), looped) ** tau),
    "quantile": lambda mu, tau, looped: dist.Normal(mu, tau).icdf(
        vector("z", dist.Uniform(), looped)
    ),
    "one at a time": lambda mu, tau, looped: jnp.stack(
        [mu + tau * sample(f"z{g}", dist.Normal()) for g in range(G)]
    ),
    "known scale": lambda mu, tau, looped: reparameterised(mu, tau, looped, 1.5),
    "reparam": reparameterised,
    "factor": with_factor,
    "share": share,
    "correlated": correlated,
}
PICKS = {
    "index": lambda u, g: u[g],
    "dummies": lambda u, g: np.eye(G)[g] @ u,
    "where": lambda u, g: sum(jnp.where(g == k, u[k], 0) for k in range(G)),
    "map": lambda u, g: jax.lax.map(lambda k: u[k], g),
}


def long(observe, mean, y):
    observe("y", mean, y)


def wide(observe, mean, y):
    with numpyro.plate("person", G, dim=-2), numpyro.plate("visit", M):
        observe("y", mean.reshape(G, M), y.reshape(G, M))


def transposed(observe, mean, y):
    observe("y", mean.reshape(G, M).T, y.reshape(G, M).T)


def by_group(observe, mean, y):
    for g in range(G):
        observe(f"y{g}", mean[g * M : (g + 1) * M], y[g * M : (g + 1) * M])


LAYOUTS = {"long": long, "shuffled": long, "wide": wide, "transposed": transposed, "loop": by_group}


def check(effect, pick, layout, looped, seed):
    rng = np.random.default_rng(seed)
    order = rng.permutation(G * M) if layout == "shuffled" else np.arange(G * M)
    group, time = np.divmod(order, M)
    y = rng.normal(size=G * M)

    def model(y):
        mu, tau = sample("mu", dist.Normal()), sample("tau", dist.HalfNormal())
        u = EFFECTS[effect](mu, tau, looped)
        mean = PICKS[pick](u, group) + sample("slope", dist.Normal()) * time
        sigma = sample("sigma", dist.HalfNormal())
        LAYOUTS[layout](lambda name, m, y: sample(name, dist.Normal(m, sigma), obs=y), mean, y)

    structure = structure_of(model, y)
    assert structure.doubt is None
    assert partition(structure) == {frozenset(np.float32(y[group == g])) for g in range(G)}
    assert set(structure.parameter_owners) == {-1, *range(G)}
    assert not {"mu", "tau", "slope", "sigma"} & set(structure.local_sites)


FORMS = *(st.sampled_from(list(x)) for x in (EFFECTS, PICKS, LAYOUTS)), st.booleans()


@pytest.mark.parametrize("effect", EFFECTS)
def test_every_form_of_a_random_effect_gives_its_groups(effect):
    check(effect, "index", "long", False, 0)


@pytest.mark.slow
@settings(max_examples=25)
@given(*FORMS, st.integers(0, 99))
def test_any_combination_of_forms_gives_the_same_groups(effect, pick, layout, looped, seed):
    check(effect, pick, layout, looped, seed)


@pytest.mark.slow
@settings(max_examples=150)
@given(*FORMS, st.integers(0, 99))
def test_many_combinations_of_forms(effect, pick, layout, looped, seed):
    check(effect, pick, layout, looped, seed)
