"""Estimate how the outcome's distribution differs in a target with no outcomes."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import optimize, special

from numpyro_mgp.errors import DataError
from numpyro_mgp.prediction.given_rows import GivenRows, read_fit
from numpyro_mgp.prediction.predictive import Predictive
from numpyro_mgp.prediction.tilt import ClassWeights, ExponentialTilt

_NUM_DRAWS = 200
_MIN_SIGNAL = 3.0  # standard errors, in the link between predictions and outcomes


@dataclass(frozen=True, eq=False)
class LabelShift:
    """Find the weights under which source rows' predictions average as the target's do.

    That holds for the true weights whether or not the model is right, if covariates given
    the outcome are alike in both populations.
    """

    model: Any
    fit: Any
    _: KW_ONLY
    site: str | None = None
    source: Any = None

    def calibrate(self, /, *args: Any, **kwargs: Any) -> Self:
        """A copy that holds these labelled source rows, which serve no other purpose."""
        predictive = Predictive.create(
            GivenRows.read(self.model, read_fit(self.fit), args, kwargs), self.site
        )
        y, mask = predictive.labels()
        source = _predictions(predictive)[mask], y[mask], predictive.rows.inputs
        return replace(self, site=predictive.site, source=source)

    def estimate(self, /, *args: Any, **kwargs: Any) -> ClassWeights | ExponentialTilt:
        """A ``label_weight`` for the population that these unlabelled rows come from."""
        if self.source is None:
            raise DataError(
                "There are no source rows yet. Call `estimate` on `calibrate`'s result."
            )
        predicted, y, inputs = self.source
        rows = GivenRows.read(self.model, read_fit(self.fit), args, kwargs, like=inputs)
        predictive = Predictive.create(rows, self.site)
        target = _predictions(predictive)[rows.observed[predictive.site].is_defined.ravel()].mean(0)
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
