"""The engine that a model's own likelihood defines, with no MCMC."""

from numpyro_mgp.engines.parametric.score_engine import Parametric

__all__ = ["Parametric"]
