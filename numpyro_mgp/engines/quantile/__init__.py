"""The quantile martingale posterior of Fong and Yiu (2026)."""

from numpyro_mgp.engines.quantile.curve_engines import Quantile, QuantileRegression

__all__ = ["Quantile", "QuantileRegression"]
