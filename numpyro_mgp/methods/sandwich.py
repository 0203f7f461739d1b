"""The open-faced sandwich adjustment of Shaby (2014)."""

from dataclasses import dataclass, replace

import numpy as np

from numpyro_mgp.compute.runtime import parallel_map
from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.data.call import Args, Kwargs
from numpyro_mgp.errors import ModelError, check_memory
from numpyro_mgp.fits.ranks import standardised
from numpyro_mgp.fits.reshaping import reshaped, student_factors
from numpyro_mgp.fits.uncertainty import is_informed, is_lone, with_prior
from numpyro_mgp.fitting.expansion import Expansion, FullData, Slopes
from numpyro_mgp.fitting.report import report
from numpyro_mgp.jobs import Job, Tasks
from numpyro_mgp.jobs.draws import Draws
from numpyro_mgp.mcmc.nuts import NutsSampler
from numpyro_mgp.methods.adjusted import Adjusted, check_prior
from numpyro_mgp.structure.influence import scores

_MIN_DRAWS, _DRAWS_PER_PARAMETER = 2000, 20
_REMEDY = "Use `bag`, or `tighten` a bagged fit."


@dataclass(frozen=True, eq=False)
class Sandwich(Adjusted):
    """Posterior draws, stretched so that their covariance is the sandwich covariance.

    That repairs the shape too, so every contrast and level is right in large samples. With
    few units it has the corrections of `tighten`: the jackknife's variance, and Student's tails.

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
        positions = _adjust(sampler, positions)
        kept = np.arange(self.num_samples) * count // self.num_samples
        # The energies belong to the draws as they were.
        stats = {name: x[kept] for name, x in stats.items() if name not in ("lp", "energy")}
        draws = report(
            sampler, replace(job, num_draws=self.num_samples), positions[kept], stats, attrs
        )
        return draws.without_role("local").with_attrs(method="Sandwich", **sizes)


def _adjust(sampler: NutsSampler, positions: np.ndarray) -> np.ndarray:
    """Positions with the global parameters stretched."""
    structure, is_global = sampler.structure, sampler.structure.parameter_owners < 0
    rough = Expansion.create(structure, FullData.of(positions))
    if (found := rough.leave_out(sampler.starved, _averaged(rough, positions))) is None:
        raise ModelError(f"The density is not finite within an SD of its mean. {_REMEDY}")
    expansion, left_out = found
    jackknife, x, axes = (
        expansion.jackknife(left_out),
        expansion.coordinates(positions),
        expansion.axes,
    )

    def sites(flags: np.ndarray) -> list[str]:
        places = np.flatnonzero(is_global)[flags].tolist()
        return list(dict.fromkeys(map(structure.probe.model.latent_at, places)))

    known = jackknife.contrasts(axes)
    if (flags := is_lone(known.lone, np.ones(())) | bool(jackknife.is_blind)).any():
        raise ModelError(
            f"Some values of sites {sites(flags)} rest on one of the {sampler.units.kind}, or on "
            f"too few to examine, so their sandwich variance would be far too small. {_REMEDY}"
        )
    values, principal = np.linalg.eigh(jackknife.variance + jackknife.prior)
    if values[0] < 1e-7 * values[-1]:
        moves = np.abs(axes @ principal[:, 0])
        raise ModelError(
            f"No unit's score for site '{sites(moves == moves.max())[0]}' differs from another's, "
            f"or the units are fewer than the parameters, so a sandwich variance is zero. {_REMEDY}"
        )
    check_prior(sites(is_informed(known.prior, known.pull, known.sampling + known.prior)))

    def wanted(u: np.ndarray) -> np.ndarray:
        own = jackknife.contrasts(u)
        variance, df = with_prior(own.sampling, own.df, own.prior)
        return (
            np.sqrt(variance)[:, None]
            * standardised(np.sort(u @ x.T))
            * student_factors(df, len(x))
        )

    moved = reshaped(x, principal.T, wanted(principal.T), axes, wanted(axes))
    adjusted = positions.copy()
    adjusted[:, is_global] = expansion.full.centre[is_global] + moved @ expansion.root.T
    return adjusted


def _averaged(expansion: Expansion, positions: np.ndarray) -> Slopes:
    """Over all the draws, since no bags will check them."""
    counted, root = expansion.counted, expansion.root
    halves = parallel_map(lambda half: scores(counted, half, root), np.array_split(positions, 2))
    by_piece = [np.column_stack([expansion.by_piece(x) for x in half.T]) for half, _ in halves]
    if expansion.structure.local_sites:  # whose own noise would swamp the gradients
        return Slopes(by_piece, None)
    # By Stein's identity the draws' covariance with their gradients is −I, and for a
    # Gaussian posterior its Monte Carlo error is exactly that of their own covariance.
    gradients = np.concatenate([by_draw for _, by_draw in halves])
    product = -gradients.T @ expansion.coordinates(positions) / len(positions)
    return Slopes(by_piece, (product + product.T) / 2)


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
