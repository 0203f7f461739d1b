"""Show what the library infers about a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from numpyro_mgp.structure.owners import Structure


@dataclass(frozen=True)
class Description:
    """How a model and its data would be resampled.

    Attributes:
        unit: what a bag draws: "rows", "groups", "two-way clusters", "members of pairs",
            "cases" of a table, "trials" or "blocks of k rows".
        n: how many of those the data have; for two-way clusters, in the smaller way.
        num_rows, num_strata: the unmasked rows, and the strata that are resampled apart.
        data_sites: the observed sites and factors that are resampled.
        prior_sites: those that are left alone.
        local_sites: the latent sites of which every copy of a unit has its own.
        global_sites: the latent sites that all units share.
        notes: sentences on how the units were found.
    """

    unit: str
    n: int
    num_rows: int
    num_strata: int
    data_sites: Sequence[str]
    prior_sites: Sequence[str]
    local_sites: Sequence[str]
    global_sites: Sequence[str]
    notes: Sequence[str]

    @classmethod
    def of(cls, structure: Structure) -> "Description":
        model, units, local = (structure.probe.model, structure.units, structure.local_sites)
        # A site that reads a local latent is copied with its unit, whatever it states.
        owned = structure.probe.split(structure.term_owners >= 0)
        data = [
            name
            for name in model.names("observed", "factor")
            if name in structure.rows.sites or (name in model.outcomes and owned[name].any())
        ]
        notes = list(units.notes)
        if masked := int((units.of_row < 0).sum()):
            notes.append(f"{masked} rows are masked or empty, and are not resampled.")
        if units.kind == "rows" and not units.block_size and structure.series:
            notes.append(f"{structure.series}, so bagging needs `block_size` or `groups`.")
        return cls(
            units.label,
            units.sample_size,
            len(units.of_row) - masked,
            int(units.attrs["num_strata"]),
            tuple(data),
            tuple(name for name in model.names("observed", "factor") if name not in data),
            (*local, *model.names("label")),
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
