"""Traced functions as values: JAX code with its data lifted out."""

from numpyro_mgp.compute.tracing.program import Program, batch_size, map_in_batches, run
from numpyro_mgp.compute.tracing.slicing import splits_by_row, take_row

__all__ = ["Program", "batch_size", "map_in_batches", "run", "splits_by_row", "take_row"]
