"""Conformal Bayes: sets of high predictive density, with a threshold that the data set."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import jax
import numpy as np

from numpyro_mgp.compute.precision import precise
from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Args, Argument, Kwargs
from numpyro_mgp.errors import DataError, check_count, warn
from numpyro_mgp.fits.inference_data import Fit
from numpyro_mgp.fits.scalars import check_prob
from numpyro_mgp.model.kernels import ModelOrKernel
from numpyro_mgp.prediction.grid import candidates, log_mean_weight
from numpyro_mgp.prediction.predictive import Precedent, Predictive
from numpyro_mgp.prediction.sets import Member, PredictionSets, Scale, find_ends, landmarks
from numpyro_mgp.prediction.tilt import LabelWeight

# Equal densities from separate programs differ by rounding, and ties must count as ties.
TIE = 2e-5
_ROUGH_DRAWS = 64
_BRACKET = 0.08  # how far a rough end is likely to be off, as a share of the grid's middle half
# From log predictive densities and their outcomes to conformity scores.
Score = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Calibration:
    precedent: Precedent
    conformity: np.ndarray  # each row's log predictive density, tilted or not, in rising order
    weights: np.ndarray  # in that order
    order: np.ndarray  # their row numbers
    extra: Tree = None


@dataclass(frozen=True, eq=False)
class Conformal:
    """What split and full conformal prediction share."""

    model: ModelOrKernel
    fit: Fit
    prob: float = 0.9
    label_weight: LabelWeight | None = None
    _: KW_ONLY
    plug_in: bool = False
    site: str | None = None
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        check_prob(self.prob)
        if not (self.label_weight is None or callable(self.label_weight)):
            raise DataError("`label_weight` is not a function. Pass w(y), as `ClassWeights` is.")

    def _labelled_rows(self, args: Args, kwargs: Kwargs) -> Predictive:
        return Predictive.read(self.model, self.fit, args, kwargs, Precedent(self.site))

    def _calibration(self, predictive: Predictive, scores: np.ndarray) -> Calibration:
        y, mask = predictive.labels()
        needed = int(np.ceil(self.prob / (1 - self.prob) - 1e-9))
        if mask.sum() < needed:
            raise DataError(
                f"There are {mask.sum()} rows to calibrate on, and a level of {self.prob} needs "
                f"{needed}. Pass more rows, or lower `prob`."
            )
        order = np.flatnonzero(mask)[np.argsort(scores[mask])]
        weights = self._weigh(y[order], np.ones(len(order), bool))
        if not 0 < weights.sum() < np.inf:
            raise DataError(
                f"`label_weight` sums to {weights.sum()} over the calibration rows. Make it "
                "finite and positive there; centring the outcome avoids an overflow."
            )
        if (effective := 1 / np.sum((weights / weights.sum()) ** 2)) < needed - 1e-6:
            raise DataError(
                f"Under `label_weight` the {len(order)} rows have an effective sample size of "
                f"{effective:.1f}, and a level of {self.prob} needs {needed}. Pass more rows, "
                "or clip the weights."
            )
        return Calibration(predictive.precedent, scores[order], weights, order)

    def _weigh(self, y: np.ndarray, possible: np.ndarray) -> np.ndarray:
        """w(y) for the ``possible`` values, and 0 for the rest."""
        weights = possible.astype(float)
        if self.label_weight is None or not possible.any():
            return weights
        with np.errstate(all="ignore"):
            found = np.asarray(self.label_weight(self._as_labels(y[possible])), float)
        if found.shape not in ((), (possible.sum(),)) or not (found >= 0).all():
            raise DataError(
                "`label_weight` gave NaN or negative values, or the wrong shape. It must take "
                "an array of outcomes and return a weight of at least 0 for each."
            )
        weights[possible] = found
        return weights

    @staticmethod
    def _as_labels(y: np.ndarray) -> np.ndarray:
        """Small whole numbers as integers, which can index a table of class weights."""
        return y.astype(int) if (y == y.round()).all() and 0 <= y.min() <= y.max() < 1000 else y

    def _accepts(self, below: np.ndarray, y: np.ndarray, possible: np.ndarray) -> np.ndarray:
        """The test, given the weight of the calibration rows that conform no better than y."""
        assert self.calibration is not None
        own = 0 if self.plug_in else np.minimum(self._weigh(y, possible), 1e300)
        share = (below + own) / (self.calibration.weights.sum() + own)
        return possible & (share > 1 - self.prob + 1e-12)

    def _ranked(self, scores: np.ndarray, y: np.ndarray, possible: np.ndarray) -> np.ndarray:
        assert self.calibration is not None
        totals = np.append(0, np.cumsum(self.calibration.weights))
        ranks = np.searchsorted(self.calibration.conformity, scores + TIE, side="right")
        return self._accepts(totals[ranks], y, possible)

    def _new_rows(self, args: Args, kwargs: Kwargs) -> Predictive:
        if self.calibration is None:
            raise DataError("Nothing is calibrated yet. Call `predict` on `calibrate`'s result.")
        return Predictive.read(self.model, self.fit, args, kwargs, self.calibration.precedent)

    def _sets(
        self, predictive: Predictive, member: Member, tilt: Score, precision: float
    ) -> PredictionSets:
        """A rough density on a fine grid shows where the costly test must look."""
        grid, outcome = candidates(predictive), predictive.outcome
        low, centre, high = grid[len(grid) * np.arange(1, 4) // 4]
        width = high - low + outcome.is_discrete + 1e-30
        if not outcome.num_classes:

            def rough(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                density = predictive.log_density(y, _ROUGH_DRAWS)
                return (scores := tilt(density, y)), self._ranked(scores, y, density > -np.inf)

            grid = landmarks(rough, grid, Scale(centre, _BRACKET * width), outcome.is_discrete)
        scale = Scale(centre, precision * width)
        ends = find_ends(member, grid, scale, outcome.is_discrete, bool(outcome.num_classes))
        is_float64 = float_dtype() == np.float64

        def test(y: np.ndarray) -> np.ndarray:
            with jax.enable_x64(is_float64):  # as its program was traced
                return member(y)

        return PredictionSets(ends, outcome.is_discrete, test)


@dataclass(frozen=True, eq=False)
class SplitConformal(Conformal):
    """Split conformal sets, which cover new outcomes whether or not the model is right.

    Call `calibrate` with held-out rows, then `predict` on its result.

    Args:
        model: the model that made the fit, or its kernel.
        fit: any fit of the model, to rows other than those that calibrate.
        prob: the least share of new outcomes that the sets cover.
        label_weight: under label shift, a function w(y): the target's density of the outcome
            over the source's, up to a factor. See `ClassWeights` and `ExponentialTilt`.
        plug_in: leave a candidate's own weight out of its threshold. That bounds the sets,
            but covers only in large samples.
        site: the outcome, if the model has several.
        tilt_predictive: rank outcomes by the predictive density times w(y), renormalised.
        num_draws: the most draws to average the density over. Coverage holds for any.
        calibration: set by `calibrate`.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
        ...     numpyro.sample("y", dist.Normal(slope * x, 1), obs=y)
        >>> key, rng = jax.random.key(0), np.random.default_rng(0)
        >>> x = rng.normal(size=(3, 200))
        >>> y = 2 * x + rng.normal(size=(3, 200))
        >>> fit = mgp.Bayes(model).run(key, x[0], y[0])
        >>> sets = mgp.SplitConformal(model, fit, prob=0.9).calibrate(x[1], y[1]).predict(x[2])
        >>> len(sets), bool(0.8 < sets.contains(y[2]).mean() < 0.98)
        (200, True)
    """

    _: KW_ONLY
    tilt_predictive: bool = False
    num_draws: int = 500

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("num_draws", self.num_draws)

    @precise
    def calibrate(self, /, *args: Argument, **kwargs: Argument) -> Self:
        """Calibrate on rows that the fit has not seen.

        Args:
            *args, **kwargs: the model's arguments for those rows, with their outcomes. A level
                of ``prob`` needs at least prob/(1 − prob) rows.

        Returns:
            A calibrated copy. `SplitConformal` has an example.
        """
        predictive = self._labelled_rows(args, kwargs)
        y = predictive.labels()[0][None]
        if predictive.rows.are_fitted:
            raise DataError(
                "These are the rows that the model was fitted to, so the sets would be too "
                "small. Calibrate on held-out rows, or use `FullConformal`."
            )
        scores = self._tilt(predictive)(predictive.log_density(y, self.num_draws), y)[0]
        if np.mean(scores[predictive.labels()[1]] == -np.inf) > (1 - self.prob) / 2:
            warn("Many outcomes lie outside the model's support, where no set can cover them.")
        return replace(self, calibration=self._calibration(predictive, scores))

    @precise
    def predict(self, /, *args: Argument, **kwargs: Argument) -> PredictionSets:
        """Find a set for each new row.

        Args:
            *args, **kwargs: the model's arguments. Leave out the outcomes, or pass None.

        Returns:
            `PredictionSets`, on the scale of the outcome's site.
        """
        predictive = self._new_rows(args, kwargs)
        tilt = self._tilt(predictive)

        def member(y: np.ndarray) -> np.ndarray:
            density = predictive.log_density(y, self.num_draws)
            return self._ranked(tilt(density, y), y, density > -np.inf)

        return self._sets(predictive, member, tilt, precision=2e-4)

    def _tilt(self, predictive: Predictive) -> Score:
        if not self.tilt_predictive:
            return lambda density, y: density
        total = log_mean_weight(predictive, self._weigh, self.num_draws)

        def tilt(density: np.ndarray, y: np.ndarray) -> np.ndarray:
            weights = self._weigh(y, density > -np.inf).clip(1e-300, 1e300)
            return density + np.log(weights) - total

        return tilt
