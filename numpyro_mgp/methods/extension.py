"""Join the bags of a finished fit to further ones."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.attributes import Attributes, Bagging
from numpyro_mgp.fits.inference_data import Fit, group_of
from numpyro_mgp.fits.spread import bagged_posterior, bagging_of
from numpyro_mgp.fitting.unit_scores import pool_scores
from numpyro_mgp.jobs import by_draw
from numpyro_mgp.jobs.draws import Draws, saved_name

_REMEDY = "Pass a fit as `bag(...).run` returned it, or run all the bags again."


@dataclass(frozen=True)
class Earlier:
    """A bagged fit that is being extended."""

    fit: Fit
    bags: Bagging

    @classmethod
    def of(cls, fit: Fit, num_bags: int) -> "Earlier":
        earlier = cls(fit, bagging_of(bagged_posterior(fit)))
        if num_bags <= earlier.num_bags:
            raise DataError(
                f"The fit has {earlier.num_bags} bags, and `num_bags` is {num_bags}. Pass the "
                "larger total that you want."
            )
        return earlier

    @property
    def num_bags(self) -> int:
        return self.bags.num_bags

    @property
    def identity(self) -> dict[str, str]:
        return self.bags.digests

    @property
    def seed(self) -> Seed:
        """The same key keeps the bags distinct, and a mixture's labels in one order."""
        return Seed(tuple(json.loads(self.identity["key"])))

    def join(self, new: Draws) -> Draws:
        def joined(group: str) -> dict[str, np.ndarray]:
            arrays = {}
            for name, values in getattr(new, group).items():
                old = self._draws(group, name)
                if old.shape != (self.num_bags * self.bags.draws_per_bag, *values.shape[1:]):
                    raise DataError(f"The fit has only a part of '{name}'. {_REMEDY}")
                arrays[name] = np.concatenate([old.astype(values.dtype), values])
            return arrays

        tables = {k: pool_scores(group_of(self.fit, k), table) for k, table in new.tables.items()}
        groups: Any = {group: joined(group) for group in ("posterior", "sample_stats", "paths")}
        attrs = Attributes.of(self.fit).joined(Attributes.of(new))
        return replace(new, **groups, tables=tables).with_attrs(**attrs)

    def _draws(self, group: str, name: str) -> np.ndarray:
        try:
            variable = group_of(self.fit, group)[saved_name(name)]
        except KeyError as error:
            raise DataError(f"The fit has no '{name}' in `{group}`. {_REMEDY}") from error
        return by_draw(variable.transpose("chain", "draw", ...).values)
