"""Bands around a fit's curves or new groups' predictions, and how they fare on held-out groups."""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from numpyro_mgp.data.call import Argument, as_arrays
from numpyro_mgp.errors import DataError, check_positive
from numpyro_mgp.fits.inference_data import Coords, Fit, group_of, is_fit
from numpyro_mgp.fits.labels import as_text
from numpyro_mgp.fits.scalars import SomeFits, VarNames, by_method, check_prob, listed, selected

_SIMULTANEOUS = ["simultaneous_lower", "simultaneous_upper"]


def bands(
    prediction: SomeFits,
    var_names: VarNames = None,
    *,
    coords: Coords | None = None,
    prob: float = 0.9,
    multiplier: float | None = None,
) -> pd.DataFrame:
    """Pointwise and simultaneous bands for a fit's curves, or for what `NewGroups` predicted.

    A simultaneous band is the pointwise one, widened about the median until it holds a whole curve
    with probability ``prob``. For a new group, that is all of its rows that were not given, in all
    the chosen variables.

    Args:
        prediction: a fit, a dict or a list of fits, or what `NewGroups.predict` returned.
        var_names: a fit's variables, each a curve along its last axis; by default, all that have
            an axis. Or predicted outcomes, or their noiseless ``<site>_mean``; by default, all.
        coords: the labels to keep along each dimension of a fit, as in ArviZ.
        prob: the probability of each kind of band.
        multiplier: widen by this, from `evaluate_bands`, and not by what the model implies.

    Returns:
        By (variable, row), after ``method`` if several fits were passed: ``median``, ``lower``,
        ``upper``, ``simultaneous_lower`` and ``simultaneous_upper``. For a fit, ``x`` has the
        labels of the last axis, and ``group`` those of any others. For a prediction, ``group`` is
        the row's, and ``given`` says whether its outcome was.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(group, y=None):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 10))
        ...     with numpyro.plate("groups", group.max() + 1):
        ...         level = numpyro.sample("level", dist.Normal(mu, 1))
        ...     numpyro.sample("y", dist.Normal(level[group], 1), obs=y)
        >>> key, rng, group = jax.random.key(0), np.random.default_rng(0), np.arange(60) // 3
        >>> y = rng.normal(rng.normal(size=(2, 20))[:, group])
        >>> fit = mgp.Bayes(model).run(key, group, y[0])
        >>> prediction = mgp.NewGroups(model, fit, "groups").predict(key, group)
        >>> table = mgp.bands(prediction, prob=0.9).loc["y"]
        >>> len(table), bool((table["simultaneous_upper"] > table["upper"]).all())
        (60, True)
        >>> mgp.bands(fit, "level").shape
        (20, 7)
    """
    check_prob(prob)
    if not _is_prediction(prediction):
        return _of_curves(prediction, var_names, coords, prob, multiplier)
    if coords is not None:
        raise DataError("`coords` selects from a fit. Select rows of the table instead.")
    table, draws = _pointwise(prediction, var_names, prob)
    wanted = ~table["given"] | table.groupby("group")["given"].transform("all")
    return _widened(table, _deviations(table, draws) * wanted.values, prob, multiplier)


def _is_prediction(value: SomeFits) -> bool:
    return hasattr(value, "predictions_constant_data")


def _of_curves(
    fits: SomeFits,
    var_names: VarNames,
    coords: Coords | None,
    prob: float,
    multiplier: float | None,
) -> pd.DataFrame:
    if not isinstance(fits, dict | list | tuple) and not is_fit(fits):
        raise DataError("Pass a fit, several, or what `NewGroups.predict` returns.")
    posteriors, tables, axes = by_method(fits), {}, {}
    curves = [str(k) for x in posteriors.values() for k in x.data_vars if x[k].ndim > 2]
    names = list(dict.fromkeys(curves if var_names is None else listed(var_names)))
    if not names or set(names) - set(curves):
        raise DataError(f"`var_names` is {names}. Choose from the curves {sorted(set(curves))}.")
    for method, posterior in posteriors.items():
        for name in filter(posterior.data_vars.__contains__, names):
            variable = selected(posterior, coords, method)[name].transpose("chain", "draw", ...)
            draws = variable.values.reshape(variable.shape[0] * variable.shape[1], -1).astype(float)
            cells = list(product(*(variable[dim].values for dim in variable.dims[2:])))
            places = {"group": [as_text(x[:-1]) for x in cells], "x": [x[-1] for x in cells]}
            table = pd.DataFrame(places | _quantiles(draws, prob))
            table = _widened(table, _deviations(table, draws), prob, multiplier)
            # Widening must not take a probability or a density out of its range.
            if not (draws < 0).any():
                top = np.inf if (draws > 1).any() else 1
                table[_SIMULTANEOUS] = table[_SIMULTANEOUS].clip(0, top)
            tables[method, name] = table
            axes[name] = str(variable.dims[-1]).removeprefix(f"{name}_")
    table = pd.concat(tables, names=["method", "variable", "row"])
    table.attrs = {"prob": prob, "axes": axes}
    return table.droplevel("method") if is_fit(fits) else table


def _widened(
    table: pd.DataFrame, deviations: np.ndarray, prob: float, multiplier: float | None
) -> pd.DataFrame:
    if multiplier is None:
        worst = pd.DataFrame(deviations.T).groupby(table["group"].values).max().clip(lower=1)
        factor = worst.quantile(prob, axis=1, interpolation="higher")[table["group"]].values
    else:
        check_positive("multiplier", multiplier)
        factor = multiplier
    return table.drop(columns=["down", "up"]).assign(
        simultaneous_lower=table["median"] - factor * table["down"],
        simultaneous_upper=table["median"] + factor * table["up"],
    )


class Evaluation(NamedTuple):
    """How bands fared on held-out groups.

    Attributes:
        summary: the ``coverage`` of the ``pointwise`` and ``simultaneous`` bands, and its ``se``.
        by_group: each group's share of rows in their ``pointwise`` band, whether all were in
            the ``simultaneous`` one, and its largest ``deviation`` in band widths.
        multiplier: with this, `bands` holds all the rows of a further such group with
            probability at least ``prob``, even if the model is wrong. NaN with under
            prob/(1 − prob) groups.
    """

    summary: pd.DataFrame
    by_group: pd.DataFrame
    multiplier: float


def evaluate_bands(
    prediction: Fit,
    truth: Mapping[str, Argument],
    *,
    prob: float = 0.9,
    multiplier: float | None = None,
) -> Evaluation:
    """Score `bands` on held-out groups, each of which counts once.

    Args:
        prediction: what `NewGroups.predict` returned.
        truth: each variable's true values. NaN, and outcomes that were given, are skipped.
        prob, multiplier: those of the `bands` to score.

    Returns:
        An `Evaluation`: the coverage in ``summary``, each group's scores in ``by_group``,
        and a conformal ``multiplier`` to pass to `bands`.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(group, y=None):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 10))
        ...     with numpyro.plate("groups", group.max() + 1):
        ...         level = numpyro.sample("level", dist.Normal(mu, 1))
        ...     numpyro.sample("y", dist.Normal(level[group], 1), obs=y)
        >>> key, rng, group = jax.random.key(0), np.random.default_rng(0), np.arange(60) // 3
        >>> y = rng.normal(rng.normal(size=(2, 20))[:, group])
        >>> fit = mgp.Bayes(model).run(key, group, y[0])
        >>> prediction = mgp.NewGroups(model, fit, "groups").predict(key, group)
        >>> scores = mgp.evaluate_bands(prediction, {"y": y[1]})
        >>> len(scores.by_group), list(scores.summary.index)
        (20, ['pointwise', 'simultaneous'])
    """
    names, rows = list(truth), _pointwise(prediction, list(truth), prob)[0]
    table = bands(prediction, names, prob=prob, multiplier=multiplier)
    values = [np.asarray(as_arrays(truth[name]), float).ravel() for name in names]
    for name, x in zip(names, values, strict=True):
        if len(x) != len(table.loc[name]):
            raise DataError(
                f"The truth for '{name}' has {len(x)} rows. Pass {len(table.loc[name])}."
            )
    y = np.concatenate(values)
    scores = table[["group"]].assign(
        pointwise=(table["lower"] <= y) & (y <= table["upper"]),
        simultaneous=(table["simultaneous_lower"] <= y) & (y <= table["simultaneous_upper"]),
        deviation=_deviations(rows, y),
    )[~np.isnan(y) & ~table["given"]]
    if scores.empty:
        raise DataError("Every true value is NaN or was given to `predict`. Hold some out.")
    by_group = scores.groupby("group").agg(
        {"pointwise": "mean", "simultaneous": "all", "deviation": "max"}
    )
    summary = by_group[["pointwise", "simultaneous"]].astype(float).agg(["mean", "sem"]).T
    rank = int(np.ceil((len(by_group) + 1) * prob - 1e-9))
    needed = np.append(np.sort(by_group["deviation"]), np.nan)[min(rank - 1, len(by_group))]
    return Evaluation(summary.set_axis(["coverage", "se"], axis=1), by_group, float(needed))


def _pointwise(
    prediction: Fit, var_names: VarNames, prob: float
) -> tuple[pd.DataFrame, np.ndarray]:
    check_prob(prob)
    if not _is_prediction(prediction):
        raise DataError("Pass what `NewGroups.predict` returns.")
    drawn, known = (group_of(prediction, x) for x in ("predictions", "predictions_constant_data"))
    sites = [str(name).removesuffix("_group") for name in known if str(name).endswith("_group")]
    tables, columns = {}, []
    for name in [var_names] if isinstance(var_names, str) else var_names or sites:
        site = name if name in sites else name.removesuffix("_mean")
        if site not in sites:
            raise DataError(f"'{name}' is not one of the outcomes {sites}, or `<outcome>_mean`.")
        draws = np.concatenate(drawn[name].values).astype(float)
        columns.append(draws := draws.reshape(len(draws), -1))
        group, given = (known[f"{site}_{x}"].values.ravel() for x in ("group", "given"))
        width = draws.shape[1] // len(group)
        values = {"group": group.repeat(width), "given": given.repeat(width) * (name == site) > 0}
        tables[name] = pd.DataFrame(values | _quantiles(draws, prob))
    return pd.concat(tables, names=["variable", "row"]), np.concatenate(columns, 1)


def _quantiles(draws: np.ndarray, prob: float) -> dict[str, np.ndarray]:
    lower, median, upper = np.quantile(draws, [(1 - prob) / 2, 0.5, (1 + prob) / 2], axis=0)
    # Counts can have a median at the end of their interval.
    down, up = np.maximum([median - lower, upper - median], draws.std(0) / 4 + 1e-30)
    return {"median": median, "lower": lower, "upper": upper, "down": down, "up": up}


def _deviations(table: pd.DataFrame, values: np.ndarray) -> np.ndarray:
    """How many times its side of the pointwise band each value lies from the median."""
    gaps = values - table["median"].values
    return np.maximum(gaps / table["up"].values, -gaps / table["down"].values)
