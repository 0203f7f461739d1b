"""The effect of an intervention on any functional."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from numpyro_mgp.data import tables
from numpyro_mgp.data.call import Argument, Kwargs
from numpyro_mgp.errors import DataError
from numpyro_mgp.functionals.correction import Corrected, check_overlap, follow_up
from numpyro_mgp.functionals.features import Features, Labelling, labels_of
from numpyro_mgp.functionals.interventions import row_values, unchanged_rows
from numpyro_mgp.functionals.population import Arrays, Functional, Population
from numpyro_mgp.functionals.standard import mean
from numpyro_mgp.resampling.design import Labels


def _ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where((a >= 0) & (b > 0), a / b, jnp.nan)


_CONTRASTS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "difference": jnp.subtract,
    "ratio": _ratio,
    "odds_ratio": lambda a, b: _ratio(_ratio(a, 1 - a), _ratio(b, 1 - b)),
}
_NO_RATIO = (
    "A ratio needs positive values, and an odds ratio values between 0 and 1. A standardised "
    "outcome, a survival of 1 or an arm with very few events has none: take the difference."
)
# A row's least weight. A bag that misses a whole arm or subgroup then takes it as observed.
_FLOOR = 1e-15


def average_effect(
    treated: Kwargs,
    control: Kwargs,
    site: str | None = None,
    *,
    of: Functional | None = None,
    contrast: str = "difference",
    by: Labels | None = None,
    randomised: bool = False,
    propensity: Argument | None = None,
    scale: float = 1.0,
    name: str = "average_effect",
) -> Functional:
    """The population if everyone were treated, against that if no one were.

    Everyone counts, also those whose outcome is masked. With ``randomised`` or ``propensity``
    the effect is corrected by each arm's residuals, and is right even if the model is wrong. Its
    spread is then the sampling spread, to which `bag` adds no margin.

    Args:
        treated, control: the arguments or columns to replace, by name. A scalar fills the
            array that it replaces, as in ``{"arm": 1}``. Preprocessing inside the model keeps
            the statistics and levels of the fitted data.
        site: the outcome whose mean is contrasted, if the model has several.
        of: the functional to contrast, such as ``survival(times)``; by default, the mean.
        contrast: "difference", "ratio" or "odds_ratio".
        by: give the effect in each subgroup. A label for each row, or the name of an argument
            or a column.
        randomised: whether every row had the same chance of each arm.
        propensity: or else each row's probability of ``treated``, or the name of an argument or
            a column that holds it. With further arms, a pair: those of treated and of control.
        scale: multiplies a difference, to undo a standardised outcome.
        name: the variable's name in the fit. If ``of`` has several, each becomes ``<name>_<its>``.

    Returns:
        A functional, for a method's ``functional`` option. It has the shape of ``of``, after a
        first axis ``<name>_subgroup`` if there are subgroups.

    Raises:
        DataError: at ``run``, if an arm is too small or overlaps too little to be corrected.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(arm, y=None):
        ...     b = numpyro.sample("b", dist.Normal(0, 10).expand([2]))
        ...     numpyro.sample("y", dist.Normal(b[0] + b[1] * arm, 1), obs=y)
        >>> arm = np.arange(200) % 2
        >>> effect = mgp.functionals.average_effect({"arm": 1}, {"arm": 0}, randomised=True)
        >>> method = mgp.MGP(mgp.engines.Parametric(model), effect)
        >>> fit = method.run(jax.random.key(0), arm, np.random.default_rng(0).normal(2 * arm))
        >>> round(float(fit.posterior["average_effect"].mean()))
        2
    """
    is_corrected = bool(randomised) or propensity is not None
    if not (isinstance(treated, Mapping) and isinstance(control, Mapping)):
        raise DataError('Pass `treated` and `control` as dicts, such as `{"arm": 1}`.')
    if contrast not in list(_CONTRASTS):
        raise DataError(f"`contrast` is {contrast!r}. Pass one of {list(_CONTRASTS)}.")
    if contrast != "difference" and np.any(scale != 1):
        raise DataError("A ratio has no units. Leave out `scale`.")
    if of is not None and (site is not None or not callable(of)):
        raise DataError("Pass `of` one functional, which names its own `site`, as `mean(site)`.")
    if randomised and propensity is not None:
        raise DataError("Pass `randomised=True` or `propensity`, not both.")

    def functional(population: Population) -> Features:
        arms = [population.under(**{str(k): x for k, x in c.items()}) for c in (treated, control)]
        arms = [arm._as_arm(is_corrected) for arm in arms]
        levels, subgroups = _subgroups(population, by)
        weights = population.row_weights
        if is_corrected:
            arms = _corrected(population, arms, propensity, levels, subgroups)
            weights = population._sampling_weights
        inner: dict[str, Labelling] = {}

        def effect(rows: jax.Array) -> Arrays:
            shares = (weights + _FLOOR) * rows
            with_, without = (
                (of or mean(site))(replace(arm, row_weights=shares / shares.sum())) for arm in arms
            )
            if not isinstance(with_, Mapping):
                raise DataError("`of` must return a dict of arrays, by name.")
            inner.update(labels_of(with_))
            pairs = {k: (jnp.asarray(x, float), jnp.asarray(without[k])) for k, x in with_.items()}
            return {k: scale * _CONTRASTS[contrast](*pair) for k, pair in pairs.items()}

        found = effect(subgroups[0]) if by is None else jax.vmap(effect)(jnp.asarray(subgroups))
        names = {k: name if len(found) == 1 else f"{name}_{k}" for k in found}
        labels = {
            names[k]: _labelling(inner.get(k, Labelling()), levels, contrast, is_corrected)
            for k in found
        }
        return Features({names[k]: x for k, x in found.items()}, labels)

    return functional


def _labelling(inner: Labelling, levels: list[object], contrast: str, corrected: bool) -> Labelling:
    axes = {0: ("subgroup", levels)} if levels else {}
    axes |= {place + bool(levels): x for place, x in inner.axes.items()}  # type: ignore[misc]
    cause = inner.not_finite if contrast == "difference" else _NO_RATIO
    return Labelling(axes, {"contrast": contrast, "corrected": int(corrected)}, cause)


def _subgroups(population: Population, by: Labels | None) -> tuple[list[object], np.ndarray]:
    """Their labels, and which rows each one holds."""
    num_rows = len(population.row_weights)
    if by is None:
        return [], np.ones((1, num_rows), bool)
    codes, levels = pd.factorize(row_values(population._given, "by", by, num_rows), sort=True)
    if 2 * len(levels) > num_rows:
        raise DataError(f"`by` has {len(levels)} values in {num_rows} rows. Cut it into groups.")
    return list(levels), codes == np.arange(len(levels))[:, None]


def _corrected(
    population: Population,
    arms: list[Population],
    propensity: Argument | None,
    levels: list[object],
    subgroups: np.ndarray,
) -> list[Population]:
    if not population.is_limit:
        raise DataError("A corrected effect is that of the whole population. Use `tail=True`.")
    data, num_rows = population._recorded(), len(population.row_weights)
    members = np.array([unchanged_rows(population.call, arm.call, num_rows) for arm in arms])
    if (both := members.all(0)).any():
        raise DataError(
            f"Neither `treated` nor `control` changes {both.sum()} rows, the first at "
            f"{both.argmax()}, so those are in no one arm. Name the value that marks each arm."
        )
    chances = _chances(population, propensity, members)
    seen = np.column_stack([x.seen.reshape(num_rows, -1) for x in data.values()]).any(1)
    for arm_name, own, chance in zip(("treated", "control"), members, chances, strict=True):
        for level, rows in zip(levels or [None], subgroups, strict=True):
            label = f"`{arm_name}`" + f" in subgroup '{level}'" * bool(levels)
            check_overlap(label, chance[rows], (own & seen)[rows])
    last = follow_up(data, (members[:, None] & subgroups).reshape(-1, num_rows))
    weights = population._sampling_weights
    return [
        Corrected(
            *(arm.call, arm._key, weights, None, arm, data, own / chance, last),
            _sampling_weights=weights,
            _given=arm._given,
        )
        for arm, own, chance in zip(arms, members, chances, strict=True)
    ]


def _chances(population: Population, propensity: Argument | None, arms: np.ndarray) -> np.ndarray:
    """Each row's probability of each of the two arms, or 1 where it cancels."""
    if propensity is None:
        return np.ones(arms.shape)

    def read(values: Argument) -> np.ndarray:
        values = np.full(arms.shape[1], values) if isinstance(values, float) else values
        found = row_values(population._given, "propensity", values, arms.shape[1])
        return tables.numbers("propensity", found)

    if isinstance(propensity, tuple | list) and len(propensity) == 2:
        chances = np.array(list(map(read, propensity)))
    elif (neither := ~arms.any(0)).any():
        raise DataError(
            f"{neither.sum()} rows are in neither arm, so the chance of `control` is not 1 less "
            "that of `treated`. Pass `propensity=(of_treated, of_control)`."
        )
    else:
        chances = np.array([first := read(propensity), 1 - first])
    if (bad := (chances <= 0).any(0) | (chances.sum(0) > 1 + 1e-6)).any():
        raise DataError(
            f"The arms do not overlap: `propensity` gives {bad.sum()} rows no chance of one, or is "
            f"no probability, first at row {bad.argmax()}. Pass values strictly between 0 and 1."
        )
    return chances
