"""The open-faced sandwich adjustment of Shaby (2014)."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.ndimage import uniform_filter1d

from numpyro_mgp.compute.runtime import parallel_map
from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.errors import ModelError, check_memory
from numpyro_mgp.fitting.report import report
from numpyro_mgp.jobs import Job, Tasks
from numpyro_mgp.jobs.draws import Draws
from numpyro_mgp.methods.adjusted import Adjusted, check_prior
from numpyro_mgp.resampling import small_sample
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.units import Units
from numpyro_mgp.resampling.weights import Multinomial
from numpyro_mgp.structure.influence import prior_pull, scores
from numpyro_mgp.structure.owners import Structure

_MIN_DRAWS, _DRAWS_PER_PARAMETER = 2000, 20
_REMEDY = "Use `bag`, or `tighten` a bagged fit."


@dataclass(frozen=True, eq=False)
class Sandwich(Adjusted):
    """Posterior draws, stretched so that their covariance is the sandwich covariance.

    That repairs the shape too, so every contrast and level is right in large samples.
    Local latents are left out. It takes the options of `Bayes`, and `bag`'s ``groups``,
    ``strata`` and ``block_size``.
    """

    def sample(self, seed: Seed, args: Any, kwargs: Any) -> Draws:
        sampler = self.checked_sampler(args, kwargs)
        _check_regular(sampler)
        structure, sizes = sampler.structure, sampler.sizes
        values = sizes["num_parameters"] * len(structure.term_owners)
        check_memory(48 * values, "The scores", "Use `tighten` on a bagged fit.")
        count = max(self.num_samples, _MIN_DRAWS, _DRAWS_PER_PARAMETER * sizes["num_parameters"])
        job = Job(seed, None, count, Tasks(self.progress_bar))
        positions, stats, attrs = sampler.positions(job)
        positions, prior = _adjust(structure, positions, small_sample.inflation(sizes))
        check_prior(prior)
        kept = np.arange(self.num_samples) * count // self.num_samples
        # The energies belong to the draws as they were.
        stats = {name: x[kept] for name, x in stats.items() if name not in ("lp", "energy")}
        draws = report(
            sampler, replace(job, num_draws=self.num_samples), positions[kept], stats, attrs
        )
        return draws.without_role("local").with_attrs(method="Sandwich", **sizes, **prior)


def _adjust(structure: Structure, positions: np.ndarray, inflation: float) -> Any:
    """Positions with the global parameters stretched, and the prior's attributes."""
    is_global, centre = structure.parameter_owners < 0, positions.mean(0)
    centred = (positions - centre)[:, is_global]
    root = np.linalg.qr(centred / np.sqrt(len(centred)), mode="r").T
    white = np.linalg.solve(root, centred.T).T
    # Noise in the mean scores is independent between halves, so it cancels in their product.
    halves = parallel_map(lambda half: scores(structure, half, root), np.array_split(positions, 2))
    first, second = (_independent(structure.units, by_unit) for by_unit, _ in halves)
    prior = prior_pull(structure, centre, root)
    meat = inflation * (first.T @ second + second.T @ first) / 2 + prior.curvature
    bread = np.eye(len(root))
    if not structure.local_sites:  # whose own noise would swamp the gradients
        # By Stein's identity the draws' covariance with their gradients is −I, and for a
        # Gaussian posterior its Monte Carlo error is exactly that of their own covariance.
        gradients = np.concatenate([by_draw for _, by_draw in halves])
        bread = np.linalg.inv(-gradients.T @ white / len(white))
    values, vectors = np.linalg.eigh(bread @ meat @ bread.T)
    if values[0] < 1e-7 * values[-1]:
        moves = np.abs(root @ vectors[:, 0]) / np.linalg.norm(root, axis=1)
        name = structure.probe.model.latent_at(int(np.flatnonzero(is_global)[moves.argmax()]))
        raise ModelError(
            f"No unit's score for site '{name}' differs from another's, so its sandwich "
            f"variance is zero. {_REMEDY}"
        )
    adjusted = positions.copy()
    stretch = vectors * np.sqrt(values) @ vectors.T
    adjusted[:, is_global] = centre[is_global] + white @ stretch @ root.T
    return adjusted, prior.attrs


def _independent(units: Units, by_unit: np.ndarray) -> np.ndarray:
    """Vectors whose Gram matrix is the variance of the total score under this design."""
    means = np.array([np.bincount(units.strata, x) for x in by_unit.T]) / np.bincount(units.strata)
    centred, length = by_unit - means.T[units.strata], units.block_size or 1
    return np.sqrt(length) * uniform_filter1d(centred, length, axis=0, mode="wrap")


def _check_regular(sampler: Any) -> None:
    structure, model = sampler.structure, sampler.probe.model
    for name in structure.rows.sites:
        if any(bound is None for bound in model.known["bounds"].get(name, ())):
            raise ModelError(
                f"The support of site '{name}' depends on the parameters, so its scores do not "
                "show their sampling variance. Use `bag`."
            )
    if name := sampler.starved_site(Bags(sampler.units, Seed((0,)), weighting=Multinomial())):
        raise ModelError(
            f"Some values of site '{name}' rest on a handful of {sampler.units.kind}, so their "
            f"sandwich variance would be far too small. {_REMEDY}"
        )
