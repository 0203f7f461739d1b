"""Draws as InferenceData, and the readers of a finished fit."""
