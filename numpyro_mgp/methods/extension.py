"""Join the bags of a finished fit to further ones."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.errors import DataError
from numpyro_mgp.fits.attributes import Attributes, Bagging
from numpyro_mgp.fits.inference_data import Fit, group_of
from numpyro_mgp.fits.spread import bagged_posterior, bagging_of
from numpyro_mgp.fitting.jackknife_table import BY_BAG
from numpyro_mgp.fitting.unit_scores import pool_scores
from numpyro_mgp.jobs import by_draw
from numpyro_mgp.jobs.draws import Draws, saved_name
from numpyro_mgp.jobs.identity import check_same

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

    def check(self, identity: Mapping[str, str]) -> None:
        """Refuse to add the bags of a run with these digests, unless they are the fit's."""
        release = Attributes.of(self.fit).inference_library_version
        remedy = (
            "Pass the method and the arguments that made it. If you did, extend it under "
            f"numpyro_mgp {release}, which made it, or run all the bags again."
        )
        check_same(self.identity, identity, "The fit", remedy)

    def join(self, new: Draws) -> Draws:
        def joined(group: str) -> dict[str, np.ndarray]:
            arrays = {}
            for name, values in getattr(new, group).items():
                old = self._draws(group, name)
                if old.shape != (self.num_bags * self.bags.draws_per_bag, *values.shape[1:]):
                    raise DataError(f"The fit has only a part of '{name}'. {_REMEDY}")
                arrays[name] = np.concatenate([old.astype(values.dtype), values])
            return arrays

        tables = dict(new.tables)
        if scores := tables.get("out_of_bag"):
            if "out_of_bag" not in self.fit:
                raise DataError(f"The fit has lost its group `out_of_bag`. {_REMEDY}")
            tables["out_of_bag"] = pool_scores(group_of(self.fit, "out_of_bag"), scores)
        if (jackknife := tables.pop("jackknife", None)) and "jackknife" in self.fit:
            old = group_of(self.fit, "jackknife")
            tables["jackknife"] = {
                name: (dims, np.concatenate([old[name], x]) if name in BY_BAG else x)
                for name, (dims, x) in jackknife.items()
            }
        groups: Any = {group: joined(group) for group in ("posterior", "sample_stats", "paths")}
        attrs = Attributes.of(self.fit).joined(Attributes.of(new))
        return replace(new, **groups, tables=tables).with_attrs(**attrs)

    def _draws(self, group: str, name: str) -> np.ndarray:
        try:
            variable = group_of(self.fit, group)[saved_name(name)]
        except KeyError as error:
            raise DataError(f"The fit has no '{name}' in `{group}`. {_REMEDY}") from error
        return by_draw(variable.transpose("chain", "draw", ...).values)
