"""Predictive engines: rules for simulating the rows that were not observed."""

from numpyro_mgp.engines.bayesian_bootstrap import BayesianBootstrap
from numpyro_mgp.engines.gaussian_mean import GaussianMean
from numpyro_mgp.engines.parametric.score_engine import Parametric
from numpyro_mgp.engines.posterior_predictive import PosteriorPredictive
from numpyro_mgp.engines.priors import Ridge, SpikeSlab
from numpyro_mgp.engines.protocol import Engine, Future, Plan
from numpyro_mgp.engines.quantile import Quantile, QuantileRegression
from numpyro_mgp.engines.sparse_regression import SparseRegression

__all__ = [
    "BayesianBootstrap",
    "Engine",
    "Future",
    "GaussianMean",
    "Parametric",
    "Plan",
    "PosteriorPredictive",
    "Quantile",
    "QuantileRegression",
    "Ridge",
    "SparseRegression",
    "SpikeSlab",
]
