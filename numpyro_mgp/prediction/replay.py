"""Run a model on any rows, with its parameters set to a fit's draws."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import KEY, as_key
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.data.call import Call
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.jobs.draws import saved_name
from numpyro_mgp.model.site_tables import plate_names
from numpyro_mgp.model.sites import Message, Site, is_latent, read_site, run_model
from numpyro_mgp.model.traced import on_first_form

ModelTrace = dict[str, Message]
NO_KEY = np.zeros(2, np.uint32)  # for a program whose result is not random


class Saved(NamedTuple):
    """What a replay needs of a fit. Names are those of its variables."""

    draws: Mapping[str, np.ndarray]  # with one draw in each row
    observed: Mapping[str, np.ndarray]
    inputs: Mapping[str, Any] | None  # its `fingerprint`, if this library made it


class OutcomeInfo(NamedTuple):
    shape: tuple[int, ...]  # of its log-density terms
    event_shape: tuple[int, ...]
    is_given: bool
    is_discrete: bool
    num_classes: int  # 0 unless it has a fixed list of values
    plates: Mapping[int, str]
    is_scaled: bool


class LocalSite(NamedTuple):
    axis: int  # along which the groups lie
    shape: tuple[int, ...]  # on the unconstrained scale


@dataclass(frozen=True)
class Replay:
    call: Call
    draws: Mapping[str, np.ndarray]  # of the latent sites that the fit supplies
    outcomes: Mapping[str, OutcomeInfo]
    factors: Mapping[str, tuple[int, ...]]
    local: Mapping[str, LocalSite]  # the latent sites that are drawn anew

    @classmethod
    def create(cls, call: Call, saved: Saved, fresh: Collection[str] = ()) -> "Replay":
        """``fresh`` names the plates or sites whose latents are not taken from the fit."""
        return on_first_form(call, lambda form: _inspect(form, saved, fresh))

    @property
    def num_draws(self) -> int:
        return len(next(iter(self.draws.values()), ()))

    def take(self, index: Any) -> dict[str, np.ndarray]:
        return {name: values[index] for name, values in self.draws.items()}

    def trace(
        self, values: Any, key: jax.Array, free: Mapping[str, Any] | None = None
    ) -> ModelTrace:
        """``free`` sets local sites on the unconstrained scale; the rest are drawn."""

        def substitute_fn(msg: Message) -> Any:
            if is_latent(msg) and free and msg["name"] in free:
                return dist.biject_to(msg["fn"].support)(free[msg["name"]])
            return values.get(msg["name"]) if is_latent(msg) else None

        return run_model(self.call, substitute_fn, key)

    def program(self, fn: Callable[..., Any], *more: Any) -> Program:
        """The program of ``fn(trace, key, *more)``, which takes one draw, a key and ``more``."""

        def apply(values: Any, key: Any, *more: Any) -> Any:
            first, second = jax.random.split(as_key(key))
            return fn(self.trace(values, first), second, *more)

        return Program.trace(apply, self.take(0), KEY, *more)

    def with_arguments(self, change: Callable[[Any], Any]) -> "Replay":
        args, kwargs = jax.tree.map(change, (self.call.args, dict(self.call.kwargs)))
        return replace(self, call=replace(self.call, args=args, kwargs=kwargs))


def log_density(site: Site, value: jax.Array) -> jax.Array:
    """The terms at other values, with no mask or scale, and -inf outside the support."""
    support = site.base.support
    inside = support(value)
    usable = inside.reshape(inside.shape + (1,) * site.base.event_dim)
    safe = jnp.where(usable, value, support.feasible_like(value))
    terms = site.base.log_prob(safe.astype(int) if support.is_discrete else safe)
    return jnp.broadcast_to(jnp.where(inside, terms, -jnp.inf), site.shape)


def given_outcome(msg: Message, outcome: OutcomeInfo) -> tuple[Site, jax.Array, jax.Array]:
    """The site, its values or NaN for those not given, and points that can stand in for them."""
    site, shape = read_site(msg), outcome.shape + outcome.event_shape
    value = jnp.asarray(msg["value"] if outcome.is_given else np.nan, float)
    return site, jnp.broadcast_to(value, shape), site.base.support.feasible_like(jnp.ones(shape))


def _inspect(call: Call, saved: Saved, fresh: Collection[str]) -> Replay:
    draws: dict[str, np.ndarray] = {}
    outcomes, factors, local = {}, {}, {}

    def axis_of(msg: Message, ndim: int) -> int | None:
        frames = [frame for frame in msg["cond_indep_stack"] if frame.name in fresh]
        return ndim + frames[0].dim if frames else 0 if msg["name"] in fresh else None

    def substitute_fn(msg: Message) -> Any:
        if not is_latent(msg) or saved_name(name := msg["name"]) in saved.observed:
            return None
        values = saved.draws.get(name, saved.draws.get(saved_name(name)))
        if axis_of(msg, 0) is not None or (values is None and not saved.observed):
            return None
        draws[name] = _checked(msg, values)
        return jnp.asarray(draws[name][0])

    def read() -> None:
        for name, msg in run_model(call, substitute_fn, 0).items():
            if msg["type"] != "sample" or name in draws:
                continue
            site = read_site(msg)
            axis = axis_of(msg, len(site.shape) - site.event_ndim)
            if isinstance(site.base, dist.Unit):
                factors[name] = site.shape
            elif is_latent(msg) and axis is not None and saved_name(name) not in saved.observed:
                local[name] = _local(name, site, axis)
            else:
                outcomes[name] = _outcome(msg, site)

    jax.eval_shape(read)
    if not outcomes:
        raise ModelError(
            "The model has no outcome with a distribution to predict from. A loss or a "
            "`factor` defines none; write it as `numpyro.sample(name, distribution, obs=y)`."
        )
    if not draws:
        raise DataError(
            f"The fit has {list(saved.draws)}, and none is a latent site of this model. "
            "Pass the model that made the fit."
        )
    return Replay(call, draws, outcomes, factors, local)


def _checked(msg: Message, values: np.ndarray | None) -> np.ndarray:
    name, shape = msg["name"], msg["kwargs"]["sample_shape"] + msg["fn"].shape()
    if values is None:
        raise DataError(
            f"The fit has no draws of site '{name}'. Pass the model that made the fit, or use "
            "`NewGroups` if the site belongs to groups that the fit has not seen."
        )
    if values.shape[1:] != shape:
        raise DataError(
            f"Site '{name}' has shape {shape} for these arguments, but {values.shape[1:]} in "
            "the fit. Pass the columns that the fit had, or use `NewGroups` for new groups."
        )
    return values.astype(float_dtype()) if values.dtype.kind == "f" else values


def _local(name: str, site: Site, axis: int) -> LocalSite:
    if site.base.support.is_discrete or not jnp.ndim(site.value):
        raise ModelError(
            f"Site '{name}' is not a continuous array with values for each group. Name the "
            "plate of the groups, or the latent sites in it."
        )
    return LocalSite(axis, dist.biject_to(site.base.support).inverse_shape(site.value.shape))


def _outcome(msg: Message, site: Site) -> OutcomeInfo:
    base, classes = site.base, 0
    if isinstance(base, dist.BernoulliLogits | dist.BernoulliProbs):
        classes = 2
    elif isinstance(base, dist.CategoricalLogits | dist.CategoricalProbs):
        classes = base.probs.shape[-1]
    plates = plate_names(msg, len(site.shape) - site.event_ndim)
    flags = msg["is_observed"], base.support.is_discrete
    return OutcomeInfo(
        site.shape, base.event_shape, *flags, classes, plates, site.scale is not None
    )
