"""All that one run of a model gives, as tables by site."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Call
from numpyro_mgp.model import supports
from numpyro_mgp.model.enumeration import Enumeration, Sum
from numpyro_mgp.model.numpyro_internals import fields_of
from numpyro_mgp.model.sites import (
    Message,
    Site,
    constrain,
    is_label,
    is_latent,
    log_jacobian,
    read_site,
    standard_log_prob,
    trace_model,
)

# Of observed sites: their distributions' arrays, their `scale`, and their counts of trials.
_OF_DATA = ("parameters", "scales", "trials")
_MAX_PROBABILITIES = 50_000


class SiteInfo(NamedTuple):
    """What is known of a site before any parameter has a value."""

    # "latent", "observed", "factor" or "deterministic". Or, with discrete latents: "label" for one
    # of them, "local" for its probabilities, and "summed" for a site whose terms another holds.
    kind: str
    plates: Mapping[int, str]  # by axis of the value
    family: type | None = None
    shape: tuple[int, ...] = ()  # of its log-density terms
    event_ndim: int = 0
    in_scan: bool = False
    flat: bool = False  # an improper prior
    scaled: bool = False
    support: str = "unknown"
    discrete: bool = False


@dataclass(frozen=True)
class Latent:
    """Where a latent site lies in the position, the vector of unconstrained values."""

    index: slice
    shape: tuple[int, ...]


def site_tables(
    call: Call,
    unconstrained: Mapping[str, jax.Array],
    sites: dict[str, SiteInfo],
    decentred: Collection[str] = (),
) -> dict[str, dict[str, Tree]]:
    """All that one run of the model gives. The static part is written to ``sites``."""
    keys = ("terms", "values", "outcomes", "masks", "supported", "bounds", *_OF_DATA)
    tables: dict[str, dict[str, Tree]] = {key: {} for key in keys}
    trace, labels = trace_model(call, latent_fn := constrain(unconstrained, decentred)), None
    if any(map(is_label, trace.values())):
        # A key that reads the position keeps all that reads a label from passing for data.
        key = jax.random.key(jnp.isnan(next(iter(unconstrained.values()))).sum())
        labels = Enumeration(call, trace := trace_model(call, latent_fn, key))
    for name, msg in trace.items():
        if msg["type"] == "deterministic" and not (labels and labels.reads_labels(name)):
            for label, value in _leaves(name, msg["value"]):
                tables["values"][label] = jnp.asarray(value)
                sites[label] = SiteInfo("deterministic", plate_names(msg, jnp.ndim(value)))
        if msg["type"] != "sample":
            continue
        site = read_site(msg)
        if is_label(msg):
            sites[name] = SiteInfo("label", plate_names(msg, len(site.shape) - site.event_ndim))
            continue
        terms, kind = site.log_prob(), "observed"
        if isinstance(site.base, dist.Unit):
            kind = "factor"
        elif is_latent(msg):
            kind = "latent"
            terms += log_jacobian(site, unconstrained[name])
            if name in decentred:
                terms = standard_log_prob(site, unconstrained[name])
            if name.endswith("_unobserved") and site.mask is not True:
                # `obs_mask` leaves unused values here, which would drift for ever.
                z = unconstrained[name].reshape(*site.shape, -1)
                terms = jnp.where(site.mask, terms, -0.5 * jnp.sum(z**2, -1))
            tables["values"][name] = site.value
        else:
            tables["outcomes"][name] = value = jnp.asarray(msg["value"])
            # An interval's end may lie on the support's own, or beyond it.
            is_interval = isinstance(site.base, dist.IntervalCensoredDistribution)
            tables["supported"][name] = jnp.asarray(is_interval or site.base.support(value))
            tables["parameters"][name] = _arrays_in(site.base)
            if site.scale is not None:
                tables["scales"][name] = jnp.asarray(site.scale)
            if (trials := _trials(site)) is not None:
                tables["trials"][name] = trials
        if kind != "factor":
            tables["bounds"][name] = list(map(jnp.asarray, jax.tree.leaves(site.base.support)))
        tables["terms"][name], tables["masks"][name] = terms, jnp.asarray(site.mask)
        batch_ndim = len(site.shape) - site.event_ndim
        sites[name] = SiteInfo(
            kind,
            plate_names(msg, batch_ndim),
            type(site.base),
            site.shape,
            site.event_ndim,
            msg["in_scan"],
            flat=isinstance(site.base, dist.ImproperUniform) or site.mask is False,
            scaled=site.scale is not None,
            discrete=kind != "factor" and site.base.support.is_discrete,
            support=supports.name_of(site.base.support),
        )
    if labels:
        for part in labels.sums:
            _sum_out(labels, part, unconstrained, tables, sites)
    return tables


def _sum_out(
    labels: Enumeration,
    part: Sum,
    free: Mapping[str, jax.Array],
    tables: dict[str, dict[str, Tree]],
    sites: dict[str, SiteInfo],
) -> None:
    """Put the sum over the labels in the place of the terms that depend on them.

    It goes to the one outcome that has its shape, or else to a factor of its own.
    """
    terms, others = labels.terms(part), [k for k in part.sites if sites[k].kind != "label"]
    for name, values in labels.probabilities(part).items():
        # Each draw holds them, so very many would crowd out the fit itself.
        if values.size <= _MAX_PROBABILITIES and (own := f"{name}_probs") not in labels.trace:
            tables["values"][own], sites[own] = values, SiteInfo("local", sites[name].plates)
    for name in others:
        tables["trials"].pop(name, None)
    if (
        len(others) == 1
        and others[0] in tables["outcomes"]
        and sites[others[0]].shape == part.shape
    ):
        tables["terms"][others[0]] = terms
        return
    for name in others:
        if sites[name].kind == "latent":  # which keeps its Jacobian
            site = read_site(labels.trace[name])
            tables["terms"][name] = jnp.broadcast_to(log_jacobian(site, free[name]), site.shape)
            sites[name] = sites[name]._replace(family=None)
        else:
            del tables["terms"][name]
            sites[name] = sites[name]._replace(kind="summed")
    name = next(k for k in part.sites if k not in others) + "_summed"
    tables["terms"][name], tables["masks"][name] = terms, jnp.array(True)
    tables["parameters"][name] = [x for k in others for x in tables["parameters"].get(k, [])]
    plates = {axis: plate.name for axis, plate in enumerate(part.plates)}
    sites[name] = SiteInfo("factor", plates, shape=part.shape)


def _arrays_in(node: Tree) -> list[jax.Array]:
    """By name, since NumPyro's own order of a distribution's fields differs between processes."""
    if isinstance(node, dist.Distribution):
        return [x for _, field in sorted(fields_of(node).items()) for x in _arrays_in(field)]
    parts = jax.tree.leaves(node, lambda x: isinstance(x, dist.Distribution))
    nested = (x for part in parts if isinstance(part, dist.Distribution) for x in _arrays_in(part))
    return [*(x for x in parts if isinstance(x, jax.Array)), *nested]


def _trials(site: Site) -> tuple[jax.Array, jax.Array] | None:
    """A Binomial's or a Multinomial's counts and its terms, with a last axis for their classes."""
    base, value = site.base, jnp.asarray(site.value, float)
    if type(base) in (dist.BinomialLogits, dist.BinomialProbs):
        counts = jnp.stack(jnp.broadcast_arrays(base.total_count - value, value), -1)
        if type(base) is dist.BinomialLogits:
            logs = jax.nn.log_sigmoid(jnp.stack([-base.logits, base.logits], -1))
        else:
            logs = jnp.log(jnp.where(counts > 0, jnp.stack([1 - base.probs, base.probs], -1), 1))
    elif type(base) is dist.MultinomialLogits:
        counts, logs = value, jax.nn.log_softmax(base.logits)
    elif type(base) is dist.MultinomialProbs:
        counts, logs = value, jnp.log(jnp.where(value > 0, base.probs, 1))
    else:
        return None
    counts = counts if site.scale is None else counts * jnp.asarray(site.scale)[..., None]
    counts = jnp.where(jnp.asarray(site.mask)[..., None], counts, 0)
    counts = jnp.broadcast_to(counts, site.shape + counts.shape[-1:])
    return counts, jnp.where(counts > 0, counts * logs, 0)


def _leaves(name: str, value: Tree) -> list[tuple[str, Tree]]:
    return [
        (name + jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(value)
    ]


def plate_names(msg: Message, batch_ndim: int) -> dict[int, str]:
    frames = msg["cond_indep_stack"]
    shape = getattr(msg["value"], "shape", ())
    axes = {batch_ndim + frame.dim: frame for frame in frames}
    return {
        axis: frame.name
        for axis, frame in axes.items()
        if 0 <= axis < len(shape) and shape[axis] == frame.size
    }


def unravel(latents: Mapping[str, Latent], position: jax.Array) -> dict[str, jax.Array]:
    return {name: position[at.index].reshape(at.shape) for name, at in latents.items()}
