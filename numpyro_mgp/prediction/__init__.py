"""Predictions from any fit: draws, conformal sets and bands for new groups."""
