"""Run a model on any rows, with its parameters set to a fit's draws."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import KEY, as_key
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.trees import Array, Tree
from numpyro_mgp.data.fingerprint import Fingerprint
from numpyro_mgp.data.record import Record
from numpyro_mgp.errors import DataError, ModelError
from numpyro_mgp.fitting.means import parts_of
from numpyro_mgp.fitting.preprocessing import ModelTrace, Point, Rerun, TraceFn
from numpyro_mgp.jobs.draws import saved_name
from numpyro_mgp.model.site_tables import plate_names
from numpyro_mgp.model.sites import Message, Site, is_label, is_latent, read_site

NO_KEY = np.zeros(2, np.uint32)  # for a program whose result is not random


class Saved(NamedTuple):
    """What a replay needs of a fit. Names are those of its variables."""

    draws: Mapping[str, np.ndarray]  # with one draw in each row
    observed: Mapping[str, np.ndarray]
    inputs: Fingerprint | None  # these two, if this library made it
    record: Record | None

    @property
    def points(self) -> list[Point]:
        """The first draw and the last."""
        names = [name for name in self.draws if name not in self.observed]
        draws = ({name: _in_precision(self.draws[name][i]) for name in names} for i in (0, -1))
        return [Point(values, {}, NO_KEY) for values in draws]


class OutcomeInfo(NamedTuple):
    shape: tuple[int, ...]  # of its log-density terms
    event_shape: tuple[int, ...]
    is_given: bool
    is_discrete: bool
    num_classes: int  # 0 unless it has a fixed list of values
    plates: Mapping[int, str]
    is_scaled: bool
    is_censored: bool


class LocalSite(NamedTuple):
    axis: int  # along which the groups lie
    shape: tuple[int, ...]  # on the unconstrained scale


@dataclass(frozen=True)
class Replay:
    trace_fn: TraceFn
    draws: dict[str, np.ndarray]  # of the latent sites that the fit supplies
    outcomes: dict[str, OutcomeInfo]
    factors: dict[str, tuple[int, ...]]
    local: dict[str, LocalSite]  # the latent sites that are drawn anew

    @classmethod
    def create(cls, trace_fn: TraceFn, rerun: Rerun, saved: Saved) -> "Replay":
        """``rerun`` says which latents are not taken from the fit."""
        replay, point = cls(trace_fn, {}, {}, {}, {}), saved.points[0]

        def read(point: Point) -> None:
            for msg in trace_fn(point._replace(key=as_key(point.key))).values():
                if msg["type"] == "sample":
                    replay._add(msg, rerun, point, saved)

        jax.eval_shape(read, point)
        if not replay.outcomes:
            raise ModelError(
                "The model has no outcome with a distribution to predict from. A loss or a "
                "`factor` defines none; write it as `numpyro.sample(name, distribution, obs=y)`."
            )
        if not replay.draws:
            raise DataError(
                f"The fit has {list(saved.draws)}, and none is a latent site of this model. "
                "Pass the model that made the fit."
            )
        if any(0 in outcome.shape for outcome in replay.outcomes.values()):
            raise DataError("The arguments hold no rows. Pass at least one.")
        return replay

    def _add(self, msg: Message, rerun: Rerun, point: Point, saved: Saved) -> None:
        name, stored = msg["name"], saved_name(msg["name"])
        if rerun.is_shared(msg, point):
            self.draws[stored] = _in_precision(saved.draws[stored])
            return
        site, is_unknown = read_site(msg), is_latent(msg) and stored not in saved.observed
        if isinstance(site.base, dist.Unit):
            self.factors[name] = site.shape
        elif is_unknown and is_label(msg) and saved.observed and not rerun.is_fresh(msg):
            raise ModelError(
                f"The fit has no draws of site '{name}', a discrete latent, which a fit sums out. "
                "Use NumPyro's `Predictive`, or write the outcome as a `dist.MixtureSameFamily`."
            )
        elif is_unknown and rerun.is_fresh(msg):
            dims = [frame.dim for frame in msg["cond_indep_stack"] if frame.name in rerun.fresh]
            axis = len(site.shape) - site.event_ndim + dims[0] if dims else 0
            self.local[name] = _local(name, site, axis)
        elif is_unknown and saved.observed:
            raise DataError(
                f"The fit has no draws of site '{name}'. Pass the model that made the fit, or use "
                "`NewGroups` if the site belongs to groups that the fit has not seen."
            )
        else:
            self.outcomes[name] = _outcome(msg, site)

    @property
    def num_draws(self) -> int:
        return len(next(iter(self.draws.values()), ()))

    def take(self, index: int | np.ndarray) -> dict[str, np.ndarray]:
        return {name: values[index] for name, values in self.draws.items()}

    def trace(
        self, values: Tree, key: jax.Array, free: Mapping[str, Array] | None = None
    ) -> ModelTrace:
        """``free`` sets local sites on the unconstrained scale; the rest are drawn."""
        return self.trace_fn(Point(values, free or {}, key))

    def program(self, fn: Callable[..., Tree], *more: Tree) -> Program:
        """The program of ``fn(trace, key, *more)``, which takes one draw, a key and ``more``."""

        def apply(values: Tree, key: jax.Array, *more: Tree) -> Tree:
            first, second = jax.random.split(as_key(key))
            return fn(self.trace(values, first), second, *more)

        return Program.trace(apply, self.take(0), KEY, *more)


def log_density(site: Site, value: jax.Array) -> jax.Array:
    """The terms at other values, with no mask or scale, and -inf outside the support."""
    support = site.base.support
    inside = support(value)
    usable = inside.reshape(inside.shape + (1,) * site.base.event_dim)
    safe = jnp.where(usable, value, support.feasible_like(value))
    terms = site.base.log_prob(safe.astype(int) if support.is_discrete else safe)
    return jnp.broadcast_to(jnp.where(inside, terms, -jnp.inf), site.shape)


class GivenOutcome(NamedTuple):
    site: Site
    value: jax.Array  # NaN where none was given
    point: jax.Array  # of the support, which can stand in for a value
    is_seen: jax.Array  # whether a term has a whole value, which no mask hides

    @property
    def filled(self) -> jax.Array:
        """The values that are seen, and the point for the rest."""
        seen = self.is_seen.reshape(self.site.shape + (1,) * self.site.base.event_dim)
        return jnp.where(seen, self.value, self.point)


def given_outcome(msg: Message, outcome: OutcomeInfo) -> GivenOutcome:
    site, shape = read_site(msg), outcome.shape + outcome.event_shape
    value = jnp.broadcast_to(
        jnp.asarray(msg["value"] if outcome.is_given else np.nan, float), shape
    )
    is_seen = site.mask & ~jnp.isnan(value).reshape(*site.shape, -1).any(-1)
    return GivenOutcome(site, value, site.base.support.feasible_like(jnp.ones(shape)), is_seen)


def _in_precision(values: np.ndarray) -> np.ndarray:
    return np.asarray(values, float_dtype() if values.dtype.kind == "f" else values.dtype)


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
    is_censored = any("Censored" in type(part).__name__ for part in parts_of(base))
    return OutcomeInfo(
        site.shape, base.event_shape, *flags, classes, plates, site.scale is not None, is_censored
    )
