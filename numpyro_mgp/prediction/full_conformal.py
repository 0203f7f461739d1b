"""Full conformal Bayes, by the add-one-in importance sampling of Fong and Holmes (2021)."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_mgp.compute.precision import precise
from numpyro_mgp.compute.runtime import float_dtype, parallel_map
from numpyro_mgp.compute.tracing import Program, run
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.data.call import Argument
from numpyro_mgp.errors import DataError, ModelError, check_memory, warn
from numpyro_mgp.fits.attributes import Attributes
from numpyro_mgp.prediction.conformal import TIE, Conformal
from numpyro_mgp.prediction.given_rows import read_fit
from numpyro_mgp.prediction.predictive import Predictive
from numpyro_mgp.prediction.replay import NO_KEY
from numpyro_mgp.prediction.sets import PredictionSets

_MIN_ESS = 20


@dataclass(frozen=True, eq=False)
class FullConformal(Conformal):
    """Full conformal sets, which need no held-out rows.

    Call `calibrate` with the fitted rows, then `predict` on its result. Each candidate
    outcome joins the data by importance weights on the draws.

    Args:
        model: the model that made the fit, or its kernel.
        fit: an ordinary posterior: from `Bayes`, unbagged `PosteriorPredictive` or your own MCMC.
        prob: the least share of new outcomes that the sets cover.
        label_weight: under label shift, a function w(y): the target's density of the outcome
            over the source's, up to a factor. See `ClassWeights` and `ExponentialTilt`.
        plug_in: leave a candidate's own weight out of its threshold. That bounds the sets,
            but covers only in large samples.
        site: the outcome, if the model has several.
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
        >>> sets = mgp.FullConformal(model, fit, prob=0.9).calibrate(x[0], y[0]).predict(np.ones(1))
        >>> sets.contains(2), sets.contains(6)
        (array([ True]), array([False]))
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        read_fit(self.fit)
        if not (attrs := Attributes.of(self.fit)).is_posterior:
            raise ModelError(
                f"The fit by {attrs.method} is not a Bayesian posterior, so reweighting by a row's "
                "likelihood would not add that row. Use `SplitConformal`, or fit with `Bayes`."
            )

    @precise
    def calibrate(self, /, *args: Argument, **kwargs: Argument) -> Self:
        """Calibrate on the fitted rows.

        Args:
            *args, **kwargs: the arguments that the model was fitted to, with the outcomes.

        Returns:
            A calibrated copy. `FullConformal` has an example.
        """
        predictive = self._labelled_rows(args, kwargs)
        y = predictive.labels()[0].astype(float_dtype())
        _check_exchangeable(predictive)
        replay = predictive.replay
        check_memory(24 * replay.num_draws * len(y), "The likelihoods", "Use `SplitConformal`.")
        densities, peaks, scores = run(predictive.program, replay.draws, y, how=_fitted, hot=True)
        calibration = self._calibration(predictive, scores)
        shares = np.bincount(calibration.order, calibration.weights, len(y))
        # A masked row never conforms worse than a candidate.
        peaks = np.where(predictive.labels()[1], peaks, np.inf)
        extra = densities, peaks, (shares / shares.sum()).astype(y.dtype)
        return replace(self, calibration=replace(calibration, extra=jax.device_put(extra)))

    @precise
    def predict(self, /, *args: Argument, **kwargs: Argument) -> PredictionSets:
        """Find a set for each new row.

        Args:
            *args, **kwargs: the model's arguments. Leave out the outcomes, or pass None.

        Returns:
            `PredictionSets`, whose ``ess`` is the least effective sample size within each.
        """
        predictive = self._new_rows(args, kwargs)
        assert self.calibration is not None
        draws, fitted = jax.device_put(predictive.replay.draws), self.calibration.extra
        width = sum(fitted[0].shape)
        check_memory(32 * width * predictive.count, "These rows", "Pass fewer at a time.")
        program, weights = predictive.program, self.calibration.weights

        def reweighted(columns: np.ndarray) -> np.ndarray:
            def one(y: np.ndarray) -> Tree:
                return run(
                    program, draws, y.astype(float_dtype()), *fitted, how=_add_one_in, hot=True
                )

            return np.array(parallel_map(one, columns), float).swapaxes(0, 1)

        sample_sizes = []

        def member(y: np.ndarray) -> np.ndarray:
            share, count, ess = reweighted(y)
            below = count if self.label_weight is None else share * weights.sum()
            inside = self._accepts(below, y, ess > 0)
            sample_sizes.append(np.where(inside, ess, np.nan))
            return inside

        sets = self._sets(predictive, member, lambda density, y: density, precision=0.011)
        ess = np.fmin.reduce(np.concatenate(sample_sizes))
        if (poor := ess < _MIN_ESS).any():
            warn(
                f"For {poor.sum()} rows, the first being row {poor.argmax()}, the reweighted draws "
                f"have an effective sample size under {_MIN_ESS}. Fit with more draws, or use "
                "`SplitConformal`."
            )
        return replace(sets, ess=ess)


def _check_exchangeable(predictive: Predictive) -> None:
    """A new row must enter the posterior exactly as each fitted row did."""
    replay, site = predictive.replay, predictive.site
    if not predictive.rows.are_fitted:
        raise DataError(
            "These are not the rows that the model was fitted to. Pass those, or use "
            "`SplitConformal` to calibrate on held-out rows."
        )
    twins = [name for name, x in replay.outcomes.items() if x.shape == predictive.outcome.shape]
    if predictive.outcome.is_scaled or len(twins) > 1:
        raise ModelError(
            f"Site '{site}' is scaled, or shares its rows with other outcomes, so its density "
            "alone cannot add a row to the fit. Use `SplitConformal`."
        )


def _terms(program: Program, draws: Tree, y: jax.Array) -> jax.Array:
    return jax.vmap(lambda draw: program(draw, NO_KEY, y))(draws)


def _fitted(program: Program, draws: Tree, y: jax.Array) -> tuple[jax.Array, ...]:
    """Each row's densities over their peak, the log of that peak, and its log mean density."""
    terms = _terms(program, draws, y)
    peaks = jnp.nan_to_num(terms.max(0), neginf=0)
    densities = jnp.exp(terms - peaks)
    return densities, peaks, jnp.log(densities.mean(0)) + peaks


def _add_one_in(
    program: Program,
    draws: Tree,
    y: jax.Array,
    densities: jax.Array,
    peaks: jax.Array,
    shares: jax.Array,
) -> tuple[jax.Array, ...]:
    """By row: the share and the number of fitted rows that conform no better, and the ESS."""
    terms = _terms(program, draws, y)
    peak = terms.max(0)
    weights = jnp.exp(terms - jnp.where(peak > -jnp.inf, peak, 0))
    squares = jnp.sum(weights**2, 0)
    # Neither side is divided by the weights' total, which they share.
    others = jnp.log(jnp.maximum(weights.T @ densities, 1e-37)) + peaks
    below = others <= (jnp.log(squares) + peak + TIE)[:, None]
    ess = weights.sum(0) ** 2 / jnp.maximum(squares, 1)
    return below @ shares, below.sum(1), ess
