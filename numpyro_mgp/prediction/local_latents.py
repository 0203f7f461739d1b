"""The local latents of new groups, given the global parameters and some of their data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.flatten_util import ravel_pytree

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.tracing.dependence import SEVERAL, Dependence
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.errors import ModelError
from numpyro_mgp.fitting.preprocessing import ModelTrace
from numpyro_mgp.model.sites import log_jacobian, read_site
from numpyro_mgp.prediction.replay import Replay, given_outcome, log_density

_MAX_STEPS = 50
_STEP_LENGTHS = 4.0 ** -np.arange(6)
_NUM_PROPOSALS = 32
_DF = 10  # of the proposal, whose tails must outweigh the target's


@dataclass(frozen=True)
class LocalLatents:
    """All of a group's latents make one row of a matrix, on the unconstrained scale."""

    replay: Replay

    @cached_property
    def shape(self) -> tuple[int, int]:
        sites = self.replay.local
        counts = {name: site.shape[site.axis] for name, site in sites.items()}
        if len(set(counts.values())) > 1:
            raise ModelError(f"The local sites have {counts} groups. Name those of one level.")
        (count,) = set(counts.values())
        return count, sum(int(np.prod(site.shape)) for site in sites.values()) // count

    def unpack(self, z: jax.Array) -> dict[str, jax.Array]:
        values, stop = {}, 0
        for name, (axis, shape) in self.replay.local.items():
            own = shape[:axis] + shape[axis + 1 :]
            part = z[:, stop : (stop := stop + int(np.prod(own)))]
            values[name] = jnp.moveaxis(part.reshape(len(z), *own), 0, axis)
        return values

    def from_prior(self, trace: ModelTrace) -> jax.Array:
        parts = []
        for name, (axis, _) in self.replay.local.items():
            free = dist.biject_to(trace[name]["fn"].support).inv(trace[name]["value"])
            parts.append(jnp.moveaxis(free, axis, 0).reshape(self.shape[0], -1))
        return jnp.concatenate(parts, 1)

    def terms(self, values: Tree, z: jax.Array, everywhere: bool = False) -> dict[str, jax.Array]:
        """The local priors and the likelihood. ``everywhere`` scores unobserved rows too."""
        replay, free = self.replay, self.unpack(z)
        trace, terms = replay.trace(values, jax.random.key(0), free), {}
        for name in replay.local:
            site = read_site(trace[name])
            terms[name] = site.log_prob() + log_jacobian(site, free[name])
        for name in replay.factors:
            terms[name] = read_site(trace[name]).log_prob()
        for name, outcome in replay.outcomes.items():
            given = given_outcome(trace[name], outcome)
            found = log_density(given.site, given.point if everywhere else given.filled)
            scale = 1 if given.site.scale is None else given.site.scale
            terms[name] = found if everywhere else jnp.where(given.is_seen, scale * found, 0)
        return terms

    @cached_property
    def owners(self) -> dict[str, np.ndarray]:
        """The group of each term, or -1 for one that no local latent moves."""
        (count, size), values = self.shape, self.replay.take(0)
        z = jax.ShapeDtypeStruct(self.shape, float_dtype())
        program = Program.trace(lambda values, z: self.terms(values, z, True), values, z).fold()
        dependence = Dependence.of(program, program.graph.inputs[-1:])
        flat, shapes = dependence.output_owners(np.arange(count).repeat(size)), program.shapes
        stops = np.cumsum([x.size for x in shapes.values()])
        owners = {
            k: x.reshape(shapes[k].shape)
            for k, x in zip(shapes, np.split(flat, stops[:-1]), strict=True)
        }
        for name, found in owners.items():
            if (found == SEVERAL).any():
                raise ModelError(
                    f"Site '{name}' links the latents of different groups, so new groups are not "
                    "independent. Name the plate or sites of one level of groups."
                )
        return owners

    def given_data(self, values: Tree, key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A draw, each group's log evidence, and the effective share of its proposals.

        Proposals come from a Student-t at each group's mode, and one is picked by weight.
        """
        (count, size), keys = self.shape, jax.random.split(key, 4)
        owners = np.concatenate([x.ravel() for x in self.owners.values()])

        def by_group(z: jax.Array) -> jax.Array:
            found = jax.ops.segment_sum(ravel_pytree(self.terms(values, z))[0], owners, count)
            return jnp.where(jnp.isnan(found), -jnp.inf, found)

        prior = jax.vmap(lambda key: self.from_prior(self.replay.trace(values, key)))
        starts = prior(jax.random.split(keys[0], _NUM_PROPOSALS))
        mode, root = _modes(
            by_group, _pick(starts, jax.vmap(by_group)(starts).argmax(0)), starts.std(0)
        )
        noise = jax.random.normal(keys[1], (_NUM_PROPOSALS, count, size + _DF))
        steps = noise[..., :size] / jnp.sqrt(jnp.mean(noise[..., size:] ** 2, -1, keepdims=True))
        proposals = mode + jnp.einsum("gij,rgj->rgi", root, steps)
        proposal = dist.MultivariateStudentT(_DF, jnp.zeros(size), jnp.eye(size)).log_prob(steps)
        weights = jax.vmap(by_group)(proposals) - proposal + jnp.linalg.slogdet(root)[1]
        total = jax.nn.logsumexp(weights, 0)
        share = jnp.exp(2 * total - jax.nn.logsumexp(2 * weights, 0)) / _NUM_PROPOSALS
        z = _pick(proposals, jax.random.categorical(keys[2], weights, axis=0))
        return z, total - np.log(_NUM_PROPOSALS), share


def _pick(options: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(options, index[None, :, None], 0)[0]


def _modes(
    by_group: Callable[[jax.Array], jax.Array], start: jax.Array, scale: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Newton's method for all groups at once, and the roots of their covariances."""
    gradient = jax.grad(lambda z: by_group(z).sum())

    def step(carry: Tree) -> Tree:
        z, _, _, count = carry
        slope, curve = jax.linearize(gradient, z)
        # Groups are independent, so one product gives a column of every group's Hessian.
        hessian = jax.vmap(lambda e: curve(e * scale) * scale, 0, 1)(jnp.eye(z.shape[1]))
        values, vectors = jnp.linalg.eigh(-hessian)
        root = scale[..., None] * vectors * lax.rsqrt(jnp.maximum(jnp.abs(values), 0.25))[:, None]
        white = jnp.einsum("gi,gij->gj", slope, root)
        moves = np.append(_STEP_LENGTHS, 0)[:, None, None] * jnp.einsum("gij,gj->gi", root, white)
        heights = jax.vmap(by_group)(options := z + moves.astype(z.dtype))
        return (
            _pick(options, heights.argmax(0)),
            root,
            jnp.max(heights.max(0) - heights[-1]),
            count + 1,
        )

    first = start, jnp.zeros(start.shape + start.shape[1:]), jnp.inf, 0
    return lax.while_loop(lambda c: (c[2] > 0.02) & (c[3] < _MAX_STEPS), step, first)[:2]
