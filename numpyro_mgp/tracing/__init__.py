"""Traced functions as values: JAX code with its data lifted out."""

from numpyro_mgp.tracing.program import Program, run
from numpyro_mgp.tracing.slicing import take_row

__all__ = ["Program", "run", "take_row"]
