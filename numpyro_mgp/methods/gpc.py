"""General posterior calibration (Syring and Martin 2019)."""

from dataclasses import KW_ONLY, dataclass, fields, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.stats import norm

from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.compute.sharing import sharing
from numpyro_mgp.data.call import Args, Kwargs
from numpyro_mgp.errors import DataError, ModelError, check_count, check_positive, warn
from numpyro_mgp.fits.attributes import Attributes, roles
from numpyro_mgp.fits.basis import Basis
from numpyro_mgp.fits.inference_data import Fit, group_of, to_inference_data
from numpyro_mgp.fits.scalars import VarNames, check_prob
from numpyro_mgp.fits.spread import BAGS_PER_PARAMETER, Spread, scalar_table, whitening
from numpyro_mgp.fits.uncertainty import uncertainty
from numpyro_mgp.jobs.draws import Draws
from numpyro_mgp.methods.adjusted import Adjusted, check_prior
from numpyro_mgp.methods.bag import Bagged
from numpyro_mgp.methods.bayes import Bayes
from numpyro_mgp.methods.gibbs import Gibbs
from numpyro_mgp.structure.owners import Structure

_FOLDS = 4
_MIN_DRAWS, _DRAWS_PER_PARAMETER = 80, 12
_MIN_BAGS = 40


class Round(NamedTuple):
    learning_rate: float
    num_bags: int
    coverage: float
    factor: float  # that would correct the rate, if the posterior were Gaussian


@dataclass(frozen=True, eq=False)
class GPC(Adjusted):
    """The `Gibbs` posterior at the learning rate whose credible sets cover in the bootstrap.

    Args:
        model: a NumPyro model, or a NUTS or HMC kernel that holds one.
        prob: the level to calibrate.
        var_names: the parameters of the set, as variables or labels; by default, the latents.
        joint: calibrate their ellipsoid, or else the mean coverage of their own intervals.
        num_bags: the bootstrap resamples, which all rounds share.
        learning_rate, max_rounds: where the search starts, and when it gives up.
        groups, strata, block_size, frequencies: the independent units, as for `bag`.
        num_samples, functional, num_warmup, burn_in, data_sites, global_sites, coords, dims,
            progress_bar: as for `Bayes`. ``log_likelihood`` is refused.

    Returns:
        A method, whose `run` gives InferenceData. The posterior's ``learning_rate`` and
        ``converged`` attributes say where the search ended, and the group ``search`` has
        its rounds.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(y):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 100))
        ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
        >>> y = np.tile([-3.0, 3.0], 50)  # three times the noise that the model claims
        >>> fit = mgp.GPC(model, num_bags=80).run(jax.random.key(0), y)
        >>> bool(0.04 < fit.posterior.attrs["learning_rate"] < 0.3)  # near 1/9
        True
    """

    prob: float = 0.95
    _: KW_ONLY
    var_names: VarNames = None
    joint: bool = True
    num_bags: int = 400
    learning_rate: float | None = None
    max_rounds: int = 12

    def __post_init__(self) -> None:
        super().__post_init__()
        check_prob(self.prob)
        check_count("num_bags", self.num_bags, max(_MIN_BAGS, round(2 / (1 - self.prob))))
        check_count("max_rounds", self.max_rounds)
        if self.learning_rate is not None:
            check_positive("learning_rate", self.learning_rate)

    def sample(self, seed: Seed, args: Args, kwargs: Kwargs) -> Draws:
        with sharing():
            return self._search(seed, args, kwargs)

    def _search(self, seed: Seed, args: Args, kwargs: Kwargs) -> Draws:
        structure = self.checked_sampler(args, kwargs).structure
        rate, rounds = self.learning_rate or _first_rate(structure), list[Round]()
        # A few bags are enough until the rate is near its root.
        count, converged = max(self.num_bags // 8, _MIN_BAGS), False
        while not converged and len(rounds) < self.max_rounds:
            labels, offsets, posterior, informed = self._bags(seed, rate, count, args, kwargs)
            rounds.append(last := Round(rate, count, *_coverage(offsets, self.prob, self.joint)))
            tolerance = np.sqrt(self.prob * (1 - self.prob) / count) + 0.5 / count
            converged = count == self.num_bags and bool(abs(last.coverage - self.prob) <= tolerance)
            rate, count = rate * last.factor, self.num_bags if 0.4 < last.factor < 2.5 else count
        if not converged:
            warn(
                f"After {len(rounds)} rounds, the sets cover {last.coverage:.1%} and the learning "
                f"rate is still moving. Raise `max_rounds`, or start at `learning_rate={rate:.3g}`."
            )
        check_prior(informed)
        spread = Spread.of(posterior, offsets.reshape(-1, len(labels)))
        _check_marginals(labels, spread, last.factor)
        search = _table(rounds, spread, last.factor)
        draws = self._gibbs(rate).sample_as(self.design, seed, args, kwargs)
        return replace(draws, tables={"search": search}).with_attrs(
            method="GPC",
            prob=self.prob,
            converged=int(converged),
            calibrated=("joint: " if self.joint else "each: ") + ", ".join(labels),
            **Attributes.of(posterior).only("num_units", "unit", "unit_note", "weights"),
        )

    def _gibbs(self, rate: float) -> Gibbs:
        options = {f.name: getattr(self, f.name) for f in fields(Bayes)}
        return Gibbs(learning_rate=rate, integrated=True, **options)

    def _bags(
        self, seed: Seed, rate: float, count: int, args: Args, kwargs: Kwargs
    ) -> tuple[list[str], np.ndarray, xr.Dataset, list[str]]:
        """The set's labels, each bag's draws less the full-data mean, and the bagged fit.

        Last come the labels that have a strong prior.
        """
        method = self._gibbs(rate)
        full = replace(method, num_samples=2000).sample_as(
            self.design, seed["centre"], args, kwargs
        )
        labels, centres = self._targets(group_of(self._labelled(full)))
        size = max(_MIN_DRAWS, _DRAWS_PER_PARAMETER * len(labels) * self.joint)
        bagged = Bagged(method, count, size, "auto", None, self.design)
        basis = Basis.of(self._labelled(bagged.sample(seed, args, kwargs)))
        values = self._targets(basis.posterior)[1]
        if basis.attrs.withheld and np.isnan(values).any():
            raise ModelError(f"{basis.attrs.withheld} Or leave them out of `var_names`.")
        known = uncertainty(basis, basis.entries(values.T))
        offsets = (values - centres.mean(0)).reshape(count, size, -1)
        # With few units, the bags' centres must vary more than the bootstrap makes them.
        means = offsets.mean(1, keepdims=True)
        offsets += (np.sqrt(known.inflation) - 1) * (means - means.mean(0))
        return labels, offsets, basis.posterior, list(compress(labels, known.is_informed))

    def _labelled(self, draws: Draws) -> Fit:
        return to_inference_data(draws, 1, self.coords, self.dims)

    def _targets(self, posterior: xr.Dataset) -> tuple[list[str], np.ndarray]:
        latents = [name for name, role in roles(posterior).items() if role == "latent"]
        labels, values = scalar_table(posterior, self.var_names or latents)
        if self.num_bags < BAGS_PER_PARAMETER * len(labels):
            raise DataError(
                f"{self.num_bags} bags cannot calibrate {len(labels)} parameters. Pass "
                f"`num_bags={BAGS_PER_PARAMETER * len(labels)}`, or choose fewer `var_names`."
            )
        return labels, values


def _first_rate(structure: Structure) -> float:
    """1, unless a loss in raw units is then too steep for the sampler's precision."""
    if structure.probe.model.outcomes:
        return 1.0
    return 100 / max(float(structure.probe.values[structure.term_owners >= 0].std()), 100)


def _coverage(offsets: np.ndarray, prob: float, joint: bool) -> tuple[float, float]:
    """The share of bags whose set holds the origin, and the factor for the learning rate.

    A set is an ellipsoid fitted to some of a bag's draws, with the radius that holds
    ``prob`` of the others. Few and correlated draws then leave it the right size.
    """
    pooled = offsets.reshape(-1, offsets.shape[-1])
    if joint:
        sets = (offsets @ whitening(pooled - pooled.mean(0))[0])[None]
    else:
        sets = np.moveaxis(offsets[..., np.ptp(pooled, 0) > 0], -1, 0)[..., None]
    origins, held_out = list[np.ndarray](), list[np.ndarray]()
    for fold in np.array_split(np.arange(offsets.shape[1]), _FOLDS):
        rest = np.delete(sets, fold, 2)
        centre = rest.mean(2, keepdims=True)
        precision = np.linalg.pinv((rest - centre).swapaxes(2, 3) @ (rest - centre), hermitian=True)
        for distances, gaps in (origins, centre), (held_out, sets[:, :, fold] - centre):
            distances.append(np.sum(gaps @ precision * gaps, -1).ravel())
    radius, distance = np.quantile(np.concatenate(held_out), prob), np.concatenate(origins)
    return np.mean(distance <= radius), radius / np.quantile(distance, prob)


def _check_marginals(labels: list[str], spread: Spread, factor: float) -> None:
    """Warn if the calibrated set leaves one of its parameters far narrower than the others."""
    model, sampling = spread.variances()
    ratios = np.divide(sampling, model, out=np.zeros_like(model), where=model > 0)
    worst = 2 * norm.cdf(norm.ppf(0.975) / np.sqrt(ratios.max() * factor)) - 1
    if worst < 0.9 and ratios.max() > 1.5 * ratios.min():
        label = labels[ratios.argmax()]
        warn(
            f"One learning rate cannot suit all the parameters: the 95% interval of '{label}' "
            f'covers about {worst:.0%}. Pass `var_names="{label}"`, or use `Sandwich`.'
        )


def _table(rounds: list[Round], spread: Spread, factor: float) -> dict[str, Any]:
    columns = zip(Round._fields[:3], np.transpose(rounds), strict=False)
    # The shape needs ten bags for each parameter, which a search that gave up may lack.
    enough = len(spread.draws) >= BAGS_PER_PARAMETER * spread.draws.shape[2]
    eigenvalues = spread.directions().eigenvalues * factor if enough else np.full(1, np.nan)
    return {name: ("round", x) for name, x in columns} | {"eigenvalue": ("direction", eigenvalues)}
