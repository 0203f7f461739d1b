"""Show what the library infers about a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from numpyro_mgp.structure.owners import Structure


@dataclass(frozen=True)
class Description:
    """How a model and its data would be resampled."""

    unit: str  # "rows", "groups" or "blocks"
    n: int  # the number of units
    num_rows: int
    num_strata: int
    data_sites: Sequence[str]  # resampled
    prior_sites: Sequence[str]  # observed sites and factors that are left alone
    local_sites: Sequence[str]  # latent, with a copy for each copy of a unit
    global_sites: Sequence[str]
    notes: Sequence[str]

    @classmethod
    def of(cls, structure: Structure) -> "Description":
        model, units, local = (structure.probe.model, structure.units, structure.local_sites)
        data = structure.rows.sites
        notes = []
        if units.source:
            notes.append(f"The {units.kind} are the levels of site '{units.source}'.")
        if masked := int((units.of_row < 0).sum()):
            notes.append(f"{masked} rows are masked, and are not resampled.")
        if structure.series:
            notes.append(f"{structure.series}, so bagging needs `block_size` or `groups`.")
        return cls(
            units.label,
            units.count,
            len(units.of_row) - masked,
            int(units.strata.max()) + 1,
            tuple(data),
            tuple(name for name in model.names("observed", "factor") if name not in data),
            tuple(local),
            tuple(name for name in model.names("latent") if name not in local),
            tuple(notes),
        )

    def __repr__(self) -> str:
        details = [f"{self.num_rows} rows"] * (self.n != self.num_rows)
        details += [f"{self.num_strata} strata"] * (self.num_strata > 1)
        count = f"{self.n} ({', '.join(details)})" if details else str(self.n)
        lines = {"unit": self.unit, "n": count}
        for role in ("data", "prior", "local", "global"):
            lines[f"{role} sites"] = ", ".join(getattr(self, f"{role}_sites")) or "none"
        return "\n".join([*(f"{key:<14}{value}" for key, value in lines.items()), *self.notes])
