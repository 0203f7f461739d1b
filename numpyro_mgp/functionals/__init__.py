"""Features of the completed population, for the ``functional`` option of a method.

A functional is any JAX function from a `Population` to a dict of arrays. Each
function here returns one. ``site`` is needed only if the model has several outcomes.
"""

from numpyro_mgp.functionals.contrasts import average_effect
from numpyro_mgp.functionals.laws import probabilities, restricted_mean, survival
from numpyro_mgp.functionals.population import Functional, Population
from numpyro_mgp.functionals.standard import least_squares, mean, minimizer, quantile

__all__ = [
    "Functional",
    "Population",
    "average_effect",
    "least_squares",
    "mean",
    "minimizer",
    "probabilities",
    "quantile",
    "restricted_mean",
    "survival",
]
