"""Bands around new groups' predictions, and how they fare on held-out groups."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from numpyro_mgp.data.call import Argument, as_arrays
from numpyro_mgp.errors import DataError, check_positive
from numpyro_mgp.fits.inference_data import Fit, group_of
from numpyro_mgp.fits.scalars import VarNames, check_prob


def bands(
    prediction: Fit,
    var_names: VarNames = None,
    *,
    prob: float = 0.9,
    multiplier: float | None = None,
) -> pd.DataFrame:
    """Pointwise and simultaneous bands for what `NewGroups` predicted.

    A simultaneous band is the pointwise one, widened about the median until it holds all of
    a group's rows that were not given, in all the chosen variables, with probability ``prob``.

    Args:
        prediction: what `NewGroups.predict` returned.
        var_names: outcomes, or their noiseless ``<site>_mean``; by default, all outcomes.
        prob: the probability of each kind of band.
        multiplier: widen by this, from `evaluate_bands`, and not by what the model implies.

    Returns:
        By (variable, row): ``group``, ``given``, ``median``, ``lower``, ``upper``,
        ``simultaneous_lower`` and ``simultaneous_upper``.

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
    """
    table, draws = _pointwise(prediction, var_names, prob)
    if multiplier is None:
        wanted = ~table["given"] | table.groupby("group")["given"].transform("all")
        worst = (
            pd.DataFrame((_deviations(table, draws) * wanted.values).T)
            .groupby(table["group"].values)
            .max()
        )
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
    if "predictions_constant_data" not in prediction:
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
        lower, median, upper = np.quantile(draws, [(1 - prob) / 2, 0.5, (1 + prob) / 2], axis=0)
        # Counts can have a median at the end of their interval.
        down, up = np.maximum([median - lower, upper - median], draws.std(0) / 4 + 1e-30)
        values = {"group": group.repeat(width), "given": given.repeat(width) * (name == site) > 0}
        values |= {"median": median, "lower": lower, "upper": upper, "down": down, "up": up}
        tables[name] = pd.DataFrame(values)
    return pd.concat(tables, names=["variable", "row"]), np.concatenate(columns, 1)


def _deviations(table: pd.DataFrame, values: np.ndarray) -> np.ndarray:
    """How many times its side of the pointwise band each value lies from the median."""
    gaps = values - table["median"].values
    return np.maximum(gaps / table["up"].values, -gaps / table["down"].values)
