"""Traced functions as values: JAX code with its data lifted out."""

from numpyro_mgp.tracing.program import Program
from numpyro_mgp.tracing.running import map_in_batches, run
from numpyro_mgp.tracing.slicing import take_row

__all__ = ["Program", "map_in_batches", "run", "take_row"]
