"""Split a bagged fit's variance into the part within bags and the part between them.

The first estimates Σ⋆, the variance that the model claims. The second estimates Σ₀, the
variance of its estimate over repeated samples.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xarray as xr

from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.attributes import Attributes, Bagging, roles
from numpyro_mgp.fits.inference_data import Coords, Fit, group_of, is_fit
from numpyro_mgp.fits.scalars import VarNames, listed, scalar_entries

BAGS_PER_PARAMETER = 10
_MAX_MEMORY = 0.5  # the correlation between distant draws, beyond which Σ⋆ is a guess


class Directions(NamedTuple):
    """Coordinates in which the pooled draws are white, and the two parts are diagonal."""

    forward: np.ndarray  # centred draws @ forward gives the coordinates
    backward: np.ndarray
    within: np.ndarray  # each one's share of variance within bags

    @property
    def eigenvalues(self) -> np.ndarray:
        """Those of Σ⋆⁻¹Σ₀, largest first."""
        return np.maximum(1 / self.within - 1, 0)


@dataclass(frozen=True)
class Spread:
    draws: np.ndarray  # centred, by (bag, draw, parameter)
    lag: int  # 0 if a bag's draws are independent

    @classmethod
    def of(cls, posterior: xr.Dataset, values: np.ndarray) -> "Spread":
        """``values`` has a row for each of the posterior's draws."""
        bags = bagging_of(posterior)
        count, is_chain = bags.draws_per_bag, bags.is_chain
        if count < 2 + is_chain or bags.num_bags < 20:
            raise DataError(
                f"The fit has {bags.num_bags} bags of {count} draws, too few to split its "
                f"variance. Bag it again with at least 20 bags of {2 + is_chain}."
            )
        draws = (values - values.mean(0)).reshape(bags.num_bags, count, -1)
        return cls(draws, -(-count // 2) if is_chain else 0)

    def _contrasts(self, lag: int) -> np.ndarray:
        """Within each bag, vectors whose mean square is Σ⋆ (1 − autocorrelation at the lag)."""
        draws, count = self.draws, self.draws.shape[1]
        if lag:
            return (draws[:, lag:] - draws[:, :-lag]) / np.sqrt(2)
        return (draws - draws.mean(1, keepdims=True)) * np.sqrt(count / (count - 1))

    @cached_property
    def _moments(self) -> np.ndarray:
        """By bag: its mean, its part in the total variance, and its mean squared contrasts."""
        count, means = len(self.draws), self.draws.mean(1)
        total = means**2 * count / (count - 1) + self.draws.var(1)
        lags = (self.lag, 1) if self.lag else (0,)
        return np.array([means, total, *(np.mean(self._contrasts(lag) ** 2, 1) for lag in lags)])

    def variances(
        self, weights: np.ndarray | None = None, used: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The diagonals of Σ⋆ and Σ₀, from the bags that are ``used`` for each.

        Each row of ``weights`` averages the bags anew.
        """
        count = len(self.draws)
        shares = np.full(count, 1 / count) if weights is None else weights
        mean, total, within, *near = (
            shares @ self._moments
            if used is None
            else shares @ (used * self._moments) / (shares @ used)
        )
        total -= mean**2 * count / (count - 1)
        if self.lag:
            rho, ratios = self._decay
            within = within / (1 - np.interp(_ratio(within, near[0]), ratios, rho) ** self.lag)
        return within, np.maximum(total - within, 0)

    @property
    def is_stuck(self) -> np.ndarray:
        """Where the draws within a bag are too strongly correlated to show its variance."""
        if not self.lag:
            return np.zeros(self.draws.shape[2], bool)
        return _ratio(*self._moments[2:].mean(1)) > self._decay[1][-1]

    @property
    def _decay(self) -> tuple[np.ndarray, np.ndarray]:
        """Geometric autocorrelations, and each one's far over its near mean squared contrast."""
        rho = np.linspace(-0.5, _MAX_MEMORY ** (1 / self.lag), 1000)
        return rho, (1 - rho**self.lag) / (1 - rho)

    def directions(self) -> Directions:
        """Those in which no draw varies, as the sum of a simplex does not, are left out."""
        count, _, size = self.draws.shape
        if count < BAGS_PER_PARAMETER * size:
            raise DataError(
                f"{count} bags cannot show the joint spread of {size} parameters. Bag the fit "
                f"again with `num_bags={BAGS_PER_PARAMETER * size}`, or choose fewer `var_names`."
            )
        forward, backward = whitening(self.draws.reshape(-1, size))
        contrasts = self._contrasts(self.lag).reshape(-1, size)
        if self.lag:
            squares = np.mean(contrasts**2, 0)
            contrasts *= np.sqrt(self.variances()[0] / np.where(squares > 0, squares, 1))
        white = contrasts @ forward
        within, turn = np.linalg.eigh(white.T @ white / len(white))
        return Directions(forward @ turn, turn.T @ backward, np.maximum(within, 1e-12))


def _ratio(far: np.ndarray, near: np.ndarray) -> np.ndarray:
    return np.divide(far, near, out=np.ones_like(far), where=near > 0)


def check_mixed(is_stuck: np.ndarray) -> None:
    if is_stuck.any():
        raise DataError(
            "The draws within a bag are too strongly correlated to show its variance. "
            "Bag it again with a larger `draws_per_bag`."
        )


def whitening(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Matrices to coordinates of unit covariance and back, in the span of these draws."""
    sd = centred.std(0)
    scaled = centred / np.where(sd > 0, sd, 1)
    values, vectors = np.linalg.eigh(scaled.T @ scaled / len(scaled))
    if not values[-1] > 0:
        raise DataError("The chosen variables are constant. Choose other `var_names`.")
    keep = values > 1e-9
    vectors, roots = vectors[:, keep], np.sqrt(values[keep])
    return vectors / roots / np.where(sd > 0, sd, 1)[:, None], (vectors * roots).T * sd


def bagging_of(posterior: xr.Dataset) -> Bagging:
    attrs = Attributes.of(posterior)
    if attrs.bagging is None:
        raise DataError(
            f"The fit by {attrs.method or 'another library'} holds no record of its bags' own "
            "draws. Pass one as `mgp.bag(...).run` returned it."
        )
    return attrs.bagging


def bagged_posterior(fit: Fit) -> xr.Dataset:
    """The posterior of one bagged fit, whose bags are whole and in order."""
    if not is_fit(fit):
        raise DataError('Pass one bagged fit, such as `fits["BayesBag"]`.')
    posterior = group_of(fit)
    bags, stats = (
        bagging_of(posterior),
        group_of(fit, "sample_stats") if "sample_stats" in fit else {},
    )
    expected = np.repeat(np.arange(bags.num_bags), bags.draws_per_bag)
    if not (
        "bag" in stats
        and set(stats["bag"].dims) == {"chain", "draw"}
        and all(stats[dim].equals(posterior[dim]) for dim in stats["bag"].dims)
        and np.array_equal(stats["bag"].transpose("chain", "draw").values.ravel(), expected)
    ):
        raise DataError(
            "The fit's draws were sliced, thinned or reordered. Pass it as `run` returned it."
        )
    return posterior.transpose("chain", "draw", ...)


def chosen_names(posterior: xr.Dataset, var_names: VarNames, skipped: str = "") -> list[str]:
    """By default, all variables but the local ones and those of the ``skipped`` role."""
    role_of = roles(posterior)
    if var_names is None:
        return [name for name, role in role_of.items() if role not in ("local", skipped)]
    names = listed(var_names)
    if local := [name for name in names if role_of.get(name.partition("[")[0]) == "local"]:
        raise DataError(
            f"{local} belong to single groups or rows, whose few values cannot show a sampling "
            "variance. Choose global parameters."
        )
    return names


def scalar_table(
    posterior: xr.Dataset, var_names: VarNames, coords: Coords | None = None, skipped: str = ""
) -> tuple[list[str], np.ndarray]:
    """The chosen parameters' labels, and their draws in columns."""
    names = chosen_names(posterior, var_names, skipped)
    (found,) = scalar_entries({"fit": posterior}, names, coords).values()
    return list(found), np.column_stack([draws.ravel() for draws in found.values()]).astype(float)
