"""Each unit's local latents, integrated out given the global parameters, and drawn again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import lax

from numpyro_mgp.compute.batching import chunks
from numpyro_mgp.compute.quadrature import MAX_STEPS, Cubature, Integrand, Peaks, find_peaks
from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import KEY, as_key
from numpyro_mgp.compute.tracing import Program, run
from numpyro_mgp.compute.tracing.dependence import NOBODY
from numpyro_mgp.compute.tracing.derivatives import has_forward_mode, has_reverse_mode
from numpyro_mgp.compute.trees import Array, Tree
from numpyro_mgp.structure.effects import components
from numpyro_mgp.structure.owners import Structure

# Nodes for each latent. The first is for Gaussians, where it gives two exact derivatives too.
ORDERS = (3, 5, 7, 9, 13, 19, 27, 39)
GAUSSIAN = ORDERS[0]
MAX_LATENTS = 4
_MAX_NODES, _MAX_VALUES = 9**3, 2**26
_CHUNK = 16  # nodes in one call of a check
_METROPOLIS_STEPS = 12
_RIVAL = np.log(0.05)  # the least mass of a second mode that matters, beside the first's

# From the unconstrained values of all latent sites to the terms of the density, both by site.
Terms = Callable[[Mapping[str, jax.Array]], Mapping[str, jax.Array]]


@dataclass(frozen=True, eq=False)
class Integral:
    """One integral for each unit, then one for each set of local values that no datum reads."""

    structure: Structure

    @cached_property
    def _owners(self) -> tuple[np.ndarray, np.ndarray]:
        """The integral of each parameter and of each term, or NOBODY."""
        structure, model = self.structure, self.structure.probe.model
        owners, terms = structure.parameter_owners.copy(), structure.term_owners
        if (idle := model.mask_of(structure.local_sites) & (owners < 0)).any():
            matrix = model.dependence.matrix[:, np.flatnonzero(idle)]
            owners[idle] = structure.units.count + components(matrix.T.tocsr())
            found = model.dependence.output_owners(np.where(idle, owners, NOBODY))
            terms = np.where(terms < 0, found, terms)
        return owners, terms

    @property
    def is_global(self) -> np.ndarray:
        return self._owners[0] < 0

    @property
    def is_prior(self) -> np.ndarray:
        """Which terms lie outside all the integrals."""
        return self._owners[1] < 0

    @cached_property
    def slots(self) -> np.ndarray:
        """By (latent, integral), its place in the position, or NOBODY if a unit has fewer."""
        places = np.flatnonzero(~self.is_global)
        owners = self._owners[0][places]
        ranks = pd.Series(owners).groupby(owners).cumcount().to_numpy()
        slots = np.full((ranks.max() + 1, self._owners[1].max() + 1), NOBODY)
        slots[ranks, owners] = places
        return slots

    @cached_property
    def obstacle(self) -> str | None:
        """Why there is no such integral, if the model alone shows that."""
        units, terms = self.structure.units, self.structure.probe.model.terms
        if units.second is not None:
            return "they join the rows of two-way clusters"
        if (most := np.bincount(self._owners[0][~self.is_global]).max()) > MAX_LATENTS:
            return f"one unit has {most} of them, and quadrature takes {MAX_LATENTS}"
        if not self.is_global.any():
            return "the units share no parameter"
        if not (has_forward_mode(terms) and has_reverse_mode(terms)):
            return "the model has only one mode of differentiation"
        return None if self.orders else "the nodes would not fit in memory"

    @property
    def orders(self) -> list[int]:
        """Those that a fit can afford."""
        most = min(_MAX_NODES, _MAX_VALUES // self.structure.probe.model.terms.size)
        return [order for order in ORDERS[:-1] if order ** len(self.slots) <= most]

    @cached_property
    def first_order(self) -> int:
        """The one to try first. A Gaussian has the same Newton expansion at every point."""
        theta = self.structure.probe.position[self.is_global]
        a, b = (self._trial(theta, self._start + shift, GAUSSIAN, 1)[1] for shift in (0, 0.7))
        if np.allclose(a.root, b.root, 1e-4, 1e-5 * np.abs(a.root).max()) and (
            (_distances(a, b) < 0.05).all()
        ):
            return GAUSSIAN
        return max(x for x in self.orders if x <= {1: 9, 2: 7}.get(len(self.slots), 5))

    def position(self, theta: Array, latents: Array | None = None) -> jax.Array:
        """The whole model's, from the global parameters and values by (latent, integral)."""
        latents = self._start if latents is None else latents
        places = np.append(np.flatnonzero(self.is_global), self.slots)
        return jnp.append(theta, latents)[np.argsort(places)[np.sum(places < 0) :]]

    def log_likelihoods(
        self, theta: jax.Array, order: int, terms: Terms | None = None
    ) -> jax.Array:
        """Each integral's log. Its nodes stay put under derivatives, by Fisher's identity."""
        peaks = self._peaks(self._integrand(lax.stop_gradient(theta), terms), order)
        rule = Cubature.gauss_hermite(order, len(self.slots))
        return peaks.log_integrals(self._integrand(theta, terms), jax.tree.map(jnp.asarray, rule))

    def sampler(self, order: int) -> Program:
        """Global parameters, a key and the terms' weights -> a position with new latents."""

        def draw(theta: jax.Array, key: jax.Array, weights: Tree) -> jax.Array:
            integrand = self._integrand(theta, None, self.structure.probe.split(weights))
            steps = 0 if order == GAUSSIAN else _METROPOLIS_STEPS
            latents = self._peaks(integrand, order).draw(as_key(key), integrand, steps)
            return self.position(theta, latents)

        weights = jax.ShapeDtypeStruct(self.is_prior.shape, float_dtype())
        return Program.trace(draw, self.theta_shape, KEY, weights).fold()

    def totals(self, thetas: np.ndarray, order: int) -> np.ndarray:
        """For a check: the sum of the logs at each of these points, as a fit would compute it."""
        steps = 1 if order == GAUSSIAN else MAX_STEPS
        return np.array([self._trial(x, self._start, order, steps)[0].sum() for x in thetas])

    def has_second_mode(self, theta: np.ndarray, order: int) -> bool:
        """Two orders can agree and both miss a mode, which a start on its side finds."""
        mass, peaks = self._trial(theta, self._start, order, MAX_STEPS)
        reach = 3 * (peaks.mode.std(1, keepdims=True) + np.linalg.norm(peaks.root, axis=1))
        for side in np.concatenate([np.eye(len(reach)), -np.eye(len(reach))]):
            other, rival = self._trial(theta, peaks.mode + side[:, None] * reach, order, MAX_STEPS)
            if np.any((_distances(peaks, rival) > 1) & (other - mass > _RIVAL)):
                return True
        return False

    @property
    def theta_shape(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((int(self.is_global.sum()),), float_dtype())

    @property
    def _start(self) -> np.ndarray:
        values = self.structure.probe.position[self.slots]
        return np.where(self.slots < 0, 0, values).astype(float_dtype())

    @cached_property
    def _terms(self) -> Program:
        model, names = self.structure.probe.model, self._term_owners
        with jax.core.eval_context():  # since its first use may be within a trace
            return model.terms_by_site(model.call, {}).select(lambda x: {k: x[k] for k in names})

    @cached_property
    def _term_owners(self) -> dict[str, np.ndarray]:
        by_site = self.structure.probe.split(self._owners[1])
        return {name: owners for name, owners in by_site.items() if (owners >= 0).any()}

    def _integrand(self, theta: jax.Array, terms: Terms | None, weights: Tree = None) -> Integrand:
        model, local = self.structure.probe.model, self.structure.local_sites
        held = model.unravel(self.position(theta))
        places: Tree = np.zeros(model.size + 1, int)
        places[self.slots.ravel()] = np.arange(self.slots.size)
        places = model.unravel(places)

        def integrand(latents: jax.Array) -> jax.Array:
            values = held | {name: latents.ravel()[places[name]] for name in local}
            found = terms(values) if terms else self._terms(values, {})
            # A unit with fewer latents has standard Normal ones in the other slots.
            total = jnp.sum(jax.scipy.stats.norm.logpdf(latents) * (self.slots < 0), 0)
            for name, owners in self._term_owners.items():
                own = found[name] if weights is None else weights[name] * found[name]
                total += jax.ops.segment_sum(own.ravel(), owners.ravel(), len(total))
            return total

        return integrand

    def _peaks(self, integrand: Integrand, order: int) -> Peaks:
        steps = 1 if order == GAUSSIAN else MAX_STEPS
        return lax.stop_gradient(find_peaks(integrand, jnp.asarray(self._start), steps))

    def _trial(
        self, theta: np.ndarray, start: Array, order: int, steps: int
    ) -> tuple[np.ndarray, Peaks]:
        """The logs and the peaks, a few nodes at a time, so that one program serves any order."""
        rule, parts = Cubature.gauss_hermite(order, len(start)), []
        for chunk in chunks(len(rule.nodes), _CHUNK):
            weights = np.where(np.diff(chunk, prepend=-1) > 0, rule.log_weights[chunk], -np.inf)
            floats = (x.astype(float_dtype()) for x in (theta, start, rule.nodes[chunk], weights))
            part, peaks = run(self._trial_program, *floats, np.int32(steps), hot=True)
            parts.append(part.astype(float))
        with np.errstate(invalid="ignore"):
            return np.logaddexp.reduce(parts), peaks

    @cached_property
    def _trial_program(self) -> Program:
        def trial(theta: Tree, start: Tree, nodes: Tree, weights: Tree, steps: Tree) -> Tree:
            peaks = find_peaks(integrand := self._integrand(theta, None), start, steps)
            return peaks.log_integrals(integrand, Cubature(nodes, weights)), peaks

        rule = (np.zeros(x, float_dtype()) for x in ((_CHUNK, len(self.slots)), _CHUNK))
        return Program.trace(trial, self.theta_shape, self._start, *rule, np.int32(0)).fold()


def _distances(a: Peaks, b: Peaks) -> np.ndarray:
    """Between the modes, in the first's SDs."""
    with np.errstate(all="ignore"):
        return np.abs((a.mode - b.mode) / np.linalg.norm(a.root, axis=1)).max(0)
