"""Run a model on new or changed rows with the preprocessing that it had when it was fitted.

The model is a black box, so it is called on the fitted rows and the new ones together. If the
fitted rows' distributions stay as they were, the new rows were treated as they were. That holds
at once for row-wise code and for level codes. Means, scales and quantiles move, and are put
back in three ways, after which the same check must pass:

- `fitted_views` gives NumPy and pandas the fitted rows' statistics when they ask for one;
- `splice` takes every traced value that has no row axis from the fitted call's program;
- `drift` undoes what other libraries did, from how the fitted rows' features moved.

`holding` chooses among them. `row_wise` checks a model whose fitted rows are unknown, and `halves`
one whose rows cannot be joined.
"""

from numpyro_mgp.fitting.preprocessing.holding import hold_preprocessing
from numpyro_mgp.fitting.preprocessing.rerun import ModelTrace, Point, Rerun, TraceFn

__all__ = ["ModelTrace", "Point", "Rerun", "TraceFn", "hold_preprocessing"]
