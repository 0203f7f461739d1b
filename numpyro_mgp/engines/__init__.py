"""Predictive engines: rules for simulating the rows that were not observed."""

from numpyro_mgp.engines.parametric import Parametric
from numpyro_mgp.engines.posterior_predictive import PosteriorPredictive
from numpyro_mgp.engines.protocol import Engine

__all__ = ["Engine", "Parametric", "PosteriorPredictive"]
