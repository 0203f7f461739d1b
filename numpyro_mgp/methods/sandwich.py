"""The open-faced sandwich adjustment of Shaby (2014)."""

from dataclasses import dataclass, replace

import numpy as np

from numpyro_mgp.compute.runtime import parallel_map
from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.data.call import Args, Kwargs
from numpyro_mgp.errors import ModelError, check_memory
from numpyro_mgp.fits.attributes import Attributes
from numpyro_mgp.fitting.report import report
from numpyro_mgp.jobs import Job, Tasks
from numpyro_mgp.jobs.draws import Attrs, Draws
from numpyro_mgp.mcmc.nuts import NutsSampler
from numpyro_mgp.methods.adjusted import Adjusted, check_prior
from numpyro_mgp.resampling.bags import Bags
from numpyro_mgp.resampling.score_variance import score_variance
from numpyro_mgp.resampling.weights import Multinomial
from numpyro_mgp.structure.counted import Counted
from numpyro_mgp.structure.influence import prior_pull, scores
from numpyro_mgp.structure.owners import Structure

_MIN_DRAWS, _DRAWS_PER_PARAMETER = 2000, 20
_REMEDY = "Use `bag`, or `tighten` a bagged fit."


@dataclass(frozen=True, eq=False)
class Sandwich(Adjusted):
    """Posterior draws, stretched so that their covariance is the sandwich covariance.

    That repairs the shape too, so every contrast and level is right in large samples.

    Args:
        model: a NumPyro model, or a NUTS or HMC kernel that holds one.
        groups, strata, block_size, frequencies: the independent units, as for `bag`.
        num_samples, functional, num_warmup, burn_in, data_sites, global_sites, coords, dims,
            progress_bar: as for `Bayes`. ``log_likelihood`` is refused.

    Returns:
        A method, whose `run` gives InferenceData without the local latents.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(y):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 100))
        ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
        >>> y = np.tile([-3.0, 3.0], 50)  # three times the noise that the model claims
        >>> fit = mgp.Sandwich(model).run(jax.random.key(0), y)
        >>> round(float(fit.posterior["mu"].std()), 1)  # the posterior's is 0.1
        0.3
    """

    def sample(self, seed: Seed, args: Args, kwargs: Kwargs) -> Draws:
        sampler = self.checked_sampler(args, kwargs)
        _check_regular(sampler)
        structure, sizes = sampler.structure, sampler.sizes
        values = sizes["num_parameters"] * len(structure.term_owners)
        check_memory(48 * values, "The scores", "Use `tighten` on a bagged fit.")
        count = max(self.num_samples, _MIN_DRAWS, _DRAWS_PER_PARAMETER * sizes["num_parameters"])
        job = Job(seed, None, count, Tasks(self.progress_bar))
        positions, stats, attrs, _ = sampler.positions(job)
        positions, prior = _adjust(structure, positions, Attributes(sizes).sizes.inflation())
        check_prior(Attributes(prior))
        kept = np.arange(self.num_samples) * count // self.num_samples
        # The energies belong to the draws as they were.
        stats = {name: x[kept] for name, x in stats.items() if name not in ("lp", "energy")}
        draws = report(
            sampler, replace(job, num_draws=self.num_samples), positions[kept], stats, attrs
        )
        return draws.without_role("local").with_attrs(method="Sandwich", **sizes, **prior)


def _adjust(
    structure: Structure, positions: np.ndarray, inflation: float
) -> tuple[np.ndarray, Attrs]:
    """Positions with the global parameters stretched, and the prior's attributes."""
    is_global, centre = structure.parameter_owners < 0, positions.mean(0)
    centred = (positions - centre)[:, is_global]
    root = np.linalg.qr(centred / np.sqrt(len(centred)), mode="r").T
    white = np.linalg.solve(root, centred.T).T
    counted = Counted(structure.probe, structure)
    halves = parallel_map(lambda half: scores(counted, half, root), np.array_split(positions, 2))
    variance = score_variance(structure.units, counted.owners, [by_term for by_term, _ in halves])
    prior = prior_pull(structure, centre, root)
    meat = inflation * variance + prior.curvature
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


def _check_regular(sampler: NutsSampler) -> None:
    structure, model = sampler.structure, sampler.probe.model
    if structure.local_sites and structure.units.second is not None:
        raise ModelError(
            f"Sites {structure.local_sites} join the rows of two-way clusters, so no row has a "
            f"score of its own. {_REMEDY}"
        )
    for name in structure.rows.sites:
        if any(bound is None for bound in model.known["bounds"].get(name, ())):
            raise ModelError(
                f"The support of site '{name}' depends on the parameters, so its scores do not "
                "show their sampling variance. Use `bag`."
            )
    if starved := sampler.starved_site(Bags(sampler.units, Seed((0,)), weighting=Multinomial())):
        raise ModelError(
            f"Some values of site '{starved}' rest on a handful of {sampler.units.kind}, so their "
            f"sandwich variance would be far too small. {_REMEDY}"
        )
