"""Martingale posteriors and bagged posteriors for unmodified NumPyro models.

Intervals that hold when the model is wrong. A method is built from a model, and its ``run`` takes
a key and then the model's own arguments, and returns ArviZ's InferenceData.

- Fit: `compare` gives all of `Bayes`, `MGP` and their versions from `bag`. `describe` shows what
  would be resampled. `Sandwich`, `Gibbs` and `GPC` are other repairs.
- Read: `summary`, `plot_forest`, `plot_intervals` and `plot_regions`; for curves, `bands`.
- Check: `calibration` says whether bagging was needed, and `tighten` removes its margin.
  `oob_score` ranks models, and `coverage` runs a simulation study.
- Predict: `predict`, `NewGroups`, `SplitConformal` and `FullConformal`.
- `engines` holds the MGP's predictive rules, and `functionals` what can be read off a population.

Example:
    >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
    >>> import numpyro_mgp as mgp
    >>> def model(y):  # the data's SD is 3, not 1
    ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 10)), 1), obs=y)
    >>> fits = mgp.compare(model, num_bags=40).run(jax.random.key(0), np.tile([-3.0, 3.0], 50))
    >>> list(fits)
    ['Bayes', 'BayesBag', 'MGP', 'bMGP']
    >>> print(mgp.summary(fits).loc[("BayesBag", "mu"), "width_ratio"] > 1.5)
    True
"""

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
from numpyro_mgp.plots.forest_plot import plot_forest
from numpyro_mgp.plots.posterior_plots import plot_intervals, plot_regions
from numpyro_mgp.plots.study_plots import plot_coverage, plot_paths
from numpyro_mgp.prediction.bands import bands, evaluate_bands
from numpyro_mgp.prediction.conformal import SplitConformal
from numpyro_mgp.prediction.full_conformal import FullConformal
from numpyro_mgp.prediction.given_rows import record_arguments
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
    "plot_forest",
    "plot_intervals",
    "plot_paths",
    "plot_regions",
    "predict",
    "record_arguments",
    "summary",
    "tighten",
    "tilt",
]
