"""The non-centred form of a model, which NUTS needs when groups have little data."""

from dataclasses import dataclass

import numpy as np
import numpyro.distributions as dist

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.tracing import map_in_batches
from numpyro_mgp.model.probe import Probe

_LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy)


@dataclass(frozen=True)
class Decentred:
    probe: Probe
    sites: list[str]

    def recentre(self, positions: np.ndarray) -> np.ndarray:
        """Positions of this form, as positions of the model that the user wrote."""
        model, positions = self.probe.model, positions.astype(float_dtype())
        program = model.program.select(lambda t: {name: t["values"][name] for name in self.sites})
        values = map_in_batches(program, len(positions), lambda draws: (positions[draws],))
        for name, draws in values.items():
            positions[:, model.latents[name].index] = draws.reshape(len(positions), -1)
        return positions


def decentre(probe: Probe) -> Decentred | None:
    """Standardise the latent vectors whose location or scale is learnt, if there are any."""
    model = probe.model

    def is_centred(name: str) -> bool:
        site, own = model.sites[name], model.mask_of([name])
        plain = model.known["masks"][name] is not None and model.mask(name).all()
        if site.family not in _LOCATION_SCALE or site.scaled or site.in_scan or not plain:
            return False
        return bool(
            own.sum() > 1 and (model.dependence.moved_by(~own) & probe.select([name])).any()
        )

    sites = list(filter(is_centred, model.latents))
    return Decentred(Probe(model.decentred(sites), probe.position), sites) if sites else None
