"""Martingale posteriors and bagged posteriors for unmodified NumPyro models."""

from numpyro_mgp import engines, functionals
from numpyro_mgp.diagnostics.coverage import coverage
from numpyro_mgp.errors import DataError, ModelError, ReliabilityWarning
from numpyro_mgp.methods.bag import bag
from numpyro_mgp.methods.bayes import Bayes
from numpyro_mgp.methods.compare import compare
from numpyro_mgp.methods.describe import describe
from numpyro_mgp.methods.mgp import MGP
from numpyro_mgp.output.plots import plot_intervals, plot_regions
from numpyro_mgp.output.study_plots import plot_coverage, plot_paths
from numpyro_mgp.output.summary import summary

__all__ = [
    "MGP",
    "Bayes",
    "DataError",
    "ModelError",
    "ReliabilityWarning",
    "bag",
    "compare",
    "coverage",
    "describe",
    "engines",
    "functionals",
    "plot_coverage",
    "plot_intervals",
    "plot_paths",
    "plot_regions",
    "summary",
]
