"""The quantile martingale posterior of Fong and Yiu (2026)."""

from numpyro_mgp.engines.quantile.engine import Quantile, QuantileRegression

__all__ = ["Quantile", "QuantileRegression"]
