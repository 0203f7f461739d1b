"""Martingale posteriors and bagged posteriors for unmodified NumPyro models."""

from numpyro_mgp import engines, functionals
from numpyro_mgp.diagnostics.calibration import calibration, joint_calibration
from numpyro_mgp.diagnostics.coverage import coverage
from numpyro_mgp.diagnostics.out_of_bag import oob_score
from numpyro_mgp.errors import DataError, ModelError, ReliabilityWarning
from numpyro_mgp.fits.summary import summary
from numpyro_mgp.methods.bag import bag
from numpyro_mgp.methods.bayes import Bayes
from numpyro_mgp.methods.compare import compare
from numpyro_mgp.methods.describe import describe
from numpyro_mgp.methods.gibbs import Gibbs
from numpyro_mgp.methods.gpc import GPC
from numpyro_mgp.methods.mgp import MGP
from numpyro_mgp.methods.sandwich import Sandwich
from numpyro_mgp.methods.tighten import tighten
from numpyro_mgp.plots.band_plot import plot_bands
from numpyro_mgp.plots.calibration_plot import plot_calibration
from numpyro_mgp.plots.posterior_plots import plot_intervals, plot_regions
from numpyro_mgp.plots.study_plots import plot_coverage, plot_paths
from numpyro_mgp.prediction.bands import bands, evaluate_bands
from numpyro_mgp.prediction.conformal import SplitConformal
from numpyro_mgp.prediction.full_conformal import FullConformal
from numpyro_mgp.prediction.label_shift import LabelShift
from numpyro_mgp.prediction.new_groups import NewGroups
from numpyro_mgp.prediction.predict import predict
from numpyro_mgp.prediction.tilt import ClassWeights, ExponentialTilt, tilt

__all__ = [
    "GPC",
    "MGP",
    "Bayes",
    "ClassWeights",
    "DataError",
    "ExponentialTilt",
    "FullConformal",
    "Gibbs",
    "LabelShift",
    "ModelError",
    "NewGroups",
    "ReliabilityWarning",
    "Sandwich",
    "SplitConformal",
    "bag",
    "bands",
    "calibration",
    "compare",
    "coverage",
    "describe",
    "engines",
    "evaluate_bands",
    "functionals",
    "joint_calibration",
    "oob_score",
    "plot_bands",
    "plot_calibration",
    "plot_coverage",
    "plot_intervals",
    "plot_paths",
    "plot_regions",
    "predict",
    "summary",
    "tighten",
    "tilt",
]
