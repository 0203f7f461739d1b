"""Estimate how the outcome's distribution differs in a target with no outcomes."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, special

from numpyro_mgp.compute.precision import precise
from numpyro_mgp.data.call import Argument
from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.inference_data import Fit
from numpyro_mgp.model.kernels import ModelOrKernel
from numpyro_mgp.prediction.predictive import Precedent, Predictive
from numpyro_mgp.prediction.tilt import ClassWeights, ExponentialTilt

_NUM_DRAWS = 200
_MIN_SIGNAL = 3.0  # standard errors, in the link between predictions and outcomes


class SourceRows(NamedTuple):
    predicted: np.ndarray
    y: np.ndarray
    precedent: Precedent


@dataclass(frozen=True, eq=False)
class LabelShift:
    """Estimate label-shift weights from a target sample that has no outcomes.

    They are the weights under which source rows' predictions average as the target's do.
    That holds for the true weights whether or not the model is right, if covariates given
    the outcome are alike in both populations. Call `calibrate`, then `estimate` on its result.

    Args:
        model: the model that made the fit, or its kernel.
        fit: any fit of the model.
        site: the outcome, if the model has several.
        source: set by `calibrate`.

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
        >>> target = x[2][y[2] > -1]  # low outcomes are missing from it
        >>> weight = mgp.LabelShift(model, fit).calibrate(x[1], y[1]).estimate(target)
        >>> type(weight).__name__, weight.beta > 0
        ('ExponentialTilt', True)
    """

    model: ModelOrKernel
    fit: Fit
    _: KW_ONLY
    site: str | None = None
    source: SourceRows | None = None

    @precise
    def calibrate(self, /, *args: Argument, **kwargs: Argument) -> Self:
        """Take labelled source rows, which neither fit the model nor calibrate conformal sets.

        Args:
            *args, **kwargs: the model's arguments for those rows, with their outcomes.

        Returns:
            A copy that holds them. `LabelShift` has an example.
        """
        predictive = Predictive.read(self.model, self.fit, args, kwargs, Precedent(self.site))
        y, mask = predictive.labels()
        source = SourceRows(_predictions(predictive)[mask], y[mask], predictive.precedent)
        return replace(self, site=predictive.site, source=source)

    @precise
    def estimate(self, /, *args: Argument, **kwargs: Argument) -> ClassWeights | ExponentialTilt:
        """Estimate the weights for the population that some unlabelled rows come from.

        Args:
            *args, **kwargs: the model's arguments for those rows, without outcomes.

        Returns:
            A ``label_weight``: `ClassWeights` for classes, and otherwise an `ExponentialTilt`.
        """
        if self.source is None:
            raise DataError(
                "There are no source rows yet. Call `estimate` on `calibrate`'s result."
            )
        predicted, y, precedent = self.source
        predictive = Predictive.read(self.model, self.fit, args, kwargs, precedent)
        defined = predictive.rows.observed[predictive.site].is_defined.ravel()
        target = _predictions(predictive)[defined].mean(0)
        solve = _class_weights if predictive.outcome.num_classes else _exponential_tilt
        return solve(predicted, y, target)


def _predictions(predictive: Predictive) -> np.ndarray:
    """Each row's class probabilities, or its mean."""
    if classes := predictive.outcome.num_classes:
        labels = np.tile(np.arange(classes)[:, None], predictive.count)
        return np.exp(predictive.log_density(labels, _NUM_DRAWS)).T
    return predictive.mean(_NUM_DRAWS)


def _check_signal(predicted: np.ndarray, outcomes: np.ndarray) -> None:
    """Refuse a weakest canonical correlation that chance could explain."""
    bases = []
    for x in (predicted, outcomes):
        basis, values, _ = np.linalg.svd(np.nan_to_num(x - x.mean(0)), full_matrices=False)
        bases.append(basis * (values > 1e-5 * np.sqrt(len(x)) * np.abs(x).max()))
    weakest = np.linalg.svd(bases[0].T @ bases[1], compute_uv=False).min()
    if not weakest * np.sqrt(len(outcomes)) > _MIN_SIGNAL:
        raise DataError(
            "The model's predictions do not tell the outcomes apart in the source rows, so the "
            "shift is not identified. Pass more rows, with every class, or known weights."
        )


def _class_weights(predicted: np.ndarray, y: np.ndarray, target: np.ndarray) -> ClassWeights:
    """Black-box shift estimation (Lipton, Wang and Smola 2018), with soft predictions."""
    labels = 1.0 * (y[:, None] == np.arange(len(target)))
    _check_signal(predicted[:, 1:], labels[:, 1:])
    weights = optimize.nnls(predicted.T @ labels / len(y), target)[0]
    return ClassWeights(tuple((weights / (weights @ labels.mean(0))).tolist()))


def _exponential_tilt(predicted: np.ndarray, y: np.ndarray, target: float) -> ExponentialTilt:
    _check_signal(predicted[:, None], y[:, None])
    z = (y - y.mean()) / y.std()

    def gap(beta: float) -> float:
        return special.softmax(beta * z) @ predicted - target

    # The root nearest to no shift; beyond 3 SDs a few rows hold all the weight.
    for limit in np.arange(1, 13) / 4:
        if gap(-limit) * gap(limit) <= 0:
            return ExponentialTilt(
                float(optimize.brentq(gap, -limit, limit) / y.std()), float(y.mean())
            )
    raise DataError(
        "No exponential tilt of the source rows matches the target's predictions. The "
        "populations overlap too little, or differ by more than their outcomes."
    )
