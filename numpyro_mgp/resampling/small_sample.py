"""When the data can be trusted to estimate a sampling variance, with no margin added."""

from collections.abc import Mapping
from typing import Any

from scipy import stats

_MIN_UNITS = 20
_ROWS_PER_PARAMETER, _UNITS_PER_PARAMETER = 10, 2
# At either limit, the bias that a prior leaves costs a 95% interval about two points.
_MAX_PRIOR_SHARE, _MAX_PRIOR_SHIFT = 0.2, 0.5


def too_small(attrs: Mapping[str, Any]) -> str | None:
    """Why a fit with these attributes has too few data, if it has."""
    units, rows, size = (attrs[f"num_{name}"] for name in ("units", "rows", "parameters"))
    kind, units = attrs["unit"], units // attrs.get("block_size", 1)
    if units < _MIN_UNITS:
        return f"The data have {units} {kind}, and a sampling variance needs {_MIN_UNITS}."
    for count, name, each in (
        (rows, "rows", _ROWS_PER_PARAMETER),
        (units, kind, _UNITS_PER_PARAMETER),
    ):
        if count < each * size:
            return (
                f"The data have {count} {name} for {size} parameters, and a sampling "
                f"variance needs {each} for each."
            )
    return None


def too_informed(attrs: Mapping[str, Any]) -> str | None:
    """Why the prior of a fit with these attributes is too strong, if it is."""
    share, shift = attrs.get("prior_share", 0), attrs.get("prior_shift", 0)
    if share <= _MAX_PRIOR_SHARE and shift <= _MAX_PRIOR_SHIFT:
        return None
    return (
        f"The prior is strong for '{attrs['prior_site']}': it gives up to {share:.0%} of a "
        f"parameter's precision, and moves one by up to {shift:.1f} SDs. A sampling variance "
        "does not show the bias that this leaves."
    )


def inflation(attrs: Mapping[str, Any], cautious: bool = False) -> float:
    """Raises a sampling variance, so that a 95% interval allows for its being estimated.

    Squared scores have heavy tails, so they get half the usual degrees of freedom. The
    ``cautious`` number suits overdispersed counts, where a few rows carry most of the variance.
    """
    count = attrs["num_units"] / attrs.get("block_size", 1)
    free = max(count - attrs["num_strata"], 1)
    df = min(free / 2, 25 + free / 50) if cautious else free / 2
    return count / free * (stats.t.ppf(0.975, df) / stats.norm.ppf(0.975)) ** 2
