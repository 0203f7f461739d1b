"""Sum a model's discrete latents out, within each entry of their plates."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.primitives import CondIndepStackFrame, Messenger

from numpyro_mgp.data.call import Call
from numpyro_mgp.model.numpyro_internals import enumerated, partial_sum, runs_backwards
from numpyro_mgp.model.sites import FixedParams, Message, is_label, is_latent

# NumPyro's prefix for the first steps of a `scan`, which it enumerates as sites of their own.
_EARLIER = "_PREV_"


class Sum(NamedTuple):
    """Sites that labels join, and the plates whose entries stay independent."""

    sites: list[str]
    plates: list[CondIndepStackFrame]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(plate.size for plate in self.plates)


@dataclass(frozen=True)
class Enumeration:
    call: Call
    trace: Mapping[str, Message]  # of an ordinary run, whose continuous latents are kept

    @cached_property
    def sums(self) -> list[Sum]:
        """One for each set of plates."""
        joined: list[set[str]] = []
        for name, msg in self._run.items():
            if linked := self._labels_in(msg):
                linked |= {_site_of(name)}
                overlapping = [names for names in joined if names & linked]
                joined = [x for x in joined if x not in overlapping] + [linked.union(*overlapping)]
        by_plates: dict[tuple[CondIndepStackFrame, ...], set[str]] = {}
        for names in joined:
            stacks = (set(self.trace[k]["cond_indep_stack"]) for k in names & self._labels)
            plates = tuple(sorted(set.intersection(*stacks), key=lambda plate: plate.dim))
            by_plates.setdefault(plates, set()).update(names)
        return [Sum([k for k in self.trace if k in x], list(at)) for at, x in by_plates.items()]

    def terms(self, part: Sum, tilts: Mapping[str, jax.Array] | None = None) -> jax.Array:
        names = [plate.name for plate in part.plates]
        model = _Part(self._model, part.sites, names, tilts or {})
        with handlers.block():
            return jnp.broadcast_to(partial_sum(model, self.call, names), part.shape)

    def probabilities(self, part: Sum) -> dict[str, jax.Array]:
        """Of each label's values, along a last axis, given the data and the other latents.

        They are the derivatives of the sum by terms that are added to the label's own.
        """
        labels = [name for name in part.sites if name in self._labels]
        forms = {name: msg for name, msg in self._run.items() if _site_of(name) in labels}
        zeros = {k: jnp.zeros_like(x["fn"].log_prob(x["value"]), float) for k, x in forms.items()}
        joint = jax.grad(lambda tilts: self.terms(part, tilts).sum())(zeros)

        def marginal(name: str) -> jax.Array:
            names = forms[name]["infer"]["dim_to_name"]
            others = tuple(axis for axis, k in names.items() if _site_of(k) in labels and k != name)
            own = next((axis for axis, k in names.items() if k == name), None)
            mass = joint[name].sum(others, keepdims=True)
            mass = mass[..., None] if own is None else jnp.moveaxis(mass, own, -1)
            return (mass / mass.sum(-1, keepdims=True)).reshape(-1, mass.shape[-1])

        found = {}
        for name in labels:
            steps = [marginal(form) for form in forms if _site_of(form) == name]
            mass = jnp.concatenate(steps[::-1] if forms[name]["is_reversed"] else steps)
            found[name] = mass.reshape(*jnp.shape(self.trace[name]["value"]), -1)
        return found

    def reads_labels(self, name: str) -> bool:
        """Whether a deterministic site has the axes of an enumeration."""

        def shapes(msg: Message) -> list[tuple[int, ...]]:
            found = list(map(jnp.shape, jax.tree.leaves(msg["value"])))
            if self.trace[name]["in_scan"]:  # which then has fewer steps, and pads its arrays
                return [tuple(size for size in shape[1:] if size > 1) for shape in found]
            return found

        return shapes(self._run[name]) != shapes(self.trace[name])

    @cached_property
    def _labels(self) -> set[str]:
        return {name for name, msg in self.trace.items() if is_label(msg)}

    def _labels_in(self, msg: Message) -> set[str]:
        if msg["type"] != "sample":
            return set()
        return self._labels & set(map(_site_of, [msg["name"], *msg["infer"]["name_to_dim"]]))

    @property
    def _model(self) -> Any:
        trace = self.trace
        values = {k: x["value"] for k, x in trace.items() if is_latent(x) and not is_label(x)}
        return enumerated(handlers.substitute(FixedParams(self.call), values), trace)

    @cached_property
    def _run(self) -> dict[str, Message]:
        """The trace in which each label takes all its values, along an axis of its own."""
        with handlers.block(), handlers.trace() as trace:
            partial_sum(_Part(self._model, self.trace, (), {}), self.call, ())
        return trace


def _site_of(name: str) -> str:
    return _site_of(name.removeprefix(_EARLIER)) if name.startswith(_EARLIER) else name


class _Part(Messenger):
    """Shows only some sites, adds to their terms, and hides the plates that are kept."""

    def __init__(
        self, fn: Any, sites: Collection[str], kept: Collection[str], tilts: Mapping[str, jax.Array]
    ) -> None:
        super().__init__(fn)
        self.sites, self.kept, self.tilts, self.is_reversed = sites, kept, tilts, False

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            self.is_reversed = runs_backwards(msg)
        if msg["type"] != "sample":
            return
        name, fn = msg["name"], msg["fn"]
        msg["stop"], msg["is_reversed"] = _site_of(name) not in self.sites, self.is_reversed
        msg["cond_indep_stack"] = [x for x in msg["cond_indep_stack"] if x.name not in self.kept]
        if name in self.tilts:
            msg["fn"] = SimpleNamespace(
                log_prob=lambda value: fn.log_prob(value) + self.tilts[name],
                batch_shape=fn.batch_shape,
                event_dim=fn.event_dim,
            )
